"""The classifiers in plain PyTorch, with layers named as ours are so that weights carry over."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Plain(nn.Module):
    """Convolution, optional batch norm, ReLU and optional pooling, repeated."""

    def __init__(self, widths: Sequence[int], pools: Mapping[int, int], *, bias: bool, norm: bool):
        super().__init__()
        for number, (before, width) in enumerate(zip((3, *widths), widths, strict=False), 1):
            self.add_module(f"conv{number}", nn.Conv2d(before, width, 3, padding=1, bias=bias))
            if norm:
                self.add_module(f"norm{number}", nn.BatchNorm2d(width))
            self.add_module(f"relu{number}", nn.ReLU(inplace=True))
            if number in pools:
                self.add_module(f"pool{number}", nn.MaxPool2d(pools[number]))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.children():
            x = layer(x)
        return x.permute(0, 2, 3, 1).flatten(1)


def _he_conv(before: int, width: int, size: int, stride: int) -> nn.Conv2d:
    conv = nn.Conv2d(before, width, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class Block(nn.Module):
    def __init__(self, before: int, width: int):
        super().__init__()
        self.shrinks = before != width
        self.conv1, self.norm1 = _he_conv(before, width, 3, width // before), nn.BatchNorm2d(width)
        self.conv2, self.norm2 = _he_conv(width, width, 3, 1), nn.BatchNorm2d(width)
        if self.shrinks:
            self.shortcut_conv = _he_conv(before, width, 1, 2)
            self.shortcut_norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm2(self.conv2(F.relu(self.norm1(self.conv1(x)), inplace=True)))
        y += self.shortcut_norm(self.shortcut_conv(x)) if self.shrinks else x
        return F.relu(y, inplace=True)


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem_conv, self.stem_norm = _he_conv(3, 64, 3, 1), nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        for stage, width in enumerate((64, 128, 256, 512)):
            self.add_module(f"stage{stage}_block0", Block(max(64, width // 2), width))
            self.add_module(f"stage{stage}_block1", Block(width, width))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.children():
            x = layer(x)
        return x.mean((2, 3))


# Each body, and how many features it gives for a 32-pixel image.
_BODIES: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "small": (
        lambda: Plain((16, 32, 64, 128), dict.fromkeys((1, 2, 3, 4), 2), bias=False, norm=True),
        512,
    ),
    "convnet64": (
        lambda: Plain((64, 128, 128, 256, 256), {4: 3, 5: 3}, bias=True, norm=False),
        2304,
    ),
    "vgg11": (
        lambda: Plain(
            (64, 128, 256, 256, 512, 512, 512, 512),
            dict.fromkeys((1, 2, 4, 6, 8), 2),
            bias=True,
            norm=True,
        ),
        512,
    ),
    "resnet18": (ResNet18, 512),
}


class Classifier(nn.Module):
    """Normalised NCHW images to ten logits."""

    def __init__(self, name: str):
        super().__init__()
        build, features = _BODIES[name]
        self.body, self.head = build(), nn.Linear(features, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x))

    def load_flax(self, variables: Mapping[str, Any]) -> None:
        weights = dict(pair for tree in variables.values() for pair in _renamed(tree, ""))
        counters = {k: v for k, v in self.state_dict().items() if k.endswith("batches_tracked")}
        self.load_state_dict(weights | counters)


def _renamed(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Tensor]]:
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _renamed(value, f"{prefix}{name}.")
        else:
            array = np.asarray(value)
            array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
            yield prefix + names.get(name, name), torch.tensor(array)
