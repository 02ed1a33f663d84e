"""The five-layer network of Witches' Brew, without normalisation layers."""

import flax.linen as nn
import jax

from .layers import Conv, max_pool


class ConvNet64(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for number, width in enumerate((64, 128, 128, 256, 256), 1):
            x = Conv(width, use_bias=True, name=f"conv{number}")(x)
            x = nn.relu(max_pool(x, 3) if number >= 4 else x)
        return x.reshape(len(x), -1)
