"""One G-TDP trial's inputs: its case, its bases, and the plans of its surrogate and victims."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from gtdp_jax.data_pipelines import benchmark, targets
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.errors import InputError
from gtdp_jax.poisoning import bases
from gtdp_jax.tasks import case, catalog, lineup, plans, seeds, sources
from gtdp_jax.tasks.case import Case
from gtdp_jax.tasks.settings import GtdpSettings


@dataclass(frozen=True, eq=False)
class Trial:
    settings: GtdpSettings  # Resolved.
    case: Case
    indices: np.ndarray  # Of the bases in the training set, unless --bases chooses as many others.
    surrogate: plans.Plan
    lineup: lineup.Lineup


def prepare(settings: GtdpSettings) -> Trial:
    """Loads and checks everything, so that nothing is refused after training has begun."""
    settings, found, indices = _drawn(settings) if settings.setup is None else _fixed(settings)
    dataset = found.dataset
    settings = lineup.resolve(found.resolve(settings), dataset, settings.model)
    surrogate = plans.make(
        settings,
        dataset,
        settings.model,
        settings.weights,
        settings.surrogate_epochs,
        augment=settings.augment_poisoner != "off",
    )
    if settings.recipe in catalog.FEATURE_RECIPES:
        complaint = f"--recipe {settings.recipe} cannot use {settings.model}"
        plans.rehearse(complaint, surrogate.trainer, features=True)
    usual = catalog.chunk_size(surrogate.blueprint.model, dataset.image_shape)
    settings = dataclasses.replace(settings, chunk_size=settings.chunk_size or usual)
    victims = lineup.make(settings, dataset, len(indices), settings.epsilon)
    return Trial(settings, found, indices, surrogate, victims)


def _drawn(settings: GtdpSettings) -> tuple[GtdpSettings, Case, np.ndarray]:
    if settings.preset == "benchmark":
        raise InputError("--preset benchmark needs --setup: the benchmark's list of trials.")
    case.require_target(settings)  # Before a download.
    dataset = sources.dataset(settings)
    found = case.make(settings, dataset, case.read_target(settings, dataset, settings.seed))
    return settings, found, _bases(settings, dataset, found.adversarial_class)


def _fixed(settings: GtdpSettings) -> tuple[GtdpSettings, Case, np.ndarray]:
    """A trial of the poisoning benchmark, which fixes the target, the class and the bases."""
    assert settings.setup is not None
    if settings.target is not None:
        raise InputError("--setup fixes the target. Leave out --target.")
    dataset = sources.dataset(settings)
    index, label, indices = benchmark.load(settings.setup, settings.trial or 0, dataset)
    settings = dataclasses.replace(
        settings,
        trial=settings.trial or 0,
        adversarial_class=dataset.classes[label],
        budget=len(indices) / len(dataset.train.labels),
    )
    return settings, case.make(settings, dataset, targets.from_test_set(dataset, index)), indices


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
