"""ResNet-18 (He et al., 2016), for small images and for ImageNet's."""

import functools
from typing import Any

import flax.linen as nn
import jax

from .batch_norm import BatchNorm
from .layers import Conv, max_pool

_HE = nn.initializers.variance_scaling(2.0, "fan_out", "normal")

# Regular expressions that take a classifier's dotted variable name to torchvision's, in turn.
TORCHVISION_NAMES: tuple[tuple[str, Any], ...] = (
    (r"^body\.", ""),
    (r"stage(\d)_block", lambda stage: f"layer{int(stage[1]) + 1}."),
    (r"stem_(conv|norm)", r"\g<1>1"),
    ("shortcut_conv", "downsample.0"),
    ("shortcut_norm", "downsample.1"),
    ("norm", "bn"),
    ("head", "fc"),
    (r"(kernel|scale)$", "weight"),
    (r"(mean|var)$", r"running_\1"),
)


class _Block(nn.Module):
    width: int
    stride: int
    he_init: bool

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        conv = functools.partial(Conv, kernel_init=_HE if self.he_init else None)
        y = conv(self.width, stride=self.stride, name="conv1")(x)
        y = nn.relu(BatchNorm(name="norm1")(y, train))
        y = BatchNorm(name="norm2")(conv(self.width, name="conv2")(y), train)
        if x.shape != y.shape:
            x = conv(self.width, size=1, stride=self.stride, name="shortcut_conv")(x)
            x = BatchNorm(name="shortcut_norm")(x, train)
        return nn.relu(x + y)


class ResNet18(nn.Module):
    """With `large_stem`, torchvision's layout for 224 pixels: a strided 7x7 stem and a pool."""

    width: int = 64
    large_stem: bool = False
    he_init: bool = True  # Otherwise PyTorch's default, as the poisoning benchmark's victim has.

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        conv = functools.partial(Conv, kernel_init=_HE if self.he_init else None)
        size, stride = (7, 2) if self.large_stem else (3, 1)
        x = conv(self.width, size, stride, name="stem_conv")(x)
        x = BatchNorm(name="stem_norm")(x, train)
        x = nn.relu(max_pool(x, 3, stride=2, padding=1) if self.large_stem else x)
        for stage in range(4):
            for block in range(2):
                stride = 2 if stage > 0 and block == 0 else 1
                x = _Block(
                    self.width << stage, stride, self.he_init, name=f"stage{stage}_block{block}"
                )(x, train)
        return x.mean((1, 2))
