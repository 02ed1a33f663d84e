"""The one trainer that serves surrogates, victims and controls.

A model is a Flax Linen module called as `model(images, train=...)`, on floats in [0, 1].
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike

from gtdp_jax import loop, sharding
from gtdp_jax.data_pipelines.streams import Images
from gtdp_jax.gradients import gradients_at_once, reduce_per_sample_gradients
from gtdp_jax.inference import as_features, as_function, predict, to_float
from gtdp_jax.recipe import Recipe

__all__ = ["Recipe", "TrainState", "Trainer", "as_features", "as_function", "predict", "to_float"]

PyTree = Any
Augment = Callable[[jax.Array, jax.Array], jax.Array]
Mix = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class TrainState(NamedTuple):
    step: jax.Array
    variables: PyTree  # Flax's collections: "params", and "batch_stats" if the model has them.
    opt_state: optax.OptState
    loss: jax.Array  # [epochs]: each epoch's mean over its augmented images, summed as it goes.
    accuracy: jax.Array  # Likewise.


class FilteredState(NamedTuple):
    """A `TrainState` with a mask of the images still to train on."""

    step: jax.Array
    variables: PyTree
    opt_state: optax.OptState
    loss: jax.Array
    accuracy: jax.Array
    keep: jax.Array


State = TrainState | FilteredState


@dataclass(frozen=True)
class Trainer:
    """Pure `init` and `step`, and the loop over them. Equal trainers share their compilations.

    Attributes:
        shape: the training set's, `(n, height, width, channels)`.
        augment: `(key, images) -> images`, hashable; None for no augmentation.
        mix, per_sample, gradient, filtered: a defence's pieces. `Defense.trainer` sets them.
    """

    model: nn.Module
    recipe: Recipe
    shape: tuple[int, ...]
    augment: Augment | None = None
    mix: Mix | None = field(default=None, repr=False)
    per_sample: Callable[[PyTree], PyTree] | None = field(default=None, repr=False)
    gradient: optax.GradientTransformation | None = field(default=None, repr=False)
    filtered: bool = False

    @property
    def steps_per_epoch(self) -> int:
        return self.recipe.steps_per_epoch(self.shape[0])

    @property
    def steps(self) -> int:
        return self.recipe.steps(self.shape[0])

    def init(self, key: jax.Array, start: PyTree = None) -> State:
        """New variables. To fine-tune, `start` has some or all of them, to take their places."""
        variables = self.model.init(key, jnp.zeros((1, *self.shape[1:])), train=False)
        if start is not None:
            variables = unflatten_dict(flatten_dict(variables) | flatten_dict(start))
        opt_state = self._optimiser.init(variables["params"])
        state = TrainState(jnp.int32(0), variables, opt_state, *jnp.zeros((2, self.recipe.epochs)))
        return FilteredState(*state, jnp.ones(self.shape[0], bool)) if self.filtered else state

    def step(self, key: jax.Array, state: State, images: jax.Array, labels: jax.Array) -> State:
        """One update on one batch. The step number is folded into `key`."""
        augment_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))
        mix_key, noise_key = (jax.random.fold_in(augment_key, number) for number in (1, 2))
        images, params, soft_labels = to_float(images), state.variables["params"], None

        def forward(params: PyTree, images: jax.Array) -> Any:
            return self.model.apply(
                {**state.variables, "params": params},
                images,
                train=True,
                mutable=[name for name in state.variables if name != "params"],
                rngs={"dropout": dropout_key, "params": dropout_key},  # The second: any other name.
            )

        def objective(params: PyTree) -> tuple[jax.Array, PyTree]:
            logits, statistics = forward(params, images)
            if soft_labels is None:
                losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            else:
                losses = optax.softmax_cross_entropy(logits, soft_labels)
            return losses.mean(), (logits, statistics)

        if self.augment is not None:
            images = self.augment(augment_key, images)
        if self.mix is not None:
            classes = jax.eval_shape(forward, params, images)[0].shape[-1]
            images, soft_labels = self.mix(mix_key, images, jax.nn.one_hot(labels, classes))
        (loss, (logits, statistics)), gradient = jax.value_and_grad(objective, has_aux=True)(params)
        if self.per_sample is not None:  # XLA drops the gradient above.
            self._check_per_sample(state)
            gradient = reduce_per_sample_gradients(
                self.per_sample,
                lambda *x: forward(*x)[0],
                params,
                images,
                labels,
                chunk_size=gradients_at_once(params),
            )

        updates, opt_state = self._optimiser.update(
            gradient, state.opt_state, params, key=noise_key, batch_size=len(labels)
        )
        epoch, size = state.step // self.steps_per_epoch, self.shape[0]
        return state._replace(
            step=state.step + 1,
            variables={
                **state.variables,
                **statistics,
                "params": optax.apply_updates(params, updates),
            },
            opt_state=opt_state,
            loss=state.loss.at[epoch].add(loss * len(labels) / size),
            accuracy=state.accuracy.at[epoch].add(jnp.sum(logits.argmax(-1) == labels) / size),
        )

    def run(
        self,
        keys: Sequence[jax.Array],
        images: Images | ArrayLike,
        labels: ArrayLike,
        states: Sequence[State] | None = None,
        start: PyTree = None,
    ) -> Iterator[tuple[int, sharding.Dealt]]:
        """Trains a model per key, yielding the steps done and the states: see `loop.run`."""
        return loop.run(self, keys, images, labels, states, start)

    def fit(
        self, key: jax.Array, images: Images | ArrayLike, labels: ArrayLike, start: PyTree = None
    ) -> PyTree:
        """One model's variables, after the whole of `run`."""
        [(_, [state])] = collections.deque(self.run([key], images, labels, None, start), maxlen=1)
        return state.variables

    @property
    def _optimiser(self) -> optax.GradientTransformationExtraArgs:
        own = optax.with_extra_args_support(self.recipe.optimiser(self.shape[0]))
        return own if self.gradient is None else optax.chain(self.gradient, own)

    def _check_per_sample(self, state: State) -> None:
        if "batch_stats" in state.variables:
            raise ValueError(
                "BatchNorm mixes a batch's images, so none of them has a gradient of its own to "
                "clip; small_gn has GroupNorm instead"
            )
        if self.mix is not None:
            raise ValueError(
                "per-sample gradients do not combine with a defence that mixes a batch"
            )
