"""UPSET's and ANGRI's networks and training step in plain PyTorch, named as ours are.

Plain: the generator runs on every image's target, as the paper draws it. Tuned: once per class, in
channels-last, with a fused optimiser, and on a GPU in bfloat16.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.torch_baselines import DEVICE, ON_GPU

CLASSES = 10


class Deconv(nn.ConvTranspose2d):
    def __init__(self, before: int, width: int):
        super().__init__(before, width, 3, stride=2)

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        return super().forward(x)[..., :-1, :-1]


class Generator(nn.Module):
    """As printed: `method` is "upset" or "angri", and `network` "dense" or "conv"."""

    def __init__(self, method: str, network: str):
        super().__init__()
        self.method, self.dense, self.by_class = method, network == "dense", False
        self.out: nn.Module = nn.Linear(512, 784) if self.dense else nn.Conv2d(8, 3, 1)
        if self.dense and method == "upset":
            self.first = nn.Linear(CLASSES, 128)
            self._add("r", self._linears(128, 256, 512, 1024, 512))
        elif self.dense:
            self._add("t", self._linears(CLASSES, 128, 256, 512))
            self._add("x", self._linears(784, 128, 256, 512))
            self._add("c", self._linears(1024, 1024, 512))
        else:
            self._add("t", [Deconv(CLASSES, 32), Deconv(32, 64), Deconv(64, 64)])
            if method == "angri":
                self._add("x", self._convs((3, 32, 3, 1), (32, 64, 3, 2), (64, 128, 3, 2)))
            merged = 192 if method == "angri" else 64
            self._add("up", [Deconv(merged, 128), Deconv(128, 128), Deconv(128, 128)])
            narrowing = (64, 32, 1, 1), (32, 16, 1, 1), (16, 8, 1, 1)
            self._add("c", self._convs((128, 128, 3, 1), (128, 64, 3, 2), *narrowing))

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        rows = torch.eye(CLASSES, device=images.device)
        t = rows if self.by_class else rows[targets]
        t = t if self.dense else t[..., None, None]
        if self.method == "upset":
            t = self._run("r", F.relu(self.first(t))) if self.dense else self._run("t", t)
            x = self._top(t, images)
            return x[targets] if self.by_class else x
        t, x = self._run("t", t), self._run("x", images.flatten(1) if self.dense else images)
        return self._top(torch.cat([t[targets] if self.by_class else t, x], 1), images)

    def _top(self, x: Tensor, images: Tensor) -> Tensor:
        x = self.out(self._run("c", self._run("up", x)))
        return x.float().tanh().reshape(-1, *images.shape[1:])

    def _add(self, prefix: str, layers: Sequence[nn.Module]) -> None:
        for number, layer in enumerate(layers, 1):
            self.add_module(f"{prefix}{number}", layer)

    def _run(self, prefix: str, x: Tensor) -> Tensor:
        for name, layer in self.named_children():
            if name[:-1] == prefix:
                x = F.leaky_relu(layer(x), 0.2)
        return x

    @staticmethod
    def _linears(*widths: int) -> list[nn.Module]:
        return [nn.Linear(*pair) for pair in itertools.pairwise(widths)]

    @staticmethod
    def _convs(*layers: tuple[int, int, int, int]) -> list[nn.Module]:
        return [nn.Conv2d(*layer, padding=layer[2] // 2) for layer in layers]


class Training:
    """Adam on equation 4. The classifier takes images normalised by `mean` and `std`."""

    def __init__(
        self,
        generator: Generator,
        classifier: nn.Module,
        mean: Sequence[float],
        std: Sequence[float],
        *,
        tuned: bool,
    ):
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.generator, self.classifier = (
            module.to(DEVICE, memory_format=self.layout)  # type: ignore[call-overload]
            for module in (generator, classifier.eval().requires_grad_(False))
        )
        generator.by_class = self.tuned = tuned
        self.mean, self.std = (torch.tensor(x, device=DEVICE).view(-1, 1, 1) for x in (mean, std))
        self.optimiser = torch.optim.Adam(generator.parameters(), fused=tuned or None)

    def pixels(self, images: np.ndarray) -> Tensor:
        x = torch.tensor(images, device=DEVICE).permute(0, 3, 1, 2) / 127.5 - 1
        return x.contiguous(memory_format=self.layout)

    def loss(self, x: Tensor, targets: Tensor, weight: float) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.tuned and ON_GPU):
            output, upset = self.generator(x, targets), self.generator.method == "upset"
            perturbed = (x + 2 * output).clamp(-1, 1) if upset else output
            logits = self.classifier(((perturbed + 1) / 2 - self.mean) / self.std)
        residuals = output if upset else perturbed - x
        return F.cross_entropy(logits.float(), targets) + weight * residuals.square().sum() / len(x)

    def step(self, x: Tensor, labels: Tensor) -> None:
        self.optimiser.zero_grad()
        targets = (labels + torch.randint_like(labels, 1, CLASSES)) % CLASSES
        self.loss(x, targets, 0.1).backward()
        self.optimiser.step()
