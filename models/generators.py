"""The generators of UPSET and ANGRI.

Each is called as `generator(images, targets)`, on pixels in [-1, 1] and class numbers, and returns
values in [-1, 1] shaped like the images. It computes in the images' type, but for the last `tanh`.
UPSET's use only the images' shape. Whatever depends on the target alone runs once per class.
"""

import functools
import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from .deconv import Deconv
from .layers import HE, Conv, dense, leaky

# The last layer starts small, so that `tanh` starts far from saturation.
_QUIET = nn.initializers.variance_scaling(0.01, "fan_in", "uniform")
_Conv = functools.partial(Conv, use_bias=True, kernel_init=HE)


class UpsetDense(nn.Module):
    """R for MNIST, as printed. Its last layer has the size of the image."""

    num_classes: int

    @nn.compact
    def __call__(self, images: jax.Array, targets: jax.Array) -> jax.Array:
        def residuals(x: jax.Array) -> jax.Array:
            x = _dense_layers(nn.relu(dense(x, 128, "first", init=HE)), (256, 512, 1024, 512), "r")
            return _dense_image(x, images.shape[1:])

        return _by_class(residuals, targets, self.num_classes, images)


class AngriDense(nn.Module):
    """A for MNIST, as printed."""

    num_classes: int

    @nn.compact
    def __call__(self, images: jax.Array, targets: jax.Array) -> jax.Array:
        branch = functools.partial(_dense_layers, widths=(128, 256, 512))
        target = _by_class(functools.partial(branch, name="t"), targets, self.num_classes, images)
        merged = jnp.concatenate([target, branch(images.reshape(len(images), -1), name="x")], -1)
        return _dense_image(_dense_layers(merged, (1024, 512), "c"), images.shape[1:])


class UpsetConv(nn.Module):
    """R for CIFAR-10, as printed."""

    num_classes: int

    @nn.compact
    def __call__(self, images: jax.Array, targets: jax.Array) -> jax.Array:
        def residuals(x: jax.Array) -> jax.Array:
            return _conv_image(_conv_target(x), images.shape[1:])

        return _by_class(residuals, targets, self.num_classes, images)


class AngriConv(nn.Module):
    """A for CIFAR-10. Its image branch is printed as deconvolutions, which could not merge."""

    num_classes: int

    @nn.compact
    def __call__(self, images: jax.Array, targets: jax.Array) -> jax.Array:
        x = images
        for number, (width, stride) in enumerate(((32, 1), (64, 2), (128, 2)), 1):
            x = leaky(_Conv(width, stride=stride, name=f"x{number}")(x))
        target = _by_class(_conv_target, targets, self.num_classes, images)
        return _conv_image(
            jnp.concatenate([target[:, : x.shape[1], : x.shape[2]], x], -1), images.shape[1:]
        )


class UpsetSmall(nn.Module):
    """Ours, for any image size: a coarse map for the target, doubled in size three times."""

    num_classes: int

    @nn.compact
    def __call__(self, images: jax.Array, targets: jax.Array) -> jax.Array:
        def residuals(x: jax.Array) -> jax.Array:
            return _small_image(_coarse_map(x, images.shape[1:]), [None] * 2, images.shape[1:])

        return _by_class(residuals, targets, self.num_classes, images)


class AngriSmall(nn.Module):
    """Ours, for any image size: a U-Net joined by the target's map. It predicts a residual."""

    num_classes: int

    @nn.compact
    def __call__(self, images: jax.Array, targets: jax.Array) -> jax.Array:
        x, skips = images, []
        for number, width in enumerate((16, 32, 64), 1):
            skips.append(x := leaky(_Conv(width, stride=2, name=f"x{number}")(x)))
        coarse = functools.partial(_coarse_map, shape=images.shape[1:])
        x = leaky(_Conv(64, name="merge")(x + _by_class(coarse, targets, self.num_classes, images)))
        return _small_image(x, skips[1::-1], images.shape[1:])


class Table(nn.Module):
    """No network at all: a free residual for each class. It is UPSET's yardstick."""

    num_classes: int

    @nn.compact
    def __call__(self, images: jax.Array, targets: jax.Array) -> jax.Array:
        shape = (self.num_classes, *images.shape[1:])
        return jnp.tanh(self.param("residuals", nn.initializers.zeros, shape))[targets]


def _by_class(
    fn: Callable[[jax.Array], jax.Array], targets: jax.Array, classes: int, images: jax.Array
) -> jax.Array:
    """`fn` of each target as a one-hot row, computed for each class or each image, if fewer."""
    rows = jax.nn.one_hot(targets, classes, dtype=images.dtype)
    if classes >= len(targets):
        return fn(rows)
    table = fn(jnp.eye(classes, dtype=images.dtype))
    # A product, because the gradient of indexing is a scatter.
    return jnp.tensordot(rows.astype(table.dtype), table, 1, precision="highest")


def _dense_layers(x: jax.Array, widths: Sequence[int], name: str) -> jax.Array:
    for number, width in enumerate(widths, 1):
        x = leaky(dense(x, width, f"{name}{number}", init=HE))
    return x


def _dense_image(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _tanh(dense(x, math.prod(shape), "out", init=_QUIET)).reshape(-1, *shape)


def _conv_target(x: jax.Array) -> jax.Array:
    x = x[:, None, None]
    for number, width in enumerate((32, 64, 64), 1):
        x = leaky(Deconv(width, name=f"t{number}")(x))
    return x


def _conv_image(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """From 8 pixels to 64, and down to 32."""
    if shape[:2] != (32, 32):
        raise ValueError("it is printed for 32x32 images")
    for number in 1, 2, 3:
        x = leaky(Deconv(128, name=f"up{number}")(x))
    layers = (128, 3, 1), (64, 3, 2), (32, 1, 1), (16, 1, 1), (8, 1, 1)
    for number, (width, size, stride) in enumerate(layers, 1):
        x = leaky(_Conv(width, size, stride, name=f"c{number}")(x))
    return _tanh(_Conv(shape[2], 1, kernel_init=_QUIET, name="out")(x))


def _coarse_map(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    grid = -(-shape[0] // 8), -(-shape[1] // 8), 64
    return _dense_layers(x, (64, math.prod(grid)), "t").reshape(-1, *grid)


def _small_image(
    x: jax.Array, skips: Sequence[jax.Array | None], shape: tuple[int, ...]
) -> jax.Array:
    for width, skip in zip((32, 16), skips, strict=True):
        x = Deconv(width, name=f"up{width}")(x)
        x = leaky(x if skip is None else x[:, : skip.shape[1], : skip.shape[2]] + skip)
    return _tanh(0.1 * Deconv(shape[2], name="out")(x)[:, : shape[0], : shape[1]])


def _tanh(x: jax.Array) -> jax.Array:
    return jnp.tanh(x.astype(jnp.promote_types(x.dtype, jnp.float32)))
