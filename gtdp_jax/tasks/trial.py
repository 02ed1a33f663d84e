"""One G-TDP trial's inputs: the object, its known views, the two classes and the bases."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from gtdp_jax.data_pipelines import shapes, targets
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.errors import InputError
from gtdp_jax.poisoning import bases
from gtdp_jax.tasks import catalog, seeds, setup
from gtdp_jax.tasks.settings import GtdpSettings


@dataclass(frozen=True, eq=False)
class Trial:
    settings: GtdpSettings  # Resolved.
    dataset: Dataset
    target: targets.Target
    known: np.ndarray  # A mask over the target's views.
    target_class: int
    adversarial_class: int
    indices: np.ndarray  # Of the bases, in the training set.

    @property
    def bases(self) -> np.ndarray:
        return self.dataset.train.images[self.indices]

    def poisoned_images(self, poisons: np.ndarray) -> np.ndarray:
        return bases.substitute(self.dataset.train.images, self.indices, poisons)


def prepare(settings: GtdpSettings) -> Trial:
    """Loads and checks everything, so that nothing is refused after training has begun."""
    if settings.target is None and settings.dataset != "shapes":
        raise InputError(f"{settings.dataset} needs --target: a folder of one object's photos.")
    if settings.target is not None and not settings.target.exists():
        raise InputError(f"--target {settings.target} does not exist. Give a folder of photos.")
    dataset = catalog.dataset(settings)
    target_class, adversarial_class = _classes(settings, dataset)
    if settings.target is None:
        target = shapes.target(target_class, settings.seed)
    else:
        target = targets.from_folder(settings.target, dataset.train.images.shape[1:3])
    if settings.known_files:
        known = targets.named(target, settings.known_files)
    else:
        choose = targets.arc if settings.known_layout == "arc" else targets.evenly_spaced
        known = choose(target, settings.known_views)
    indices = _bases(settings, dataset, adversarial_class)

    victims = tuple(dict.fromkeys(settings.victims or [settings.model]))
    resolved = dataclasses.replace(
        setup.resolve(settings, dataset, (settings.model, *victims)),
        target_class=dataset.classes[target_class],
        adversarial_class=dataset.classes[adversarial_class],
        known_views=int(known.sum()),
        known_files=tuple(np.array(target.names)[known].tolist()),
        victims=victims,
        chunk_size=settings.chunk_size or catalog.chunk_size(settings.model),
    )
    return Trial(resolved, dataset, target, known, target_class, adversarial_class, indices)


def _classes(settings: GtdpSettings, dataset: Dataset) -> tuple[int, int]:
    true = _class_number("--target-class", settings.target_class, dataset)
    if true not in dataset.test.labels:
        raise InputError(
            f"no test image is of class {dataset.classes[true]}, so the effect on that class "
            "cannot be measured. Raise --test-size."
        )
    if settings.adversarial_class == "random":
        others = np.delete(np.arange(len(dataset.classes)), true)
        return true, int(seeds.rng(settings.seed, seeds.ADVERSARIAL_CLASS).choice(others))
    adversarial = _class_number("--adversarial-class", settings.adversarial_class, dataset)
    if adversarial == true:
        raise InputError(
            f"the adversarial class is the object's true class, {dataset.classes[true]}. "
            "Give another --adversarial-class."
        )
    return true, adversarial


def _class_number(flag: str, name: str | None, dataset: Dataset) -> int:
    for number, known in enumerate(dataset.classes):
        if (name or "").casefold() in (known.casefold(), str(number)):
            return number
    problem = "is needed" if name is None else f"{name!r} is not a class of {dataset.name}"
    raise InputError(
        f"{flag} {problem}. Choose from {', '.join(dataset.classes)}, "
        f"or a number from 0 to {len(dataset.classes) - 1}."
    )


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
