"""MobileNet-V2 (Sandler et al., 2018), in the form for small images that G-TDP uses."""

import flax.linen as nn
import jax

from .batch_norm import BatchNorm
from .depthwise import Depthwise
from .layers import Conv

# Expansion, width, blocks, and the first block's stride.
_GROUPS = (
    (1, 16, 1, 1), (6, 24, 2, 1), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2),
    (6, 320, 1, 1),
)  # fmt: skip


class _Block(nn.Module):
    expansion: int
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = Conv(self.expansion * x.shape[-1], size=1, name="conv1")(x)
        y = nn.relu(BatchNorm(name="norm1")(y, train))
        y = nn.relu(BatchNorm(name="norm2")(Depthwise(self.stride, name="conv2")(y), train))
        y = BatchNorm(name="norm3")(Conv(self.width, size=1, name="conv3")(y), train)
        if self.stride > 1:
            return y
        if x.shape != y.shape:
            x = Conv(self.width, size=1, name="shortcut_conv")(x)
            x = BatchNorm(name="shortcut_norm")(x, train)
        return x + y


class MobileNetV2(nn.Module):
    groups: tuple[tuple[int, int, int, int], ...] = _GROUPS

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(BatchNorm(name="stem_norm")(Conv(32, name="stem_conv")(x), train))
        for group, (expansion, width, blocks, stride) in enumerate(self.groups):
            for block in range(blocks):
                name = f"group{group}_block{block}"
                x = _Block(expansion, width, 1 if block else stride, name=name)(x, train)
        x = nn.relu(BatchNorm(name="top_norm")(Conv(1280, size=1, name="top_conv")(x), train))
        return x.mean((1, 2))
