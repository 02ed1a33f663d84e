"""Trained classifiers from elsewhere: a saved one of ours, or a torchvision or timm ResNet-18."""

import re
from pathlib import Path

import numpy as np
from flax import traverse_util

from gtdp_jax.data_pipelines import imagenet
from gtdp_jax.errors import InputError
from gtdp_jax.models.resnet import TORCHVISION_NAMES
from gtdp_jax.tasks import plugins, saved
from gtdp_jax.tasks.settings import Settings


def load(path: Path, settings: Settings) -> saved.Trained:
    """Reads a saved classifier, a safetensors file, or a Hugging Face repository by its name."""
    if path.is_dir() and (path / "model.safetensors").exists():
        return _from_torch(path / "model.safetensors")
    if path.is_file():
        return _from_torch(path)
    if not path.exists():
        # Any other name with a slash may be a mistyped folder, which is nobody else's business.
        if name := re.fullmatch(r"hf:([\w.-]+/[\w.-]+)|(timm/[\w.-]+)", path.as_posix()):
            return _from_torch(_download(name[1] or name[2]))
        raise InputError(
            f"{path} does not exist. Give a saved classifier's folder, a safetensors file, or a "
            "model on Hugging Face as hf:OWNER/NAME."
        )
    model = saved.blueprint(path).model
    named = model == settings.model or plugins.is_trusted(model, settings.cache_dir)
    if plugins.is_plugin(model) and not named:
        raise InputError(
            f"{path} is a model of {model}, which would be imported and run. "
            f"If you trust that code, add --model {model}."
        )
    return saved.load(path)


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # Its HTTP library's errors share no base with its own.
        raise InputError(
            f"{name} is no path here, and Hugging Face did not give it ({type(error).__name__}). "
            f"Download https://huggingface.co/{name}/resolve/main/model.safetensors, and give "
            "that file."
        ) from error


def _from_torch(file: Path) -> saved.Trained:
    import safetensors.flax

    try:
        tensors = safetensors.flax.load_file(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"cannot read {file} as safetensors ({error}). Replace it, or convert it with "
            "safetensors.torch.save_file(model.state_dict(), PATH)."
        ) from error
    theirs = {
        re.sub(r"^((module|model|_orig_mod)\.)+", "", name): np.asarray(value, np.float32)
        for name, value in tensors.items()
        if not name.endswith("num_batches_tracked")
    }
    classes = tuple(map(str, range(np.size(theirs.get("fc.bias", 0)))))
    blueprint = saved.Blueprint("resnet18_224", classes, (224, 224, 3), imagenet.MEAN, imagenet.STD)
    ours, wrong = {}, []
    for path, leaf in traverse_util.flatten_dict(saved.shapes(blueprint)).items():
        name = ".".join(path[1:])
        for pattern, replacement in TORCHVISION_NAMES:
            name = re.sub(pattern, replacement, name)
        value = theirs.pop(name, np.zeros(0))
        ours[path] = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
        if ours[path].shape != leaf.shape or not np.isfinite(value).all():
            wrong.append(name)
    if wrong or theirs:
        problem = f"{wrong[0]} is missing or does not fit" if wrong else f"it has {min(theirs)}"
        raise InputError(f"{file} is not a torchvision or timm ResNet-18: {problem}. Give one.")
    return saved.Trained(blueprint, traverse_util.unflatten_dict(ours), [])
