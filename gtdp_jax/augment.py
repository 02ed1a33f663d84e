"""Augmentations. G-TDP's, in crafting and training, is a sub-pixel shift and a mirror."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates


@dataclass(frozen=True)
class RandomShift:
    """Shifts each image by a continuous uniform amount, and mirrors half of them.

    A value rather than a closure, so that equal settings share a compilation.

    Attributes:
        fill: the colour outside the image; the paper uses the training set's mean.
        max_shift: in pixels, along each axis.
        mirror: False for classes, such as digits, that a mirror would change.
        whole_pixels: shift by whole numbers only, as a padded crop does, which blurs nothing.
    """

    fill: tuple[float, ...]
    max_shift: float = 4.0
    mirror: bool = True
    whole_pixels: bool = False

    def __call__(self, key: jax.Array, images: jax.Array) -> jax.Array:
        dx, dy, coin = jax.random.uniform(key, (3, len(images)), minval=-1, maxval=1)
        if self.whole_pixels:
            dx, dy = (jnp.round(d * (round(self.max_shift) + 0.499)) for d in (dx, dy))
        else:
            dx, dy = dx * self.max_shift, dy * self.max_shift
        return shift(images, dx, dy, (coin < 0) & self.mirror, self.fill)


@dataclass(frozen=True)
class NoisyTurn:
    """M4's augmentation: a rotation and a shift, with the image's edge repeated, and then noise.

    Attributes:
        max_degrees: of the rotation, either way.
        max_shift: as a fraction of the height and of the width.
        noise: the deviation of the Gaussian noise, as a fraction of the pixel range.
    """

    max_degrees: float = 10.0
    max_shift: float = 0.2
    noise: float = 0.1

    def __call__(self, key: jax.Array, images: jax.Array) -> jax.Array:
        size = jnp.array(images.shape[1:3])[:, None, None]
        grid = jnp.indices(images.shape[1:3]) - (size - 1) / 2

        def move(image: jax.Array, draws: jax.Array) -> jax.Array:
            angle = jnp.radians(self.max_degrees * draws[0])
            turned = jnp.cos(angle) * grid + jnp.sin(angle) * jnp.stack([-grid[1], grid[0]])
            places = turned + (size - 1) / 2 + self.max_shift * size * draws[1:, None, None]
            sample = functools.partial(
                map_coordinates, coordinates=[*places], order=1, mode="nearest"
            )
            return jax.vmap(sample, 2, 2)(image)

        move_key, noise_key = jax.random.split(key)
        draws = jax.random.uniform(move_key, (len(images), 3), minval=-1, maxval=1)
        noise = self.noise * jax.random.normal(noise_key, images.shape)
        return jnp.clip(jax.vmap(move)(images, draws) + noise, 0, 1)


def shift(
    images: jax.Array, dx: jax.Array, dy: jax.Array, mirror: jax.Array, fill: Sequence[float]
) -> jax.Array:
    """Output pixel (i, j) samples its image bilinearly at (i + dy, j + dx).

    Interpolation is separable, so this is two small matrix products, and its gradient needs no
    scatter.

    Args:
        images: floats, `[n, height, width, channels]`.
        dx, dy: `[n]`, in pixels.
        mirror: `[n]`; where true, the column is `width - 1 - (j + dx)`.
        fill: the colour outside the image, one value per channel.
    """
    _, height, width, channels = images.shape
    if len(fill) not in (1, channels):
        raise ValueError(f"a fill of {len(fill)} values does not fit {channels} channels")
    rows = jnp.arange(height)[None] + dy[:, None]
    columns = jnp.arange(width)[None] + dx[:, None]
    columns = jnp.where(mirror[:, None], width - 1 - columns, columns)
    colour = jnp.asarray(fill, images.dtype).reshape(1, 1, 1, -1)
    x = jnp.einsum("nih,nhwc->niwc", _weights(rows), images - colour, precision="highest")
    x = jnp.einsum("njw,niwc->nijc", _weights(columns), x, precision="highest")
    return (x + colour).astype(images.dtype)


def _weights(positions: jax.Array) -> jax.Array:
    """`[n, output, source]`: how much each source pixel counts at each position."""
    sources = jnp.arange(positions.shape[1])[None, None]
    return jnp.maximum(0, 1 - jnp.abs(positions[..., None] - sources))
