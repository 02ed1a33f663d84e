"""The victims' models and defences, from their names, checked against each other."""

import dataclasses
import functools
import inspect
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import optax

from gtdp_jax import defenses
from gtdp_jax.data_pipelines import labelled
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.defenses import Defense
from gtdp_jax.defenses.defense import Schedule
from gtdp_jax.defenses.epic import authors_schedule
from gtdp_jax.errors import InputError
from gtdp_jax.runs import files
from gtdp_jax.tasks import catalog, identity, plans, plugins, setup
from gtdp_jax.tasks.plans import Plan
from gtdp_jax.tasks.progress import say
from gtdp_jax.tasks.settings import DEFENSES, VictimSettings

S = TypeVar("S", bound=VictimSettings)

_RANDOM = "random-removal"
_TOLD_THE_BUDGET = ("spectral", "knn")
_ON_FEATURES = (*_TOLD_THE_BUDGET, "activation-clustering")


@dataclass(frozen=True, eq=False)
class Guard:
    """A defence under its name.

    Attributes:
        parts: the defences that `defense` joins, by their text, such as "jpeg=50".
        budget: the poisons' share of the training set, which some filters are told.
        matches: for random removal, the filter whose count of dropped images it takes.
    """

    name: str
    defense: Defense
    parts: tuple[tuple[str, Defense], ...] = ()
    budget: float = 0.0
    matches: "Guard | None" = None

    @property
    def families(self) -> list[str]:
        """The parts' names, without their strengths."""
        return [text.partition("=")[0] for text, _ in self.parts]

    @property
    def has_own_rules(self) -> bool:
        return any(plugins.is_plugin(text) and part.drops for text, part in self.parts)

    @property
    def shares_draws(self) -> bool:
        """Whether two of its parts shared a random key before 0.4.0."""
        pieces = [part for _, part in self.parts]
        return (
            sum(p.mix is not None for p in pieces) > 2 or sum(bool(p.gradient) for p in pieces) > 1
        )

    @functools.cached_property
    def unfiltered(self) -> "Guard":
        if self.defense.unfiltered == Defense():
            return UNDEFENDED
        return Guard(f"{self.name}-unfiltered", self.defense.unfiltered)

    def plan(self, plain: Plan) -> Plan:
        if self is UNDEFENDED:
            return plain
        trainer = self.defense.trainer(plain.trainer)
        return dataclasses.replace(plain, name=f"{plain.name}/{self.name}", trainer=trainer)

    def rules(self, plan: Plan) -> Any:
        """JSON values that tell its filters from others. A user's is checked by `rulings` too."""
        epochs = plan.trainer.recipe.epochs
        return [
            [
                text
                if plugins.is_plugin(text)
                else [identity.of_rule(rule), _arguments(text, self.budget)],
                rule is part.keep or sorted(part.pruning_epochs(epochs)),
            ]
            for text, part in self.parts
            for rule in filter(None, (part.keep, part.prune))
        ]

    def transformed(self, dataset: Dataset) -> str | None:
        """A digest of what its transform makes of the training images."""
        if self.defense.transform is None:
            return None
        images, labels = dataset.train
        if not plugins.is_plugin(self.name):  # Ours treat all images alike, so some are enough.
            images = images[labelled.sample(len(labels))]
        return identity.of_images(self.defense.images(images), labels)


UNDEFENDED = Guard("none", Defense())


@dataclass(frozen=True, eq=False)
class Lineup:
    plans: tuple[Plan, ...]
    guards: tuple[Guard, ...]

    def programs(self, dataset: Dataset) -> dict[str, list[str]]:
        """For a run's identity: fingerprints of the rows, by the names of their models."""
        found: dict[str, list[str]] = {}
        for guard in self.guards:
            source = guard.matches or guard
            transformed = source.transformed(dataset)
            for plan in self.plans:
                parts = source.plan(plan).fingerprint, transformed, source.rules(plan)
                under = "+".join(guard.families) or guard.name
                name = f"the training of {plan.name}" + f" under {under}" * (under != "none")
                found.setdefault(name, []).append(files.fingerprint(parts))
        return {name: sorted(fingerprints) for name, fingerprints in found.items()}


def resolve(settings: S, dataset: Dataset, *other_models: str) -> S:
    names = tuple(dict.fromkeys(settings.victims or [settings.model]))
    lengths = {name: _epochs(settings, name) for name in names}
    everyones = [catalog.recipe(name, settings.epochs).epochs for name in other_models]
    everyones += lengths.values()
    benchmark = settings.victim_recipe == "benchmark"
    return dataclasses.replace(
        setup.resolve(settings, dataset, [] if benchmark else everyones, (*other_models, *names)),
        victims=names,
        victim_epochs=tuple(lengths.items()),
        defense=tuple(dict.fromkeys(settings.defense)),
    )


def _epochs(settings: VictimSettings, name: str) -> int:
    """--epochs if the user gave it. A preset's do not shorten a recipe that was asked for."""
    benchmark = settings.victim_recipe == "benchmark"
    own = catalog.BENCHMARK_RECIPE if benchmark else catalog.architecture(name).recipe
    applies = "epochs" in settings.chosen or not benchmark
    given = settings.epochs if applies else None
    return given or dict(settings.victim_epochs).get(name) or own.epochs


