"""The outer loops of G-TDP's Algorithm 1: retraining and restarts around a `Crafter`."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gtdp_jax import backend, sharding
from gtdp_jax.distances import d_mul
from gtdp_jax.gradients import PyTree
from gtdp_jax.poisoning.crafting import Crafter, CraftInfo, CraftState, Surrogate

# (restart, retraining, uint8 poisons) -> an ensemble trained from new weights with those poisons
# in place of the bases. Retraining 0 is the clean ensemble, and gets the bases themselves.
TrainSurrogates = Callable[[int, int, jax.Array], Sequence[Surrogate]]


class SearchState(NamedTuple):
    done: jax.Array  # Steps, over all restarts.
    craft: CraftState
    trained_on: jax.Array  # The poisons as they were at the last retraining.
    best: jax.Array  # The poisons of the best finished restart.
    best_score: jax.Array
    curves: CraftInfo  # Each field is [restarts, steps].


@dataclass(frozen=True)
class Search:
    """Pure `init` and `step`, and the loop that supplies them with surrogates."""

    crafter: Crafter
    retrains: int = 4
    restarts: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.retrains <= self.crafter.steps or self.restarts < 1:
            raise ValueError("a search needs a restart, and no more retrainings than steps")

    @property
    def steps(self) -> int:
        return self.restarts * self.crafter.steps

    @property
    def retrain_before(self) -> tuple[int, ...]:
        """The steps that first see a retrained surrogate: 51, 101, 151 and 201 in the paper."""
        steps, numbers = self.crafter.steps, range(1, self.retrains + 1)
        period = -(-steps // (self.retrains + 1))
        if self.retrains * period + 1 < steps:
            return tuple(number * period + 1 for number in numbers)
        # On a very short run that period would leave a retraining with no step after it.
        return tuple(number * steps // (self.retrains + 1) for number in numbers)

    def stage(self, done: int) -> tuple[int, int]:
        """The restart and the retraining that the step after `done` steps belongs to."""
        restart, step = divmod(done, self.crafter.steps)
        return restart, sum(step >= first for first in self.retrain_before)

    def init(self, key: jax.Array, bases: ArrayLike, restart: ArrayLike = 0) -> SearchState:
        """The state as `restart` begins, knowing nothing of the restarts before it."""
        craft = self.crafter.init(_keys(key, restart)[0], bases)
        start = self.crafter.poisons(craft, bases)
        curves = CraftInfo(*jnp.zeros((3, self.restarts, self.crafter.steps)))
        done = jnp.int32(restart) * self.crafter.steps
        return SearchState(done, craft, start, start, jnp.float32(jnp.inf), curves)

    def step(
        self,
        key: jax.Array,
        state: SearchState,
        surrogates: Sequence[Surrogate],
        bases: ArrayLike,
        labels: ArrayLike,
    ) -> SearchState:
        """One crafting step. After the last of a restart, keeps the better poisons and resets."""
        restart, step = jnp.divmod(state.done, self.crafter.steps)
        step_key = _keys(key, restart)[1]
        craft, info = self.crafter.step(step_key, state.craft, surrogates, bases, labels)
        last = craft.step == self.crafter.steps
        # D_mul's scale differs between surrogates, so the authors rank its restarts by angle.
        score = 1 - info.cosine if self.crafter.distance is d_mul else info.loss
        better = last & ~(score >= state.best_score)
        fresh = self.crafter.init(_keys(key, restart + 1)[0], bases)
        following = jax.tree.map(functools.partial(jnp.where, last), fresh, craft)
        retrain = jnp.isin(following.step, jnp.array(self.retrain_before, int))
        return SearchState(
            done=state.done + 1,
            craft=following,
            trained_on=jnp.where(retrain, self.crafter.poisons(following, bases), state.trained_on),
            best=jnp.where(better, self.crafter.poisons(craft, bases), state.best),
            best_score=jnp.where(better, score, state.best_score),
            curves=jax.tree.map(lambda c, x: c.at[restart, step].set(x), state.curves, info),
        )

    def run(
        self,
        key: jax.Array,
        train: TrainSurrogates,
        bases: ArrayLike,
        labels: ArrayLike,
        state: SearchState | None = None,
    ) -> Iterator[tuple[int, SearchState]]:
        """Searches from the start, or on from `state`, yielding the steps done and the state."""
        state = self.begin(key, bases) if state is None else state
        done = int(state.done)
        while done < self.steps:
            restart = self.run_restarts(key, train, bases, labels, [state])
            for [done], [state] in restart:
                yield done, state

    def begin(self, key: jax.Array, bases: ArrayLike, restart: int = 0) -> SearchState:
        """`init`, compiled."""
        return _compiled_init(self)(key, bases, restart)

    def run_restarts(
        self,
        key: jax.Array,
        train: TrainSurrogates,
        bases: ArrayLike,
        labels: ArrayLike,
        states: Sequence[SearchState],
    ) -> Iterator[tuple[list[int], sharding.Dealt]]:
        """Takes each state to the end of its own restart, side by side. They must be level."""
        layout, count = sharding.layout(len(states)), np.shape(bases)[0]
        dones = [int(state.done) for state in states]
        padded, padded_bases = _resized((states, jnp.asarray(bases)), layout.padded(count))
        dealt, dealt_bases = (
            layout.deal(trees, split=True) for trees in (padded, [padded_bases] * len(states))
        )
        shared, step = layout.replicate((key, labels)), self.stepper(layout, count)
        current, stages = sharding.Dealt(sharding.Layout(), states, len(states)), None
        for _ in range(self.crafter.steps - dones[0] % self.crafter.steps):
            if stages != (stages := list(map(self.stage, dones))):
                ensembles = layout.deal(
                    [
                        list(train(*stage, jnp.asarray(state.trained_on if stage[1] else bases)))
                        for stage, state in zip(stages, current, strict=True)
                    ]
                )
            dealt = step(list(zip(dealt, dealt_bases, ensembles, strict=True)), shared)
            current = sharding.Dealt(layout, dealt, len(states), lambda s: _resized(s, count))
            dones = [done + 1 for done in dones]
            yield dones, current

    def stepper(self, layout: sharding.Layout, count: int) -> Any:
        """The jitted step of `run_restarts`, for `count` poisons."""
        return _compiled_step(self, layout, count)

    def join(self, earlier: SearchState, later: SearchState) -> SearchState:
        """The state of one search, from one that has ended a restart and one begun at the next."""
        best = later if later.best_score < earlier.best_score else earlier
        curves = jax.tree.map(np.add, earlier.curves, later.curves)
        return later._replace(best=best.best, best_score=best.best_score, curves=curves)

    def craft(
        self, key: jax.Array, train: TrainSurrogates, bases: ArrayLike, labels: ArrayLike
    ) -> jax.Array:
        """The uint8 poisons after the whole of `run`."""
        [(_, state)] = collections.deque(self.run(key, train, bases, labels), maxlen=1)
        if not jnp.isfinite(state.curves.loss).all():
            raise FloatingPointError("the matching loss stopped being finite")
        return state.best


def _keys(key: jax.Array, restart: ArrayLike) -> jax.Array:
    """A restart's keys: one for its start, one for its augmentations."""
    return jax.random.split(jax.random.fold_in(key, restart))


def _resized(tree: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda x: sharding.resize(x, count) if x.ndim == 4 else x, tree)


@functools.cache
def _compiled_init(search: Search) -> Any:
    return jax.jit(search.init)


@functools.cache
def _compiled_step(search: Search, layout: sharding.Layout, count: int) -> Any:
    """Between steps, whatever is shaped like the poisons is padded and split over the team."""

    def team(restarts: PyTree, shared: PyTree) -> list[SearchState]:
        (key, labels), states = shared, []
        for state, bases, ensemble in restarts:
            state, bases = _resized((state, bases), count)
            states.append(search.step(key, state, ensemble, bases, labels))
        return _resized(states, layout.padded(count))

    def step(restarts: PyTree, shared: PyTree) -> list[SearchState]:
        return layout.keep_split(layout.by_team(team)(restarts, shared))

    return backend.jit(step)
