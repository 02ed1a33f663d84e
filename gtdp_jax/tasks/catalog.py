"""The names that flags use, and what each stands for."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax

from gtdp_jax import backend, distances, models
from gtdp_jax.data_pipelines import cifar10, shapes
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.tasks.progress import say
from gtdp_jax.tasks.settings import Precision, Settings
from gtdp_jax.training import Recipe


class Architecture(NamedTuple):
    body: nn.Module
    recipe: Recipe
    cpu_chunk_size: int = 128  # A GPU or TPU takes `ACCELERATOR_CHUNK_SIZE`.


ACCELERATOR_CHUNK_SIZE = 512
MODELS = {
    "small": Architecture(
        models.SmallNet(), Recipe(0.1, batch_size=64, epochs=10, drops=None), 512
    ),
    "convnet64": Architecture(models.ConvNet64(), Recipe(0.01)),
    "vgg11": Architecture(models.VGG11(), Recipe(0.01)),
    "resnet18": Architecture(models.ResNet18(), Recipe(0.1)),
}
LOSSES = {
    "cos": distances.d_cos,
    "ed": distances.d_ed,
    "add": distances.d_add,
    "mul": distances.d_mul,
}


def recipe(model: str, epochs: int | None) -> Recipe:
    own = MODELS[model].recipe
    return dataclasses.replace(own, epochs=epochs or own.epochs)


def chunk_size(model: str) -> int:
    return MODELS[model].cpu_chunk_size if backend.on_cpu() else ACCELERATOR_CHUNK_SIZE


def precision(name: Precision) -> Precision:
    """Resolves "auto": bfloat16 on TPUs and on NVIDIA GPUs from Ampere on."""
    if name != "auto":
        return name
    device = jax.devices()[0]
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    fast = device.platform == "tpu" or (major.isdigit() and int(major) >= 8)
    return "bfloat16" if fast else "float32"


def dataset(settings: Settings) -> Dataset:
    if settings.dataset == "shapes":
        return shapes.load(settings.train_size, settings.test_size)
    folder = settings.data_dir or settings.cache_dir / "data"
    if settings.data_dir is None and cifar10.find(folder) is None:
        say(f"Downloading CIFAR-10 (163 MB) to {folder}")
        cifar10.download(folder)
    return cifar10.load(folder, settings.train_size, settings.test_size)
