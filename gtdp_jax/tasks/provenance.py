"""The flags that a poison set supplies to `evaluate` and `export`. Nothing here imports JAX."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gtdp_jax.errors import InputError
from gtdp_jax.runs import manifests
from gtdp_jax.tasks.fields import flag_name
from gtdp_jax.tasks.settings import MODELS, Settings

_DATA = (
    "dataset",
    "data_dir",
    "train_size",
    "test_size",
    "validation_size",
    "image_size",
    "imagenet",
    "stream_above",
)
_TARGET = ("target", "object", "subfolders", "known_files")
_TRAINING = (
    "seed", "model", "victims", "epochs", "learning_rate", "batch_size", "victim_weights",
    "victim_runs", "victim_recipe", "augment_victim",
)  # fmt: skip


def inherited(kind: type[Settings], given: Mapping[str, Any]) -> list[str]:
    """Arguments to put before the user's own, which then override them."""
    path: Path = given["poisons"]
    manifest = manifests.read(path)
    recorded = dict(manifest.get("settings", {}))
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Only a run has paths.
        recorded |= json.loads((path / "config.json").read_bytes())["settings"]
    if not Path(str(recorded.get("data_dir"))).exists():
        recorded.pop("data_dir", None)

    names = ["target_class"] if "target" in given or not manifest.get("target") else []
    names += _DATA if given.get("dataset") in (None, recorded.get("dataset")) else _DATA[2:]
    # A set without views of its own says at most where they were.
    names += () if manifest.get("target") else _TARGET[-1:] if "target" in given else _TARGET
    names += () if "preset" in given else _TRAINING
    if "known_digests" in manifest:
        recorded.pop("known_files", None)
    if "model" in given or "victims" in given:
        names = [name for name in names if name not in ("model", "victims", "victim_weights")]

    # A set that was crafted with sizes or a model of its own must not get the demo's.
    words = ["--preset", "cifar10"] if recorded and "preset" not in given else []
    for field in dataclasses.fields(kind):
        value = recorded.get(field.name)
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
    return words


def _words(path: Path, flag: str, values: list[str]) -> list[str]:
    """No recorded value may pass for a flag."""
    if len(values) == 1:
        return [f"{flag}={values[0]}"]
    if any(value.startswith("-") for value in values):
        raise InputError(
            f"{path} records a {flag} that begins with a dash. Give that flag yourself."
        )
    return [flag, *values]
