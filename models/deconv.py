"""A 3x3 transposed convolution of stride 2, which doubles an image's height and width."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from . import device


class Deconv(nn.Module):
    """Input pixel (i, j) adds its kernel to the output at (2i, 2j). What overhangs is cut off."""

    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        # He's variance for the 9 / 4 taps that reach an output pixel on average.
        init = nn.initializers.variance_scaling(8.0, "fan_in", "uniform")
        kernel = self.param("kernel", init, (3, 3, x.shape[-1], self.features)).astype(x.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        spread = by_product if device.platform() == "cpu" else by_convolution
        return (spread(x, kernel) + bias[None, None, None]).astype(x.dtype)


def by_convolution(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jax.lax.conv_transpose(x, kernel[::-1, ::-1], (2, 2), [(2, 1)] * 2)


def by_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """On a CPU, XLA would multiply by all the zeros that it puts between the pixels."""
    n, height, width, _ = x.shape
    padded = jnp.pad(x, [(0, 0), (1, 0), (1, 0), (0, 0)])

    def phase(row: int, column: int) -> jax.Array:
        """Even outputs take tap 0 of their pixel and tap 2 of the one before; odd ones tap 1."""
        taps = [(i, j) for i in range(row, 3, 2) for j in range(column, 3, 2)]
        sources = [padded[:, 1 - i // 2 :, 1 - j // 2 :][:, :height, :width] for i, j in taps]
        return jnp.concatenate(sources, -1) @ jnp.concatenate([kernel[tap] for tap in taps])

    rows = [jnp.stack([phase(row, column) for column in (0, 1)], axis=3) for row in (0, 1)]
    return jnp.stack(rows, axis=2).reshape(n, 2 * height, 2 * width, -1)
