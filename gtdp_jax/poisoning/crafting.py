"""The inner loop of G-TDP's Algorithm 1: signed Adam on the matching loss, within a box."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from gtdp_jax import sharding
from gtdp_jax.distances import Distance, d_cos, d_mul, relative_distance
from gtdp_jax.gradients import ApplyFn, PyTree, mean_gradient
from gtdp_jax.poisoning.whitening import Whitening
from gtdp_jax.training import Augment, to_float

# Takes what `mean_gradient` does, and gives the mean that the poisons and the views must share.
Statistic = Callable[..., PyTree]


# On CIFAR-10: 0.1 of G-TDP's normalising divisors, and 0.04 of the poisoning benchmark's.
PAPER_RATE = (0.01284, 0.01258, 0.01533)
BULLSEYE_RATE = (0.008092, 0.007976, 0.00804)


class Surrogate(NamedTuple):
    """A model that the poisons are crafted against. A pytree, so it can be an argument of `jit`."""

    apply_fn: Partial
    params: PyTree
    target_gradient: PyTree
    whitening: Whitening | None = None

    def compared(self, gradient: PyTree) -> PyTree:
        """A gradient in the coordinates that it is matched in."""
        return gradient if self.whitening is None else self.whitening(gradient)


def aim(
    apply_fn: ApplyFn,
    params: PyTree,
    views: ArrayLike,
    label: ArrayLike,
    statistic: Statistic = mean_gradient,
    whitening: Whitening | None = None,
) -> Surrogate:
    """Pairs a model with the gradient that would teach it to give `views` the adversarial label."""
    target_gradient = statistic(apply_fn, params, to_float(views), label)
    wrapped = apply_fn if isinstance(apply_fn, Partial) else Partial(apply_fn)
    return Surrogate(wrapped, params, target_gradient, whitening)


class CraftState(NamedTuple):
    step: jax.Array
    delta: jax.Array  # The perturbation, shaped like the bases, in units of the [0, 1] range.
    opt_state: optax.OptState


class CraftInfo(NamedTuple):
    """The match before a step, averaged over the surrogates."""

    loss: jax.Array
    cosine: jax.Array  # The similarity: 1 is a perfect match.
    distance: jax.Array  # Euclidean, over the target gradient's length.


@dataclass(frozen=True)
class Crafter:
    """Pure `init` and `step`. Bases are `[n, height, width, channels]`, uint8 or floats in [0, 1].

    Attributes:
        epsilon: the L-infinity bound, as a fraction of the pixel range: 16 / 255 in the paper.
        learning_rate: Adam's first rate in the same units, one number or one per channel. The
            default is the paper's on CIFAR-10: a tenth of each channel's normalising divisor.
            Images that are not RGB get the mean of those three.
        steps: how many steps the rate's three tenfold drops are spread over.
        augment: `(key, images) -> images`, drawn afresh each step; None for no augmentation.
        chunk_size: the most poisons for a device to hold activations for at once.
        statistic: what is matched. Give `aim` the same one.
        plain: start from the clean images, and give Adam the gradient itself at a constant rate.
        cosine: lower the rate along half a cosine wave, in place of the three drops.
        in_turns: craft against one member of the ensemble at each step, in place of all.
    """

    epsilon: float = 16 / 255
    learning_rate: float | tuple[float, ...] = PAPER_RATE
    steps: int = 250
    distance: Distance = d_mul
    augment: Augment | None = None
    chunk_size: int | None = None
    statistic: Statistic = mean_gradient
    plain: bool = False
    cosine: bool = False
    in_turns: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon <= 1:
            raise ValueError(f"epsilon is a fraction, such as 16 / 255, not {self.epsilon}")

    def init(self, key: jax.Array, bases: ArrayLike) -> CraftState:
        bases = to_float(bases)
        deviation = 0 if self.plain else self.epsilon
        delta = self._project(deviation * jax.random.normal(key, bases.shape), bases)
        return CraftState(jnp.int32(0), delta, optax.scale_by_adam().init(delta))

    def step(
        self,
        key: jax.Array,
        state: CraftState,
        surrogates: Sequence[Surrogate],
        bases: ArrayLike,
        labels: ArrayLike,
    ) -> tuple[CraftState, CraftInfo]:
        """One update against an ensemble of one or more. The step number is folded into `key`."""
        bases = to_float(bases)
        key = jax.random.fold_in(key, state.step)
        if self.in_turns:
            choose = functools.partial(jax.lax.select_n, state.step % len(surrogates))
            surrogates = [jax.tree.map(choose, *surrogates)]
        gradient, info = self.pixel_gradient(key, surrogates, bases + state.delta, labels)
        slope = gradient if self.plain else jnp.sign(gradient)
        direction, opt_state = optax.scale_by_adam().update(slope, state.opt_state)
        rate = self._rate_by_channel(state.step, bases.shape[-1]) / len(surrogates)
        delta = self._project(state.delta - rate * direction, bases)
        return CraftState(state.step + 1, delta, opt_state), info

    def pixel_gradient(
        self, key: jax.Array, surrogates: Sequence[Surrogate], poisons: jax.Array, labels: ArrayLike
    ) -> tuple[jax.Array, CraftInfo]:
        """The gradient of the surrogates' summed matching losses, through one augmentation."""

        def mean(network: PyTree, *batch: jax.Array, **mask: jax.Array) -> PyTree:
            return self.statistic(*network, *batch, chunk_size=self.chunk_size, **mask)

        def match(surrogate: Surrogate, images: jax.Array) -> CraftInfo:
            network = surrogate.apply_fn, surrogate.params
            gradient = surrogate.compared(sharding.split_mean(mean, network, images, labels))
            target = surrogate.compared(surrogate.target_gradient)
            return CraftInfo(
                loss=self.distance(gradient, target),
                cosine=1 - d_cos(gradient, target),
                distance=relative_distance(gradient, target),
            )

        def objective(poisons: jax.Array) -> tuple[jax.Array, CraftInfo]:
            images = poisons if self.augment is None else self.augment(key, poisons)
            matches = [match(surrogate, images) for surrogate in surrogates]
            total = jax.tree.map(lambda *values: sum(values), *matches)
            return total.loss, optax.tree.scale(1 / len(matches), total)

        return jax.grad(objective, has_aux=True)(poisons)

    def rate(self, step: ArrayLike) -> jax.Array:
        """The authors' schedule: of 250 steps, numbers 93, 156 and 218 each begin a lower rate."""
        if self.cosine:
            share = optax.cosine_decay_schedule(1, self.steps)(step)
            return jnp.asarray(self.learning_rate) * share
        drops = jnp.array([max(1, self.steps // divisor) for divisor in (2.667, 1.6, 1.142)])
        return jnp.asarray(self.learning_rate) * 0.1 ** (
            0 if self.plain else jnp.sum(step >= drops)
        )

    def poisons(self, state: CraftState, bases: ArrayLike) -> jax.Array:
        """The uint8 images to publish, still within epsilon of the 8-bit bases after rounding."""
        levels = int(self.epsilon * 255 + 1e-4)
        change = jnp.clip(jnp.round(state.delta * 255), -levels, levels)
        return jnp.clip(jnp.round(to_float(bases) * 255) + change, 0, 255).astype(jnp.uint8)

    def _rate_by_channel(self, step: ArrayLike, channels: int) -> jax.Array:
        rate = self.rate(step)
        if rate.size not in (1, channels):
            if self.learning_rate not in (PAPER_RATE, BULLSEYE_RATE):
                raise ValueError(f"{rate.size} learning rates do not fit {channels} channels")
            rate = rate.mean()
        return rate.reshape(1, 1, 1, -1)

    def _project(self, delta: jax.Array, bases: jax.Array) -> jax.Array:
        lower, upper = jnp.maximum(-self.epsilon, -bases), jnp.minimum(self.epsilon, 1 - bases)
        return optax.projections.projection_box(delta, lower, upper)


def strong(crafter: Crafter) -> Crafter:
    """The steps of `--recipe strong`, for surrogates that have a `whitening`.

    Taken in turns, more surrogates cost only their training, which fewer and longer steps pay for.
    """
    return replace(crafter, learning_rate=crafter.epsilon / 2, cosine=True, in_turns=True)
