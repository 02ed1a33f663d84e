"""The flags that a poison set supplies to `evaluate` and `export`. Nothing here imports JAX."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gtdp_jax.errors import InputError
from gtdp_jax.runs import manifests
from gtdp_jax.tasks import presets
from gtdp_jax.tasks.fields import flag_name
from gtdp_jax.tasks.settings import MODELS, NO_WEIGHTS, Settings

_DATA = (
    "dataset", "data_dir", "mirror", "train_size", "test_size", "validation_size", "image_size",
    "imagenet", "stream_above", "photo_fit", "color_profiles",
)  # fmt: skip
_TARGET = ("target", "object", "subfolders", "known_files")
_TRAINING = (
    "seed", "model", "victims", "epochs", "learning_rate", "batch_size", "victim_runs",
    "victim_recipe", "augment_victim",
)  # fmt: skip


class Inheritance(NamedTuple):
    """What a poison set supplies.

    Attributes:
        words: arguments whose values become the defaults.
        victim_epochs: the epochs that a preset or a model's own recipe gave the set's victims.
            Nobody chose them, so they hold for those models alone.
    """

    words: list[str]
    victim_epochs: tuple[tuple[str, int], ...] = ()


def recorded(path: Path) -> dict[str, Any]:
    """The settings that a set records. Only a run's folder has its paths too."""
    settings = dict(manifests.read(path).get("settings", {}))
    folder = path.parent if path.name == "poisons.npz" else path
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        settings |= json.loads((folder / "config.json").read_bytes())["settings"]
    if settings and "mirror" not in settings:
        settings |= manifests.old_behaviour(settings)
    if settings.get("victim_weights") not in (None, NO_WEIGHTS):
        settings["fine_tuned_victims"] = True
    return settings


def inherited(kind: type[Settings], given: Mapping[str, Any]) -> Inheritance:
    path: Path = given["poisons"]
    manifest, settings = manifests.read(path), recorded(path)
    if not Path(str(settings.get("data_dir"))).exists():
        settings.pop("data_dir", None)

    names = ["target_class"] if "target" in given or not manifest.get("target") else []
    names += _DATA if given.get("dataset") in (None, settings.get("dataset")) else _DATA[2:]
    # A set without views of its own says at most where they were.
    names += () if manifest.get("target") else _TARGET[-1:] if "target" in given else _TARGET
    names += () if "preset" in given else _TRAINING
    if "known_digests" in manifest:
        settings.pop("known_files", None)
    if "model" in given or "victims" in given:
        names = [name for name in names if name not in ("model", "victims")]
    if given["task"] == "export":
        names = [name for name in names if name == "seed" or name not in _TRAINING]
    elif "victim_weights" not in given and settings.get("fine_tuned_victims"):
        if settings.get("victim_weights") is None:
            raise InputError(
                f"the victims of {path} were fine-tuned, and it does not say from which weights. "
                f"Give them as --victim-weights, or train from scratch with --victim-weights "
                f"{NO_WEIGHTS}."
            )
        names.append("victim_weights")

    victim_epochs: tuple[tuple[str, int], ...] = ()
    if "epochs" in names and not _chose_epochs(settings):
        names.remove("epochs")
        recipe = settings.get("victim_recipe") or "paper"
        if given.get("victim_recipe", recipe) == recipe:
            victim_epochs = _victim_epochs(path, settings)

    # A set that was crafted with sizes or a model of its own must not get the demo's.
    words = ["--preset", "cifar10"] if settings and "preset" not in given else []
    for field in dataclasses.fields(kind):
        value = settings.get(field.name)
        if field.name not in names or value in (None, []):
            continue
        values = list(map(str, value if isinstance(value, list) else [value]))
        if field.name in ("model", "victims") and not set(values) <= set(MODELS):
            if field.name == "victims":
                raise InputError(
                    f"{path} names the model {' '.join(values)}, which would be imported and run. "
                    "Choose the victims with --victims."
                )
        else:
            words += _words(path, flag_name(field.name), values)
    return Inheritance(words, victim_epochs)


def _chose_epochs(settings: Mapping[str, Any]) -> bool:
    if "chosen" in settings:
        return "epochs" in (settings["chosen"] or ())
    # Before 0.4.0 that went unrecorded, so a preset's number or the model's own is taken as such.
    from gtdp_jax.tasks import catalog

    model = str(settings.get("model"))
    usual = [p.get("epochs") for p in presets.PRESETS.values() if p["dataset"] != "imagenet"]
    usual += [catalog.recipe(model, None).epochs, presets.PRESETS["imagenet"]["epochs"]]
    return settings.get("epochs") not in usual


def _victim_epochs(path: Path, settings: Mapping[str, Any]) -> tuple[tuple[str, int], ...]:
    epochs = settings.get("epochs")
    try:
        pairs = settings.get("victim_epochs") or [(v, epochs) for v in settings.get("victims", ())]
        return tuple((str(name), max(1, int(count))) for name, count in pairs if count)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} records epochs that are no number. Give --preset.") from error


def _words(path: Path, flag: str, values: list[str]) -> list[str]:
    """No recorded value may pass for a flag."""
    if len(values) == 1:
        return [f"{flag}={values[0]}"]
    if any(value.startswith("-") for value in values):
        raise InputError(
            f"{path} records a {flag} that begins with a dash. Give that flag yourself."
        )
    return [flag, *values]