def make(settings: VictimSettings, dataset: Dataset, poisons: int, epsilon: float) -> Lineup:
    """`settings` are resolved. The filters that need the budget or epsilon are told the truth."""
    benchmark = settings.victim_recipe == "benchmark"
    schedule = functools.partial(authors_schedule, epsilon=epsilon, long=benchmark)
    build = functools.partial(_guard, poisons / len(dataset.train.labels), schedule, dataset)
    guards = {name: build(name) for name in settings.defense}
    if _RANDOM in guards:  # By itself it drops as many as `spectral`. The others get their own.
        filters = [n for n, g in guards.items() if g.defense.drops and not n.startswith(_RANDOM)]
        controls = (f"{_RANDOM}={name}" for name in filters if name != "spectral")
        guards |= {name: build(name) for name in controls}
    for guard in guards.values():
        if guard.defense.drops and dataset.streamed:
            raise InputError(
                f"--defense {guard.name} judges the whole training set in memory, and "
                f"{dataset.name} is streamed. Choose a defence that drops no images, or raise "
                "--stream-above."
            )
    options = {"augment": settings.augment_victim != "off", "benchmark": benchmark}
    victims = tuple(
        plans.make(settings, dataset, name, settings.victim_weights, epochs, **options)
        for name, epochs in settings.victim_epochs
    )
    for plan in victims:
        for guard in guards.values():
            _check(plan, guard)
    return Lineup(victims, tuple(guards.values()))


def _guard(budget: float, schedule: Schedule, dataset: Dataset, name: str) -> Guard:
    if name == "none":
        return UNDEFENDED
    first, _, rest = name.partition("=")
    if first == _RANDOM and (name == _RANDOM or rest[:1].isalpha()):
        other = _guard(budget, schedule, dataset, rest or "spectral")
        if not other.defense.drops:
            raise InputError(
                f"--defense {name}: {rest} drops no images. Name a filter, or a fraction."
            )
        return Guard(name, defenses.random_removal(0), matches=other)
    texts = re.split(r"\+(?!\d)", name)  # Not at an exponent's plus.
    parts = tuple((text, _piece(text, budget, schedule, dataset)) for text in texts)
    return Guard(name, functools.reduce(operator.add, (p for _, p in parts)), parts, budget)


def _piece(text: str, budget: float, schedule: Schedule, dataset: Dataset) -> Defense:
    name, given, strength = text.partition("=")
    factory: Callable[..., Any]
    if plugins.is_plugin(name):
        factory = plugins.load(name).factory
    elif name in DEFENSES:
        factory = _built_in(name)
        if name in _TOLD_THE_BUDGET:
            factory = functools.partial(factory, budget)
        elif name == "epic":
            factory = functools.partial(factory, schedule=schedule)
    else:
        raise InputError(
            f"--defense {name} is not a defence. Choose from {', '.join(DEFENSES)}, or give your "
            "own as package.module:factory."
        )
    try:
        piece = factory(float(strength)) if given else factory()
        if isinstance(piece, optax.GradientTransformation):
            piece = Defense(gradient=piece)
        if not isinstance(piece, Defense):
            raise TypeError(
                f"it gives a {type(piece).__name__}, not a Defense or an optax transform"
            )
        piece.images(np.asarray(dataset.train.images[:2]))
    except Exception as error:  # The factory may be anyone's.
        raise InputError(f"--defense {text} cannot be used ({plugins.cause(error)}).") from error
    return _unique(piece) if plugins.is_plugin(name) else piece


def _built_in(name: str) -> Callable[..., Defense]:
    return vars(defenses).get(name.replace("-", "_"), _nothing)


def _arguments(text: str, budget: float) -> list[float]:
    """What one of our own filters was made with, whether or not its strength was spelled out."""
    name, given, strength = text.partition("=")
    told = [budget] if name in _TOLD_THE_BUDGET else []
    usual = list(inspect.signature(_built_in(name)).parameters.values())[len(told)].default
    return [*told, float(strength if given else usual)]


def _unique(piece: Defense) -> Defense:
    """Its functions as new objects, or JAX would reuse programs from before a helper changed."""
    gradient = piece.gradient
    return dataclasses.replace(
        piece,
        mix=piece.mix and functools.partial(piece.mix),
        per_sample=piece.per_sample and functools.partial(piece.per_sample),
        gradient=gradient and type(gradient)(*map(functools.partial, gradient)),
    )


def _nothing() -> Defense:
    return Defense()


def _check(plan: Plan, guard: Guard) -> None:
    judged_by = (guard.matches or guard).name
    trainer, features = guard.plan(plan).trainer, any(name in judged_by for name in _ON_FEATURES)
    if trainer != plan.trainer:
        complaint = f"{plan.name} cannot train with --defense {guard.name}"
        plans.rehearse(complaint, trainer, features=features)
    if guard.defense.prune is not None and not guard.defense.pruning_epochs(trainer.recipe.epochs):
        say(f"{guard.name} works between epochs, and in so short a training it drops nothing.")
