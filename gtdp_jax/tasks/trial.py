"""One G-TDP trial's inputs: the object, its known views, the two classes and the bases."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from gtdp_jax.data_pipelines import photos, shapes, targets
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.errors import InputError
from gtdp_jax.poisoning import bases
from gtdp_jax.tasks import catalog, plans, presets, seeds, setup, sources
from gtdp_jax.tasks.progress import say
from gtdp_jax.tasks.settings import GtdpSettings
from gtdp_jax.tasks.sources import class_number


@dataclass(frozen=True, eq=False)
class Trial:
    settings: GtdpSettings  # Resolved.
    dataset: Dataset
    target: targets.Target
    known: np.ndarray  # A mask over the target's views.
    target_class: int
    adversarial_class: int
    indices: np.ndarray  # Of the bases, in the training set.
    surrogate: plans.Plan
    victims: tuple[plans.Plan, ...]

    @property
    def bases(self) -> np.ndarray:
        return self.dataset.train.images[self.indices]

    def poisoned_images(self, poisons: np.ndarray) -> np.ndarray:
        return bases.substitute(self.dataset.train.images, self.indices, poisons)


def prepare(settings: GtdpSettings) -> Trial:
    """Loads and checks everything, so that nothing is refused after training has begun."""
    if settings.target is None and settings.dataset != "shapes":
        raise InputError(f"{settings.dataset} needs --target: a folder of one object's photos.")
    dataset = sources.dataset(settings)
    if settings.target is None:
        target_class = class_number("--target-class", settings.target_class, dataset.classes)
        target = shapes.target(target_class, settings.seed)
        views = photos.resize_all(target.images, dataset.image_shape)
        target = dataclasses.replace(target, images=views)
    else:
        target = sources.target(settings, dataset)
        target_class = _true_class(settings, dataset, target)
    if target_class not in dataset.test.labels:
        raise InputError(
            f"no test image is of class {dataset.classes[target_class]}, so the effect on that "
            "class cannot be measured. Raise --test-size."
        )
    adversarial_class = _adversarial_class(settings, dataset, target_class)
    known = _known(settings, target)
    indices = _bases(settings, dataset, adversarial_class)

    names = tuple(dict.fromkeys(settings.victims or [settings.model]))
    settings = setup.resolve(settings, dataset, (settings.model, *names))
    surrogate = plans.make(
        settings, dataset, settings.model, settings.weights, settings.surrogate_epochs
    )
    victims = tuple(plans.make(settings, dataset, name, settings.victim_weights) for name in names)
    resolved = dataclasses.replace(
        settings,
        target_class=dataset.classes[target_class],
        adversarial_class=dataset.classes[adversarial_class],
        known_views=int(known.sum()),
        known_files=tuple(np.array(target.names)[known].tolist()),
        victims=names,
        chunk_size=settings.chunk_size
        or catalog.chunk_size(surrogate.blueprint.model, dataset.image_shape),
    )
    classes = target_class, adversarial_class
    return Trial(resolved, dataset, target, known, *classes, indices, surrogate, victims)


def _true_class(settings: GtdpSettings, dataset: Dataset, target: targets.Target) -> int:
    """A target that states its class overrules the preset, but not the user."""
    given = settings.target_class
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


def _adversarial_class(settings: GtdpSettings, dataset: Dataset, true: int) -> int:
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


def _known(settings: GtdpSettings, target: targets.Target) -> np.ndarray:
    if settings.known_files:
        return targets.named(target, settings.known_files)
    if target.known is not None:
        say(f"{target.name} fixes its known views, so --known-views is not used.")
        return target.known
    choose = targets.arc if settings.known_layout == "arc" else targets.evenly_spaced
    return choose(target, settings.known_views)


def _bases(settings: GtdpSettings, dataset: Dataset, adversarial_class: int) -> np.ndarray:
    labels = dataset.train.labels
    count = bases.poison_count(settings.budget, len(labels))
    available = int((labels == adversarial_class).sum())
    if round(settings.budget * len(labels), 6) < 1:
        raise InputError(
            f"--budget {settings.budget:g} of {len(labels)} training images is no whole image. "
            "Raise --budget or --train-size."
        )
    if count > available:
        raise InputError(
            f"--budget {settings.budget:g} is {count} poisons, but the class "
            f"{dataset.classes[adversarial_class]} has {available} training images. Lower --budget."
        )
    rng = seeds.rng(settings.seed, seeds.BASES)
    return bases.random_bases(rng, labels, adversarial_class, count)
