"""Which flags would change nothing, so that they are refused and not silently ignored.

This goes by the settings alone. What depends on the data is refused where the data is read.
Nothing here imports JAX.
"""

import dataclasses
from collections.abc import Iterator

from gtdp_jax.tasks.settings import (
    BUILT_IN_DATASETS,
    EvaluateSettings,
    EvasionSettings,
    GtdpSettings,
    ReproduceSettings,
    Settings,
    TargetSettings,
    is_model,
)

_Rule = tuple[str, str]  # Some flags' names, apart by spaces, and why they have no effect.

_KNOWN = "known_views known_layout known_at"
_DATA = (
    "preset dataset data_dir train_size test_size validation_size image_size imagenet stream_above "
    "photo_fit color_profiles"
)
# The tasks that train nothing take only these of the flags that the others share.
_SHARED_FLAGS = {
    "predict": "task cache_dir model precision photo_fit color_profiles",
    "perturb": "task cache_dir image_size photo_fit color_profiles",
    "export": f"task cache_dir seed {_DATA}",
}


def never_used(task: str) -> dict[str, str]:
    """The flags that this task has no use for, whatever the others are, with the reason."""
    if task == "evaluate":
        return {"weights": "evaluate trains no surrogate, and its victims take --victim-weights"}
    shared = [field.name for field in dataclasses.fields(Settings)]
    unused = set(shared) - set(_SHARED_FLAGS[task].split() if task in _SHARED_FLAGS else shared)
    unused |= {"adversarial_class"} if task == "export" else set()
    return dict.fromkeys(unused, f"--task={task} has no use for it")


def unused(settings: Settings) -> dict[str, str]:
    """Each flag that has no effect beside the others, with the reason."""
    rules = [*_of_data(settings), *_of_task(settings)]
    found = {name: reason for names, reason in rules for name in names.split()}
    return found | never_used(settings.task)


def _of_data(settings: Settings) -> Iterator[_Rule]:
    name = settings.dataset
    if settings.task in ("predict", "perturb", "reproduce"):
        return
    if name == "shapes":
        yield "data_dir", "the built-in shapes are in no folder, and your own data is a --dataset"
    elif name not in (*BUILT_IN_DATASETS, "imagenet", "folder", "npz") and ":" not in name:
        yield "data_dir", "--dataset gives the data's place"
    if name in (*BUILT_IN_DATASETS, "npz") or name.lower().endswith(".npz"):
        yield "stream_above", "only folders and tensorflow-datasets' sets can be streamed"
    if name in BUILT_IN_DATASETS and getattr(settings, "target", None) is None:
        yield "photo_fit color_profiles", "this run reads no photos"
    if settings.validation_size is not None:
        yield "test_size", "--validation-size takes the place of the test set"


def _of_task(settings: Settings) -> Iterator[_Rule]:
    if isinstance(settings, TargetSettings):
        if settings.target is None:
            yield "object subfolders", "there is no --target to choose from"
        if settings.known_files:
            yield _KNOWN, "--known-files names the known views"
        elif settings.known_at is not None and settings.known_layout == "even":
            yield "known_layout", "--known-at takes adjoining views"
    if isinstance(settings, GtdpSettings):
        yield from _of_crafting(settings)
    if isinstance(settings, EvaluateSettings) and settings.model not in settings.victims:
        yield "model" * bool(settings.victims), "--victims names the models to train"
    if isinstance(settings, EvasionSettings):
        yield from _of_evasion(settings)
    if isinstance(settings, ReproduceSettings) and settings.summary_only:
        yield "shard", "--summary-only runs nothing, and tabulates every shard's trials"


def _of_crafting(settings: GtdpSettings) -> Iterator[_Rule]:
    if settings.setup is not None:
        yield f"budget adversarial_class known_files {_KNOWN}", "--setup fixes it"
    if settings.recipe in ("bullseye", "bullseye-views"):
        yield "loss", f"--recipe {settings.recipe} matches features, not gradients"
    if settings.recipe == "random-noise":
        names = "loss steps retrains restarts"
        if settings.bases != "aligned":  # To choose the bases takes a surrogate.
            names += " ensemble surrogate_epochs weights chunk_size augment_poisoner augment_views"
            names += " model" * bool(settings.victims and settings.model not in settings.victims)
        yield names, "--recipe random-noise optimises nothing"


def _of_evasion(settings: EvasionSettings) -> Iterator[_Rule]:
    train_on = settings.train_on or (settings.model,)
    if settings.model not in train_on:
        yield "model", "--train-on names the classifiers"
    if not any(map(is_model, train_on)):
        yield "weights", "the classifiers in --train-on are trained already"
    if not any(map(is_model, (*train_on, *settings.victims))):
        yield "classifier_epochs", "the classifiers are trained already"
    if settings.yardsticks == "off":
        yield "pgd_size", "--yardsticks is off"
    if settings.epsilon is not None and settings.scale >= 2 * settings.epsilon / 255:
        yield "scale", "--epsilon is the tighter bound"
