"""The differentiable augmentation of crafting and training: a sub-pixel shift and a mirror."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class RandomShift:
    """Shifts each image by a continuous uniform amount, and mirrors half of them.

    A value rather than a closure, so that equal settings share a compilation.

    Attributes:
        fill: the colour outside the image; the paper uses the training set's mean.
        max_shift: in pixels, along each axis.
        mirror: False for classes, such as digits, that a mirror would change.
    """

    fill: tuple[float, ...]
    max_shift: float = 4.0
    mirror: bool = True

    def __call__(self, key: jax.Array, images: jax.Array) -> jax.Array:
        dx, dy, coin = jax.random.uniform(key, (3, len(images)), minval=-1, maxval=1)
        mirror = (coin < 0) & self.mirror
        return shift(images, dx * self.max_shift, dy * self.max_shift, mirror, self.fill)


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
    _, height, width, _ = images.shape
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
