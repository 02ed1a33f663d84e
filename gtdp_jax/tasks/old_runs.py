"""Opens run folders and poison sets from before 0.4.0, which have no fingerprints of programs.

Those releases knew a run by its settings and by digests of its data and of the user's source files.
"""

import dataclasses
import hashlib
import site
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import numpy as np
from etils import epath

from gtdp_jax.data_pipelines.dataset import Dataset, digest
from gtdp_jax.runs import files, folder, manifests
from gtdp_jax.tasks import plugins
from gtdp_jax.tasks.plans import Plan
from gtdp_jax.tasks.settings import BUILT_IN_DATASETS, SWITCH_DEFAULTS, Settings

if TYPE_CHECKING:
    from gtdp_jax.tasks.lineup import Guard

S = TypeVar("S", bound=Settings)

_NEW_FLAGS = ("mirror", "photo_fit", "color_profiles")


class Parts(NamedTuple):
    """What a task's old identity covered, beside its settings and its data set.

    Attributes:
        views_left_out: whether views were found to be copies, which those releases missed.
    """

    plans: Sequence[Plan]
    guards: Sequence["Guard"] = ()
    digests: Mapping[str, str] = {}
    views_left_out: bool = False


def settings_of(workdir: epath.Path) -> dict[str, Any]:
    """The recorded settings if this is the folder of such a run, and otherwise none."""
    config = files.sound_json(workdir / "config.json")
    old = isinstance(config, dict) and "identity" not in config
    return config["settings"] if old and isinstance(config.get("settings"), dict) else {}


def adopt(settings: S) -> S:
    """If --workdir holds such a run, gives it the defaults that it began with."""
    if settings.workdir is None or settings.versioned or settings.task == "reproduce":
        return settings
    saved = settings_of(epath.Path(settings.workdir))
    earlier = manifests.old_behaviour(saved) if saved else {}
    if settings.preset == saved.get("preset") == "cifar10-small" and settings.task == "gtdp":
        same = saved.get("recipe") == getattr(settings, "recipe", None)
        shortcuts = {"retrains": 0} | (
            {"ensemble": 3, "steps": 80} if saved.get("recipe") == "strong" else {}
        )
        earlier |= shortcuts if same else {}
    kept = {name: value for name, value in earlier.items() if name not in settings.chosen}
    return dataclasses.replace(settings, **kept)


def compare(
    settings: Settings, dataset: Dataset, parts: Parts, saved: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """How a folder's settings differ from these, and which of its methods were corrected since."""
    ours = settings.record(incidental=False) | dict(parts.digests)
    ours |= {"train_digest": dataset.train_digest, "test_digest": dataset.test_digest}
    if settings.dataset not in BUILT_IN_DATASETS:
        ours["classes_digest"] = files.fingerprint(dataset.classes)
    if any(models := [_model_digest(plan) for plan in parts.plans]):
        ours["models_digest"] = files.fingerprint(models)
    if own := [_defense_digest(guard) for guard in parts.guards if ":" in guard.name]:
        ours["defenses_digest"] = files.fingerprint(own)
    saved = {k: v for k, v in saved.items() if SWITCH_DEFAULTS.get(k, ...) != v}
    ignored = {*settings.record(incidental=True), *_NEW_FLAGS}
    ignored |= {"target_digest", "known_files", "known_views"} if parts.views_left_out else set()
    ours = {name: ours.get(name) for name in {**ours, **saved} if name not in ignored}

    defenses = [guard.name for guard in parts.guards]
    corrected = {
        "mirroring": settings.mirror != manifests.old_behaviour(saved)["mirror"],
        "which views are held out": parts.views_left_out,
        "which test images count": dataset.scored is not dataset.test,
        "the baseline's step size": settings.dataset == "cifar10"
        and getattr(settings, "recipe", None) in ("witches-brew", "bullseye"),
        "EPIc": any("epic" in name for name in defenses),
        "the random draws of combined defences": any(g.shares_draws for g in parts.guards),
    }
    return folder.differences(saved, ours), [name for name, holds in corrected.items() if holds]


def _model_digest(plan: Plan) -> str | None:
    digests = [_source_digest(plan.blueprint.model)] if ":" in plan.blueprint.model else []
    if plan.start is not None:
        constants = np.array([plan.blueprint.mean, plan.blueprint.std])
        digests.append(digest(constants, *jax.tree.leaves(plan.start)))
    return files.fingerprint(digests) if digests else None


def _defense_digest(guard: "Guard") -> str:
    if guard.matches is not None:
        return files.fingerprint([guard.name, _defense_digest(guard.matches)])
    told = {"spectral": guard.budget, "knn": guard.budget}
    digests = [_source_digest(name) if ":" in name else told.get(name) for name in guard.families]
    return files.fingerprint([guard.name, digests])


def _source_digest(name: str) -> str:
    """Of the factory's package, and of the other local modules that importing it brought in."""
    own, imported = name.partition(":")[0].partition(".")[0], plugins.load(name).imported
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    hasher = hashlib.sha256()
    for key, new in sorted(imported.items()):
        package, file = (
            key.partition(".")[0],
            getattr(sys.modules.get(key), "__dict__", {}).get("__file__"),
        )
        if file and Path(file).is_file():
            local = package != "gtdp_jax" and not any(map(Path(file).is_relative_to, libraries))
            if package == own or (local and new):
                hasher.update(Path(file).read_bytes())
    return hasher.hexdigest()
