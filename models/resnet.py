"""ResNet-18 for small images: a 3x3 stem and no pooling before the stages."""

import functools

import flax.linen as nn
import jax

from .batch_norm import BatchNorm
from .layers import Conv

_Conv = functools.partial(
    Conv, kernel_init=nn.initializers.variance_scaling(2.0, "fan_out", "normal")
)


class _Block(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = _Conv(self.width, stride=self.stride, name="conv1")(x)
        y = nn.relu(BatchNorm(name="norm1")(y, train))
        y = BatchNorm(name="norm2")(_Conv(self.width, name="conv2")(y), train)
        if x.shape != y.shape:
            x = _Conv(self.width, size=1, stride=self.stride, name="shortcut_conv")(x)
            x = BatchNorm(name="shortcut_norm")(x, train)
        return nn.relu(x + y)


class ResNet18(nn.Module):
    width: int = 64

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(BatchNorm(name="stem_norm")(_Conv(self.width, name="stem_conv")(x), train))
        for stage in range(4):
            for block in range(2):
                stride = 2 if stage > 0 and block == 0 else 1
                x = _Block(self.width << stage, stride, name=f"stage{stage}_block{block}")(x, train)
        return x.mean((1, 2))
