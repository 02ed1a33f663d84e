"""The names that flags use for models, losses and precisions, and what each stands for."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax

from gtdp_jax import backend, distances, models
from gtdp_jax.augment import NoisyTurn, RandomShift
from gtdp_jax.data_pipelines import benchmark
from gtdp_jax.models import evaded
from gtdp_jax.poisoning import baselines
from gtdp_jax.tasks.settings import Precision
from gtdp_jax.training import Augment, Recipe


class Architecture(NamedTuple):
    body: nn.Module
    recipe: Recipe
    cpu_chunk_size: int = 128  # A GPU or TPU takes `ACCELERATOR_CHUNK_SIZE`.
    side: int = 32  # Of the images that the chunk sizes are for.
    augment: Callable[[RandomShift], Augment | None] = lambda usual: usual  # From G-TDP's.


def _cifar(body: nn.Module, epochs: int, decay: float, reach: float) -> Architecture:
    """Our recipe for C1 to C4. `reach` scales G-TDP's shift, which here is by whole pixels."""

    def augment(usual: RandomShift) -> RandomShift:
        return dataclasses.replace(usual, max_shift=reach * usual.max_shift, whole_pixels=True)

    recipe = Recipe(2e-3, 250, epochs, drops=None, weight_decay=decay, adam=True)
    return Architecture(body, recipe, augment=augment)


ACCELERATOR_CHUNK_SIZE = 512
_DIGITS = Recipe(1e-3, epochs=12, drops=None, weight_decay=0, adam=True)
MODELS = {
    "small": Architecture(
        models.SmallNet(), Recipe(0.1, batch_size=64, epochs=10, drops=None), 512
    ),
    "small_gn": Architecture(
        models.SmallNet(group_norm=True), Recipe(0.03, batch_size=64, epochs=10, drops=None), 512
    ),
    "convnet64": Architecture(models.ConvNet64(), Recipe(0.01)),
    "vgg11": Architecture(models.VGG11(), Recipe(0.01)),
    "resnet18": Architecture(models.ResNet18(), Recipe(0.1)),
    "resnet18_224": Architecture(models.ResNet18(large_stem=True), Recipe(0.1), 32, side=224),
    "mobilenet_v2": Architecture(models.MobileNetV2(), Recipe(0.01), 64),
    "levit384": Architecture(models.LeViT384(), Recipe(0.01, 512, 100, (0.37, 0.62, 0.87)), 512),
    "swin_v2": Architecture(models.SwinV2(), Recipe(0.01, 256, 100, (0.5, 0.75, 0.9)), 64),
    "m1": Architecture(evaded.M1, _DIGITS, augment=lambda _: None),
    "m2": Architecture(evaded.M2, _DIGITS, augment=lambda _: None),
    "m3": Architecture(evaded.M3, _DIGITS, 512, augment=lambda _: None),
    "m4": Architecture(evaded.M4, _DIGITS, augment=lambda _: NoisyTurn()),
    "c1": _cifar(evaded.C1, epochs=60, decay=0.05, reach=1),
    "c2": _cifar(evaded.C2, epochs=200, decay=0.1, reach=1),
    "c3": _cifar(evaded.C3, epochs=100, decay=0.05, reach=0.5),
    "c4": _cifar(evaded.C4, epochs=200, decay=0.05, reach=0.5),
}
BENCHMARK_RECIPE = Recipe(0.1, 128, 200, (0.5, 0.75), weight_decay=2e-4, nesterov=False)
FEATURE_RECIPES = {"bullseye": baselines.bullseye, "bullseye-views": baselines.bullseye_for_views}
# The divisors that the baselines' own authors normalise by, where they differ from G-TDP's.
CRAFTING_DIVISORS = {
    ("witches-brew", "cifar10"): (0.2470, 0.2435, 0.2616),
    ("bullseye", "cifar10"): benchmark.STD,
}
LOSSES = {
    "cos": distances.d_cos,
    "ed": distances.d_ed,
    "add": distances.d_add,
    "mul": distances.d_mul,
}

_USERS_OWN = MODELS["vgg11"]  # Its recipe is the one that most of the paper's models share.


def layout(model: str, image_shape: tuple[int, ...]) -> str:
    """From 128 pixels up, `resnet18` means torchvision's layout."""
    return "resnet18_224" if model == "resnet18" and min(image_shape[:2]) >= 128 else model


def architecture(model: str) -> Architecture:
    return MODELS.get(model, _USERS_OWN)


def recipe(model: str, epochs: int | None) -> Recipe:
    own = architecture(model).recipe
    return dataclasses.replace(own, epochs=epochs or own.epochs)


def chunk_size(model: str, image_shape: tuple[int, ...]) -> int:
    entry = architecture(model)
    most = entry.cpu_chunk_size if backend.on_cpu() else ACCELERATOR_CHUNK_SIZE
    return max(1, min(most, most * entry.side**2 // (image_shape[0] * image_shape[1])))


def precision(name: Precision) -> Precision:
    """Resolves "auto": bfloat16 on TPUs and on NVIDIA GPUs from Ampere on."""
    if name != "auto":
        return name
    device = jax.devices()[0]
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    fast = device.platform == "tpu" or (major.isdigit() and int(major) >= 8)
    return "bfloat16" if fast else "float32"
