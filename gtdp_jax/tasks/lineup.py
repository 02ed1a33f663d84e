"""The victims' models and defences, from their names, checked against each other."""

import dataclasses
import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import optax

from gtdp_jax import defenses
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.defenses import Defense
from gtdp_jax.errors import InputError
from gtdp_jax.runs import files
from gtdp_jax.tasks import plans, plugins, setup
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
        digest: of all that shapes it but our own code; None for no defence.
        matches: for random removal, the filter whose count of dropped images it takes.
    """

    name: str
    defense: Defense
    digest: str | None = None
    matches: "Guard | None" = None

    @functools.cached_property
    def unfiltered(self) -> "Guard":
        if self.defense.unfiltered == Defense():
            return UNDEFENDED
        digest = files.fingerprint([self.digest, "unfiltered"])
        return Guard(f"{self.name}-unfiltered", self.defense.unfiltered, digest)

    def plan(self, plain: Plan) -> Plan:
        if self.digest is None:
            return plain
        trainer, digest = (
            self.defense.trainer(plain.trainer),
            files.fingerprint([plain.digest, self.digest]),
        )
        return dataclasses.replace(
            plain, name=f"{plain.name}/{self.name}", trainer=trainer, digest=digest
        )


UNDEFENDED = Guard("none", Defense())


@dataclass(frozen=True, eq=False)
class Lineup:
    plans: tuple[Plan, ...]
    guards: tuple[Guard, ...]

    @property
    def digests(self) -> dict[str, str]:
        """For the run's identity: a user's defence is more than its name."""
        own = [guard.digest for guard in self.guards if plugins.is_plugin(guard.name)]
        return {"defenses_digest": files.fingerprint(own)} if own else {}


def resolve(settings: S, dataset: Dataset, *other_models: str) -> S:
    names = tuple(dict.fromkeys(settings.victims or [settings.model]))
    resolved = setup.resolve(settings, dataset, (*other_models, *names))
    epochs = settings.epochs if settings.victim_recipe == "benchmark" else resolved.epochs
    defense = tuple(dict.fromkeys(settings.defense))
    return dataclasses.replace(resolved, victims=names, epochs=epochs, defense=defense)


def make(settings: VictimSettings, dataset: Dataset, poisons: int) -> Lineup:
    """`settings` are resolved. The filters that need a budget are told the true one."""
    budget = poisons / len(dataset.train.labels)
    guards = {name: _guard(name, budget, dataset) for name in settings.defense}
    if _RANDOM in guards:  # By itself it drops as many as `spectral`. The others get their own.
        filters = [n for n, g in guards.items() if g.defense.drops and not n.startswith(_RANDOM)]
        controls = (f"{_RANDOM}={name}" for name in filters if name != "spectral")
        guards |= {name: _guard(name, budget, dataset) for name in controls}
    for guard in guards.values():
        if guard.defense.drops and dataset.streamed:
            raise InputError(
                f"--defense {guard.name} judges the whole training set in memory, and "
                f"{dataset.name} is streamed. Choose a defence that drops no images, or raise "
                "--stream-above."
            )
    augment, benchmark = settings.augment_victim != "off", settings.victim_recipe == "benchmark"
    victims = tuple(
        plans.make(
            settings, dataset, name, settings.victim_weights, augment=augment, benchmark=benchmark
        )
        for name in settings.victims
    )
    for plan in victims:
        for guard in guards.values():
            _check(plan, guard)
    return Lineup(victims, tuple(guards.values()))


def _guard(name: str, budget: float, dataset: Dataset) -> Guard:
    if name == "none":
        return UNDEFENDED
    first, _, rest = name.partition("=")
    if first == _RANDOM and (name == _RANDOM or rest[:1].isalpha()):
        other = _guard(rest or "spectral", budget, dataset)
        if not other.defense.drops:
            raise InputError(
                f"--defense {name}: {rest} drops no images. Name a filter, or a fraction."
            )
        return Guard(
            name, defenses.random_removal(0), files.fingerprint([name, other.digest]), other
        )
    parts = re.split(r"\+(?!\d)", name)  # Not at an exponent's plus.
    pieces, digests = zip(*(_piece(part, budget, dataset) for part in parts), strict=True)
    return Guard(name, functools.reduce(operator.add, pieces), files.fingerprint([name, digests]))


def _piece(text: str, budget: float, dataset: Dataset) -> tuple[Defense, Any]:
    """One defence, and what shapes it apart from its text."""
    name, given, strength = text.partition("=")
    factory: Callable[..., Any]
    digest: Any = None
    if plugins.is_plugin(name):
        factory, digest = plugins.load(name)
    elif name in DEFENSES:
        factory = vars(defenses).get(name.replace("-", "_"), _nothing)
        if name in _TOLD_THE_BUDGET:
            factory, digest = functools.partial(factory, budget), budget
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
    return piece, digest


def _nothing() -> Defense:
    return Defense()


def _check(plan: Plan, guard: Guard) -> None:
    judged_by = (guard.matches or guard).name
    trainer, features = guard.plan(plan).trainer, any(name in judged_by for name in _ON_FEATURES)
    if trainer != plan.trainer:
        complaint = f"{plan.name} cannot train with --defense {guard.name}"
        plans.rehearse(complaint, trainer, features=features)
    if guard.defense.prune is not None and trainer.recipe.epochs < 2:
        say(f"{guard.name} works between epochs, so with one epoch it drops nothing.")
