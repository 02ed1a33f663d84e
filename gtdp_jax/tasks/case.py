"""What victims are judged on: the data, the object, its known views and the two classes."""

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gtdp_jax.data_pipelines import photos, shapes, targets
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.errors import InputError
from gtdp_jax.tasks import seeds, sources
from gtdp_jax.tasks.fields import flag_name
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
    notes: tuple[str, ...] = ()  # On the views that were left out, and on how they were framed.
    views_left_out: bool = False  # For any reason other than that two have the very same pixels.
    known_assumed: bool = False  # The poisons do not say which views their poisoner knew.

    def resolve(self, settings: S) -> S:
        return dataclasses.replace(
            settings,
            target_class=self.dataset.classes[self.target_class],
            adversarial_class=self.dataset.classes[self.adversarial_class],
            known_views=max(1, int(self.known.sum())),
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
    settings: TargetSettings,
    dataset: Dataset,
    target: targets.Target,
    known: np.ndarray | None = None,
) -> Case:
    """Settles the classes and the known views, and leaves out views that are not held out.

    Args:
        known: a mask of the views that a poisoner had, if that is on record.
    """
    true = _true_class(settings, dataset, target)
    if true not in dataset.scored.labels:
        raise InputError(
            f"no test image is of class {dataset.classes[true]}, so the effect on that class "
            "cannot be measured. Raise --test-size, or add some to the test set."
        )
    adversarial = _adversarial_class(settings, dataset, true)
    if known is None:
        known = _known(settings, target)
    else:
        _refuse_choice(
            settings, known, "the poison set records which views its poisoner knew", "known_files"
        )
    notes = list(target.notes)
    for copy, original in target.copies.items():
        say(f"Leaving out {copy}, a copy of {original}")
    if target.copies:
        notes.append(f"{len(target.copies)} files are copies of other views, and count once.")

    trained = ~known & sources.in_training_set(target.images, dataset, settings.cache_dir)
    if trained.any():
        if (known | trained).all():
            raise InputError(
                f"every view of {target.name} that the poisoner does not know is in the training "
                "set, so none is held out. Move the photos out of --dataset."
            )
        notes.append(
            f"{trained.sum()} views are in the training set, so they are not held out and are left "
            "out of every score."
        )
    left_out = bool(trained.any() or target.near_copies)
    kept = target.only(~trained), known[~trained]
    return Case(dataset, *kept, true, adversarial, tuple(notes), left_out)


def _true_class(settings: TargetSettings, dataset: Dataset, target: targets.Target) -> int:
    """A target that states its class overrules the preset, but not the user."""
    given = target.name if settings.target_class == "from-name" else settings.target_class
    if target.label is None:
        return class_number("--target-class", given, dataset.classes)
    stated = class_number(f"{target.name}'s class", target.label, dataset.classes)
    chosen = "target_class" in settings.chosen
    if chosen and class_number("--target-class", given, dataset.classes) != stated:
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
        _refuse_choice(settings, target.known, f"{target.name} fixes its known views")
        return target.known
    if settings.known_layout == "even" and settings.known_at is None:
        return targets.evenly_spaced(target, settings.known_views)
    at = 0.5 if settings.known_at is None else settings.known_at
    if at > 1:
        raise InputError(f"--known-at is a fraction of the sequence, from 0 to 1, not {at:g}.")
    return targets.arc(target, settings.known_views, at)


def _refuse_choice(settings: TargetSettings, known: np.ndarray, reason: str, *more: str) -> None:
    """Refuses the flags that choose known views, where the choice is not the user's."""
    chosen = {"known_views", "known_layout", "known_at", *more} & set(settings.chosen)
    chosen -= {"known_views"} if settings.known_views == known.sum() else set()
    for name in sorted(chosen):
        raise InputError(f"{flag_name(name)} would change nothing: {reason}. Leave it out.")
