"""The bodies of M1 to M4 and C1 to C4 in plain PyTorch, named as ours are."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional as F


class Flatten(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class Named(nn.Sequential):
    """Convolutions and dense layers are each numbered from 1."""

    def __init__(self, *layers: nn.Module):
        super().__init__()
        for place, layer in enumerate(layers):
            kind = {nn.Conv2d: "conv", nn.Linear: "dense"}.get(type(layer), "other")
            number = sum(type(x) is type(layer) for x in layers[: place + 1])
            self.add_module(f"{kind}{place if kind == 'other' else number}", layer)


def digit_convnet(width: int) -> nn.Module:
    first = nn.Conv2d(1, width, 3), nn.ReLU()
    second = nn.Conv2d(width, 2 * width, 3), nn.ReLU(), nn.MaxPool2d(2, 1)
    top = nn.Linear(23 * 23 * 2 * width, 4 * width), nn.ReLU(), nn.Dropout()
    return Named(*first, *second, Flatten(), *top)


def digit_mlp() -> nn.Module:
    first, second = ((nn.Linear(*io), nn.ReLU(), nn.Dropout()) for io in ((784, 512), (512, 256)))
    return Named(Flatten(), *first, *second)


def dropout_convnet(plan: Sequence[int | str], dense: nn.Linear, slope: float) -> nn.Module:
    """`plan` has a width for each convolution, "M" for pooling and "D" for dropout."""
    layers: list[nn.Module] = []
    before = 3
    for item in plan:
        if isinstance(item, int):
            layers += [nn.Conv2d(before, item, 3, padding=1), nn.LeakyReLU(slope)]
            before = item
        else:
            layers.append(nn.MaxPool2d(2) if item == "M" else nn.Dropout())
    return Named(*layers, Flatten(), dense, nn.LeakyReLU(slope), nn.Dropout())


class Block(nn.Module):
    def __init__(self, before: int, width: int, stride: int, dropout: bool):
        super().__init__()
        self.norm1, self.norm2 = (
            nn.Dropout(0.3) if dropout else nn.BatchNorm2d(channels) for channels in (before, width)
        )
        self.conv1 = nn.Conv2d(before, width, 3, stride, padding=1)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.shortcut_conv = (
            nn.Identity() if before == width else nn.Conv2d(before, width, 1, stride, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1(F.relu(self.norm1(x)))
        return self.shortcut_conv(x) + self.conv2(F.relu(self.norm2(y)))


class ResidualNet(nn.Sequential):
    def __init__(self, dropout: bool):
        super().__init__()
        self.stem_conv = nn.Conv2d(3, 64, 7, 2, padding=3)
        self.stem_norm = nn.Dropout() if dropout else nn.BatchNorm2d(64)
        self.relu, self.pool = nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)
        self.conv, before = nn.Conv2d(64, 64, 3, padding=1), 64
        for number, width in enumerate((128, 128, 128, 128, 256, 256, 256)):
            self.add_module(f"block{number}", Block(before, width, 1 + (number == 4), dropout))
            before = width
        self.top_norm, self.top_relu = nn.BatchNorm2d(256), nn.ReLU()
        self.mean, self.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()


_C3 = (32, 32, "M", 64, 128, "D", 256, "M", "D", 128, "D", 64, "M", 32, "D", 16, "D")
_C4 = (32, 32, "M", "D", 64, 64, "M", "D")
BODIES: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "m1": (lambda: digit_convnet(32), 128),
    "m2": (lambda: digit_convnet(64), 256),
    "m3": (digit_mlp, 256),
    "m4": (lambda: digit_convnet(32), 128),
    "c1": (lambda: ResidualNet(dropout=False), 256),
    "c2": (lambda: ResidualNet(dropout=True), 256),
    "c3": (lambda: dropout_convnet(_C3, nn.Linear(256, 256), 0.2), 256),
    "c4": (lambda: dropout_convnet(_C4, nn.Linear(4096, 512), 0.0), 512),
}
