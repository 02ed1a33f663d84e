"""G-TDP's training and crafting in PyTorch, written from the paper and its protocol, two ways.

As published: eager, float32 with the library's defaults, a DataLoader, double backward.
Tuned: data on the device, channels-last, a fused optimiser, and on a GPU bfloat16 and
`torch.compile`. Both let cuDNN search for its fastest kernels.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils import data

from gtdp_jax.data_pipelines.cifar10 import MEAN, STD

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
_MEAN, _STD = (torch.tensor(x).view(3, 1, 1) for x in (MEAN, STD))

torch.backends.cudnn.benchmark = True


def normalise(images: np.ndarray) -> Tensor:
    """uint8 HWC or NHWC, to normalised floats with the channels first."""
    return ((torch.tensor(images).movedim(-1, -3) / 255 - _MEAN) / _STD).contiguous()


def shift(x: Tensor, dx: Tensor, dy: Tensor, mirror: Tensor) -> Tensor:
    """The augmentation, on normalised images: zero padding is the mean colour."""
    size = x.shape[-1]
    line = torch.linspace(-1, 1, size, device=x.device)
    rows, columns = (line + d[:, None] * (2 / (size - 1)) for d in (dy, dx))
    columns = torch.where(mirror[:, None], -columns, columns)
    grid = torch.stack(torch.broadcast_tensors(columns[:, None], rows[:, :, None]), dim=-1)
    return F.grid_sample(x, grid, align_corners=True)


def augment(x: Tensor) -> Tensor:
    dx, dy, coin = torch.rand(3, len(x), device=x.device) * 8 - 4
    return shift(x, dx, dy, coin < 0)


def d_mul(poison: Sequence[Tensor], target: Sequence[Tensor]) -> Tensor:
    p, t = (torch.cat([leaf.reshape(-1) for leaf in tree]) for tree in (poison, target))
    cosine = (p * t).sum() / (p.square().sum() * t.square().sum()).sqrt()
    return (p - t).square().sum() * (1 - cosine)


class _Images(data.Dataset):
    def __init__(self, images: np.ndarray, labels: np.ndarray):
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return normalise(self.images[index]), int(self.labels[index])


class Published:
    layout = torch.contiguous_format
    fused: bool | None = None

    def __init__(self, model: nn.Module):
        self.model = model.to(DEVICE, memory_format=self.layout)  # type: ignore[call-overload]
        self._training_loss = self.compile(lambda x, labels: self.loss(augment(x), labels))

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn

    def epochs(self, images: np.ndarray, labels: np.ndarray, size: int) -> Iterator[list[Tensor]]:
        """Batches without end. Workers would only compete for a CPU's cores."""
        loader = data.DataLoader(
            _Images(images, labels),
            size,
            shuffle=True,
            num_workers=4 * ON_GPU,
            pin_memory=ON_GPU,
            persistent_workers=ON_GPU,
        )
        while True:
            for batch in loader:
                yield [x.to(DEVICE, non_blocking=True) for x in batch]

    def loss(self, x: Tensor, labels: Tensor, params: dict[str, Tensor] | None = None) -> Tensor:
        x = x.contiguous(memory_format=self.layout)
        with self.precision():
            logits = torch.func.functional_call(self.model, params, x) if params else self.model(x)
        return F.cross_entropy(logits.float(), labels)

    def train(
        self, images: np.ndarray, labels: np.ndarray, batch_size: int, rates: Iterable[float]
    ) -> Iterator[None]:
        """Takes a step at each rate, yielding after each."""
        self.model.train()
        optimiser = torch.optim.SGD(
            self.model.parameters(),
            momentum=0.9,
            weight_decay=5e-4,
            nesterov=True,
            fused=self.fused,
        )
        for rate, batch in zip(rates, self.epochs(images, labels, batch_size), strict=False):
            optimiser.param_groups[0]["lr"] = rate
            optimiser.zero_grad()
            self._training_loss(*batch).backward()
            optimiser.step()
            yield

    def target_gradient(self, views: np.ndarray, label: int) -> Sequence[Tensor]:
        self.model.eval()
        labels = torch.full((len(views),), label, device=DEVICE)
        loss = self.loss(normalise(views).to(DEVICE), labels)
        return torch.autograd.grad(loss, list(self.model.parameters()))

    def match(self, x: Tensor, labels: Tensor, target: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """D_mul and its gradient with respect to the normalised, augmented poisons."""
        x = x.detach().requires_grad_()
        params = list(self.model.parameters())
        loss = d_mul(torch.autograd.grad(self.loss(x, labels), params, create_graph=True), target)
        return loss.detach(), torch.autograd.grad(loss, x)[0]

    def predict(self, images: np.ndarray) -> np.ndarray:
        self.model.eval()
        with torch.no_grad(), self.precision():
            batches = normalise(images).to(DEVICE, memory_format=self.layout).split(128)
            return torch.cat([self.model(x).argmax(1) for x in batches]).cpu().numpy()


class Tuned(Published):
    layout = torch.channels_last
    fused = True

    def __init__(self, model: nn.Module):
        super().__init__(model)
        self._match: Callable[..., Any] | None = None

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast("cuda", torch.bfloat16) if ON_GPU else contextlib.nullcontext()

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(fn, mode="reduce-overhead", dynamic=False) if ON_GPU else fn

    def epochs(self, images: np.ndarray, labels: np.ndarray, size: int) -> Iterator[list[Tensor]]:
        x, y = normalise(images).to(DEVICE), torch.tensor(labels, device=DEVICE).long()
        while True:
            for batch in torch.randperm(len(y), device=DEVICE).split(size):
                yield [x[batch], y[batch]]

    def match(self, x: Tensor, labels: Tensor, target: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        if not ON_GPU:
            return super().match(x, labels, target)
        # torch.compile cannot differentiate twice, but it can compile the graph traced from that.
        params = {name: p.detach() for name, p in self.model.named_parameters()}
        buffers = dict(self.model.named_buffers())
        arguments = x.detach(), labels, list(target), params, buffers
        if self._match is None:
            from torch.fx.experimental.proxy_tensor import make_fx

            def match(x: Tensor, labels: Tensor, target: Any, params: Any, buffers: Any) -> Any:
                gradient = torch.func.grad(lambda p, x: self.loss(x, labels, p | buffers))

                def objective(x: Tensor) -> Tensor:
                    return d_mul(list(gradient(params, x).values()), target)

                return torch.func.grad_and_value(objective)(x)[::-1]

            self._match = self.compile(make_fx(match)(*arguments))
        return self._match(*arguments)


class Crafting:
    """Signed Adam on the perturbation, in normalised units."""

    def __init__(self, bases: np.ndarray, labels: np.ndarray, epsilon: float):
        self.bases = normalise(bases).to(DEVICE)
        self.labels = torch.tensor(labels, device=DEVICE).long()
        self.mean, self.std = _MEAN.to(DEVICE), _STD.to(DEVICE)
        radius = epsilon / self.std
        self.lower = torch.maximum(-radius, -self.mean / self.std - self.bases)
        self.upper = torch.minimum(radius, (1 - self.mean) / self.std - self.bases)
        start = (radius * torch.randn_like(self.bases)).clamp(self.lower, self.upper)
        self.delta = start.requires_grad_()
        self.optimiser = torch.optim.Adam([self.delta])

    def step(self, surrogate: Published, target: Sequence[Tensor], rate: float) -> None:
        x = augment(self.bases + self.delta)
        _, gradient = surrogate.match(x, self.labels, target)
        self.delta.grad = torch.autograd.grad(x, self.delta, gradient)[0].sign()
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.step()
        with torch.no_grad():
            self.delta.clamp_(self.lower, self.upper)

    def poisons(self) -> np.ndarray:
        pixels = 255 * ((self.bases + self.delta.detach()) * self.std + self.mean)
        return pixels.round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()


BASELINES = {"published": Published, "tuned": Tuned}


def wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()
