"""The work in a grid, counted from its settings, with no data at hand."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gtdp_jax.tasks import catalog
from gtdp_jax.tasks.settings import EvasionSettings, GtdpSettings, Settings

# Of one H200, as it trains ResNet-18 (docs/performance.md).
PETAFLOP_PER_HOUR = 730

# One image's forward pass, in GFLOP, as XLA counts it at the image size that the model is made for.
GIGAFLOP = {
    "convnet64": 1.1, "vgg11": 0.23, "resnet18": 0.97, "resnet18_224": 3.4, "mobilenet_v2": 0.19,
    "levit384": 0.12, "swin_v2": 0.8, "m1": 0.031, "m2": 0.12, "m3": 0.0011, "m4": 0.031, "c1": 0.2,
    "c2": 0.2, "c3": 0.24, "c4": 0.05,
}  # fmt: skip
_IMAGES = {"cifar10": 50_000, "mnist": 60_000, "subset": 129_000, "all": 1_281_167}


class Cost(NamedTuple):
    trainings: int
    petaflop: float


def of(trials: Sequence[Settings]) -> Cost:
    """Training and crafting alone. Clean models that several trials share count once."""
    work: dict[Hashable, float] = {}
    crafting = 0.0
    for settings in trials:
        if isinstance(settings, GtdpSettings):
            work |= dict(_poisoning(settings))
            crafting += 7 * settings.budget * _epoch(settings, settings.model) * settings.passes
        elif isinstance(settings, EvasionSettings):
            work |= dict(_evasion(settings))
    return Cost(len(work), (sum(work.values()) + crafting) / 1e6)


def _epoch(settings: Settings, model: str) -> float:
    """A forward pass over the training set. Training takes three, and a crafting step seven."""
    size = settings.train_size or _IMAGES[settings.imagenet or settings.dataset]
    return size * GIGAFLOP["resnet18_224" if settings.imagenet else model]


def _training(settings: Settings, model: str, epochs: int | None) -> float:
    return 3 * _epoch(settings, model) * catalog.recipe(model, epochs).epochs


def _poisoning(s: GtdpSettings) -> Iterator[tuple[Hashable, float]]:
    surrogate = _training(s, s.model, s.surrogate_epochs or s.epochs)
    for member in range(s.ensemble):
        yield (s.seed, s.model, s.augment_poisoner == "off", member), surrogate
    for number in range(s.ensemble * s.restarts * s.retrains):
        yield (s, number), surrogate
    epochs = s.epochs or (catalog.BENCHMARK_RECIPE.epochs if s.victim_recipe else None)
    for model in s.victims or [s.model]:
        for victim in ((model, d, run) for d in s.defense for run in range(s.victim_runs)):
            yield (s, victim), _training(s, model, epochs)
            yield (s.seed, s.augment_victim == "off", victim), _training(s, model, epochs)


def _evasion(s: EvasionSettings) -> Iterator[tuple[Hashable, float]]:
    """Only the classifiers' part of a generator's training is counted."""
    opponents = s.train_on or [s.model]
    for model in {*opponents, *s.victims}:
        yield (s.seed, model), _training(s, model, s.classifier_epochs)
    for goal in s.fidelity or s.weight or [0]:
        yield (s, goal), 2 * (s.epochs or 0) * sum(_epoch(s, model) for model in opponents)
