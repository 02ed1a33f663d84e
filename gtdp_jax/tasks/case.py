"""What victims are judged on: the data, the object, its known views and the two classes."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gtdp_jax.data_pipelines import photos, shapes, targets
from gtdp_jax.data_pipelines.dataset import Dataset, digest
from gtdp_jax.errors import InputError
from gtdp_jax.tasks import presets, seeds, sources
from gtdp_jax.tasks.progress import say
from gtdp_jax.tasks.settings import TargetSettings
from gtdp_jax.tasks.sources import class_number

S = TypeVar("S", bound=TargetSettings)


@dataclass(frozen=True, eq=False)
class Case:
    dataset: Dataset
    target: targets.Target
    known: np.ndarray  # A mask over the target's views.
    target_class: int
    adversarial_class: int

    def resolve(self, settings: S) -> S:
        return dataclasses.replace(
            settings,
            target_class=self.dataset.classes[self.target_class],
            adversarial_class=self.dataset.classes[self.adversarial_class],
            known_views=int(self.known.sum()),
            known_files=tuple(np.array(self.target.names)[self.known].tolist()),
        )


def read_target(settings: TargetSettings, dataset: Dataset, seed: int) -> targets.Target:
    """What --target names, or the built-in object of this seed."""
    require_target(settings)
    if settings.target is not None:
        return sources.target(settings, dataset)
    target = shapes.target(
        class_number("--target-class", settings.target_class, dataset.classes), seed
    )
    return dataclasses.replace(target, images=photos.resize_all(target.images, dataset.image_shape))


def require_target(settings: TargetSettings) -> None:
    if settings.target is None and settings.dataset != "shapes":
        raise InputError(f"{settings.dataset} needs --target: a folder of one object's photos.")


def make(
    settings: TargetSettings, dataset: Dataset, target: targets.Target, seen: Collection[str] = ()
) -> Case:
    """`seen` has the digests of views that a poisoner is known to have had."""
    true = _true_class(settings, dataset, target)
    if true not in dataset.test.labels:
        raise InputError(
            f"no test image is of class {dataset.classes[true]}, so the effect on that class "
            "cannot be measured. Raise --test-size."
        )
    for copy, original in target.copies.items():
        say(f"Leaving out {copy}, a copy of {original}")
    known = np.array([digest(view) in seen for view in target.images])
    known = known if known.any() else _known(settings, target)
    return Case(dataset, target, known, true, _adversarial_class(settings, dataset, true))


def _true_class(settings: TargetSettings, dataset: Dataset, target: targets.Target) -> int:
    """A target that states its class overrules the preset, but not the user."""
    given = target.name if settings.target_class == "from-name" else settings.target_class
    if target.label is None:
        return class_number("--target-class", given, dataset.classes)
    stated = class_number(f"{target.name}'s class", target.label, dataset.classes)
    usual = None, presets.PRESETS[settings.preset].get("target_class")
    if given not in usual and class_number("--target-class", given, dataset.classes) != stated:
        raise InputError(
            f"{target.name} is of class {dataset.classes[stated]}, not {given}. "
            "Leave out --target-class."
        )
    return stated


def _adversarial_class(settings: TargetSettings, dataset: Dataset, true: int) -> int:
    if settings.adversarial_class == "random":
        others = np.delete(np.arange(len(dataset.classes)), true)
        return int(seeds.rng(settings.seed, seeds.ADVERSARIAL_CLASS).choice(others))
    adversarial = class_number("--adversarial-class", settings.adversarial_class, dataset.classes)
    if adversarial == true:
        raise InputError(
            f"the adversarial class is the object's true class, {dataset.classes[true]}. "
            "Give another --adversarial-class."
        )
    return adversarial


def _known(settings: TargetSettings, target: targets.Target) -> np.ndarray:
    if settings.known_files:
        return targets.named(target, settings.known_files)
    if target.known is not None:
        say(f"{target.name} fixes its known views, so --known-views is not used.")
        return target.known
    if settings.known_layout == "even" and settings.known_at is None:
        return targets.evenly_spaced(target, settings.known_views)
    at = 0.5 if settings.known_at is None else settings.known_at
    if at > 1:
        raise InputError(f"--known-at is a fraction of the sequence, from 0 to 1, not {at:g}.")
    return targets.arc(target, settings.known_views, at)
