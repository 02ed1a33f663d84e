"""VGG11 with batch normalisation."""

import flax.linen as nn
import jax

from .batch_norm import BatchNorm
from .layers import Conv, max_pool


class VGG11(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for number, width in enumerate((64, 128, 256, 256, 512, 512, 512, 512), 1):
            x = Conv(width, use_bias=True, name=f"conv{number}")(x)
            x = BatchNorm(name=f"norm{number}")(x, train)
            if number in (1, 2, 4, 6, 8):
                x = max_pool(x, 2)  # It commutes with ReLU, which then has less to do.
            x = nn.relu(x)
        return x.reshape(len(x), -1)
