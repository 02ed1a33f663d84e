"""A network that trains in seconds on a laptop. It is ours, not the paper's."""

import flax.linen as nn
import jax

from .batch_norm import BatchNorm
from .layers import Conv, max_pool


class SmallNet(nn.Module):
    widths: tuple[int, ...] = (16, 32, 64, 128)
    group_norm: bool = False  # In place of BatchNorm, so that each image has its own gradient.

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for number, width in enumerate(self.widths, 1):
            x, name = Conv(width, name=f"conv{number}")(x), f"norm{number}"
            if self.group_norm:
                x = nn.GroupNorm(4, epsilon=1e-5, dtype=x.dtype, name=name)(x)
            else:
                x = BatchNorm(name=name)(x, train)
            x = nn.relu(max_pool(x, 2))
        return x.reshape(len(x), -1)
