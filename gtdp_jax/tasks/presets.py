"""Named sets of defaults. The settings' own defaults are the paper's, on CIFAR-10."""

import math
from collections.abc import Mapping
from typing import Any

from gtdp_jax.tasks.settings import BUILT_IN_DATASETS

_IMAGENET = {"dataset": "imagenet", "target_class": "n04285008", "epsilon": 8.0}  # Sports car.
PRESETS: dict[str, dict[str, Any]] = {
    "demo": {
        "dataset": "shapes",
        "train_size": 2560,
        "test_size": 1000,
        "model": "small",
        "epochs": 8,
        "target_class": "mug",
        "adversarial_class": "can",
        "budget": 0.05,
        "steps": 60,
        "retrains": 2,
        "victim_runs": 3,
    },
    "cifar10-small": {
        "dataset": "cifar10",
        "train_size": 5120,
        "model": "small",
        "epochs": 10,
        "target_class": "automobile",
        "adversarial_class": "ship",
        "budget": 0.05,
        "steps": 250,
        "retrains": 0,
        "victim_runs": 3,
    },
    "cifar10": {"dataset": "cifar10", "target_class": "automobile"},
    "cifar10-birds": {"dataset": "cifar10", "target_class": "bird", "known_views": 20},
    "benchmark": {
        "dataset": "cifar10",
        "epsilon": 8.0,
        "retrains": 0,
        "victims": ("resnet18", "mobilenet_v2", "vgg11"),
        "victim_runs": 1,
        "victim_recipe": "benchmark",
    },
    "mnist": {"dataset": "mnist", "model": "m1"},
    "imagenet100": _IMAGENET | {"imagenet": "subset", "budget": 0.005, "retrains": 2},
    # The subset's 0.5% would be five times a class here, so this keeps its number of poisons.
    "imagenet": _IMAGENET
    | {"imagenet": "all", "budget": 0.0005, "retrains": 1}
    | {"surrogate_epochs": 60, "epochs": 120, "victim_runs": 1},
}
# What a crafting method changes in a preset.
RECIPES: dict[str, dict[str, Any]] = {
    "strong": {"retrains": 1, "augment_views": "on"},
    "witches-brew": {"loss": "cos", "restarts": 8, "retrains": 0},
    "bullseye": {"steps": 1200, "retrains": 0},
    "random-noise": {"retrains": 0},
}
# What --recipe strong changes where the preset's cost allows more, or less, than two surrogates.
STRONG: dict[str, dict[str, Any]] = {
    "demo": {"retrains": 2},
    "cifar10-small": {"retrains": 0, "ensemble": 3, "steps": 80},
    "benchmark": {"retrains": 0, "augment_views": None},  # Its one view is the one that counts.
}
# What UPSET and ANGRI change in a preset.
EVASION: dict[str, dict[str, Any]] = {
    "demo": {"classifier_epochs": 8, "epochs": 20, "test_size": 500, "pgd_size": 50},
    "cifar10-small": {"epochs": 10, "generator": "small", "pgd_size": 100},
    "cifar10": {"model": "c1"},
    "imagenet100": {"epsilon": None},
    "imagenet": {"epsilon": None, "epochs": 25},
}


def recipe(name: str, preset: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """What a crafting method changes in a preset, beside the flags that were given."""
    values = RECIPES.get(name, {})
    if preset != "cifar10-small" or not _harder_than_small(given):
        return values | (STRONG.get(preset, {}) if name == "strong" else {})
    # The preset skips retraining, which does little at its own size. On more images, or with
    # fewer poisons, that may understate the attack.
    retrains = 0 if given.get("surrogate_epochs") == 0 else values.get("retrains", 4)
    return values | {"retrains": max(0, min(retrains, given.get("steps", retrains)))}


def _harder_than_small(given: Mapping[str, Any]) -> bool:
    small = PRESETS["cifar10-small"]
    own_data = given.get("dataset", "cifar10") not in BUILT_IN_DATASETS
    size = given.get("train_size", math.inf if own_data else small["train_size"])
    return size > small["train_size"] or given.get("budget", small["budget"]) < small["budget"]


def defaults(preset: str, dataset: str | None, task: str) -> dict[str, Any]:
    """A preset's values. Its class names are for its own data set, its sizes for built-in ones."""
    values = PRESETS[preset] | (EVASION.get(preset, {}) if task in ("upset", "angri") else {})
    if dataset in (None, values["dataset"]) or "imagenet" in values:
        return values
    dropped = ("_class",) if dataset in BUILT_IN_DATASETS else ("_class", "train_size", "test_size")
    return {name: value for name, value in values.items() if not name.endswith(dropped)}
