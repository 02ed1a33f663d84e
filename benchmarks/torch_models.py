"""The classifiers in plain PyTorch, with layers named as ours are so that weights carry over."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import outside_models, torch_evaded

_LEAVES = (r"\.(kernel|scale)$", ".weight"), (r"\.(mean|var)$", r".running_\1")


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


class InvertedBlock(nn.Module):
    def __init__(self, before: int, expansion: int, width: int, stride: int):
        super().__init__()
        wide, self.adds, self.widens = expansion * before, stride == 1, before != width
        self.conv1, self.norm1 = nn.Conv2d(before, wide, 1, bias=False), nn.BatchNorm2d(wide)
        self.conv2 = nn.Conv2d(wide, wide, 3, stride, padding=1, groups=wide, bias=False)
        self.norm2 = nn.BatchNorm2d(wide)
        self.conv3, self.norm3 = nn.Conv2d(wide, width, 1, bias=False), nn.BatchNorm2d(width)
        if self.adds and self.widens:
            self.shortcut_conv = nn.Conv2d(before, width, 1, bias=False)
            self.shortcut_norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.norm2(self.conv2(F.relu(self.norm1(self.conv1(x))))))
        y = self.norm3(self.conv3(y))
        if not self.adds:
            return y
        return y + (self.shortcut_norm(self.shortcut_conv(x)) if self.widens else x)


class MobileNetV2(nn.Sequential):
    def __init__(self) -> None:
        super().__init__()
        self.stem_conv, self.stem_norm = nn.Conv2d(3, 32, 3, 1, 1, bias=False), nn.BatchNorm2d(32)
        self.stem_relu, before = nn.ReLU(), 32
        widths, depths = (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1)
        for group, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            for block in range(depth):
                stride = 2 if block == 0 and group in (2, 3, 5) else 1
                layer = InvertedBlock(before, 6 if group else 1, width, stride)
                self.add_module(f"group{group}_block{block}", layer)
                before = width
        self.top_conv, self.top_norm = nn.Conv2d(320, 1280, 1, bias=False), nn.BatchNorm2d(1280)
        self.top_relu, self.pool, self.flatten = nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()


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
    "mobilenet_v2": (MobileNetV2, 1280),
    **torch_evaded.BODIES,
}


class Classifier(nn.Module):
    def __init__(self, name: str):
        super().__init__()
        build, features = _BODIES[name]
        self.body, self.head = build(), nn.Linear(features, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x))


def build(name: str) -> nn.Module:
    """A model from normalised NCHW images to ten logits."""
    return Classifier(name) if name in _BODIES else outside_models.BUILDERS[name]()


def load_flax(model: nn.Module, name: str, variables: Mapping[str, Any]) -> None:
    """Every parameter and running statistic must get a value, and every value a place."""
    from flax import traverse_util

    state = model.state_dict()
    unset = {key for key in state if not key.endswith(("tracked", "_table", "_index"))}
    for tree in variables.values():
        for path, value in traverse_util.flatten_dict(tree, sep=".").items():
            for pattern, replacement in *outside_models.RENAMES.get(name, ()), *_LEAVES:
                path = re.sub(pattern, replacement, path)
            array = np.asarray(value)
            array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
            if isinstance(model.get_submodule(path.rpartition(".")[0]), nn.ConvTranspose2d):
                array = array.swapaxes(0, 1) if array.ndim == 4 else array
            unset.remove(path)
            state[path].copy_(
                torch.tensor(array).view_as(state[path]) if array.ndim == 1 else torch.tensor(array)
            )
    if unset:
        raise KeyError(f"no value for {sorted(unset)}")
