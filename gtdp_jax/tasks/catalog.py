"""The names that flags use for models, losses and precisions, and what each stands for."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax

from gtdp_jax import backend, distances, models
from gtdp_jax.tasks.settings import Precision
from gtdp_jax.training import Recipe


class Architecture(NamedTuple):
    body: nn.Module
    recipe: Recipe
    cpu_chunk_size: int = 128  # A GPU or TPU takes `ACCELERATOR_CHUNK_SIZE`.
    side: int = 32  # Of the images that the chunk sizes are for.


ACCELERATOR_CHUNK_SIZE = 512
MODELS = {
    "small": Architecture(
        models.SmallNet(), Recipe(0.1, batch_size=64, epochs=10, drops=None), 512
    ),
    "convnet64": Architecture(models.ConvNet64(), Recipe(0.01)),
    "vgg11": Architecture(models.VGG11(), Recipe(0.01)),
    "resnet18": Architecture(models.ResNet18(), Recipe(0.1)),
    "resnet18_224": Architecture(models.ResNet18(large_stem=True), Recipe(0.1), 32, side=224),
    "mobilenet_v2": Architecture(models.MobileNetV2(), Recipe(0.01), 64),
    "levit384": Architecture(models.LeViT384(), Recipe(0.01, 512, 100, (0.37, 0.62, 0.87)), 512),
    "swin_v2": Architecture(models.SwinV2(), Recipe(0.01, 256, 100, (0.5, 0.75, 0.9)), 64),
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


def recipe(model: str, epochs: int | None) -> Recipe:
    own = MODELS.get(model, _USERS_OWN).recipe
    return dataclasses.replace(own, epochs=epochs or own.epochs)


def chunk_size(model: str, image_shape: tuple[int, ...]) -> int:
    entry = MODELS.get(model, _USERS_OWN)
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
