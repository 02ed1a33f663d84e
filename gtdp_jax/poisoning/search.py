"""The outer loops of G-TDP's Algorithm 1: retraining and restarts around a `Crafter`."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gtdp_jax import backend
from gtdp_jax.distances import d_mul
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

    def init(self, key: jax.Array, bases: ArrayLike) -> SearchState:
        craft = self.crafter.init(_keys(key, 0)[0], bases)
        start = self.crafter.poisons(craft, bases)
        curves = CraftInfo(*jnp.zeros((3, self.restarts, self.crafter.steps)))
        return SearchState(jnp.int32(0), craft, start, start, jnp.float32(jnp.inf), curves)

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
        bases, labels = jnp.asarray(bases), jnp.asarray(labels)
        init, step = _compiled(self)
        state = init(key, bases) if state is None else state
        start = int(state.done)
        for done in range(start, self.steps):
            restart, retraining = self.stage(done)
            if done == start or self.stage(done - 1) != (restart, retraining):
                surrogates = train(restart, retraining, state.trained_on if retraining else bases)
            state = step(key, state, surrogates, bases, labels)
            yield done + 1, state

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


@functools.cache
def _compiled(search: Search) -> tuple[Any, Any]:
    return jax.jit(search.init), backend.jit(search.step)
