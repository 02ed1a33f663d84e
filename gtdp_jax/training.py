"""The one trainer that serves surrogates, victims and controls.

A model is a Flax Linen module called as `model(images, train=...)`, on floats in [0, 1].
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike

from gtdp_jax import backend, loop
from gtdp_jax.recipe import Recipe

PyTree = Any
Augment = Callable[[jax.Array, jax.Array], jax.Array]


class TrainState(NamedTuple):
    step: jax.Array
    variables: PyTree  # Flax's collections: "params", and "batch_stats" if the model has them.
    opt_state: optax.OptState
    loss: jax.Array  # [epochs]: each epoch's mean over its augmented images, summed as it goes.
    accuracy: jax.Array  # Likewise.


@dataclass(frozen=True)
class Trainer:
    """Pure `init` and `step`, and the loop over them. Equal trainers share their compilations.

    Attributes:
        shape: the training set's, `(n, height, width, channels)`.
        augment: `(key, images) -> images`, hashable; None for no augmentation.
    """

    model: nn.Module
    recipe: Recipe
    shape: tuple[int, ...]
    augment: Augment | None = None

    @property
    def steps_per_epoch(self) -> int:
        return self.recipe.steps_per_epoch(self.shape[0])

    @property
    def steps(self) -> int:
        return self.recipe.steps(self.shape[0])

    def init(self, key: jax.Array, start: PyTree = None) -> TrainState:
        """New variables. To fine-tune, `start` has some or all of them, to take their places."""
        variables = self.model.init(key, jnp.zeros((1, *self.shape[1:])), train=False)
        if start is not None:
            variables = unflatten_dict(flatten_dict(variables) | flatten_dict(start))
        opt_state = self.recipe.optimiser(self.shape[0]).init(variables["params"])
        loss, accuracy = jnp.zeros((2, self.recipe.epochs))
        return TrainState(jnp.int32(0), variables, opt_state, loss, accuracy)

    def step(
        self, key: jax.Array, state: TrainState, images: jax.Array, labels: jax.Array
    ) -> TrainState:
        """One update on one batch. The step number is folded into `key`."""
        augment_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))
        images = to_float(images)
        if self.augment is not None:
            images = self.augment(augment_key, images)

        def objective(params: PyTree) -> tuple[jax.Array, PyTree]:
            logits, statistics = self.model.apply(
                {**state.variables, "params": params},
                images,
                train=True,
                mutable=[name for name in state.variables if name != "params"],
                rngs={"dropout": dropout_key, "params": dropout_key},  # The second: any other name.
            )
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
            return loss, (logits, statistics)

        params = state.variables["params"]
        (loss, (logits, statistics)), gradient = jax.value_and_grad(objective, has_aux=True)(params)
        size = self.shape[0]
        updates, opt_state = self.recipe.optimiser(size).update(gradient, state.opt_state, params)
        epoch = state.step // self.steps_per_epoch
        return TrainState(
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
        images: ArrayLike,
        labels: ArrayLike,
        states: Sequence[TrainState] | None = None,
        start: PyTree = None,
    ) -> Iterator[tuple[int, Sequence[TrainState]]]:
        """Trains a model per key, yielding the steps done and the states: see `loop.run`."""
        return loop.run(self, keys, images, labels, states, start)

    def fit(
        self, key: jax.Array, images: ArrayLike, labels: ArrayLike, start: PyTree = None
    ) -> PyTree:
        """One model's variables, after the whole of `run`."""
        [(_, [state])] = collections.deque(self.run([key], images, labels, None, start), maxlen=1)
        return state.variables


def to_float(images: ArrayLike) -> jax.Array:
    """uint8 images as floats in [0, 1]. Floats pass through."""
    images = jnp.asarray(images)
    return images / jnp.float32(255) if images.dtype == jnp.uint8 else images


@dataclass(frozen=True)
class _Evaluate:
    model: nn.Module

    def __call__(self, fixed: PyTree, params: PyTree, images: jax.Array) -> Any:
        return self.model.apply({**fixed, "params": params}, images, train=False)


def as_function(model: nn.Module, variables: PyTree) -> tuple[jax.tree_util.Partial, PyTree]:
    """A trained model in evaluation mode, as the `apply_fn` and `params` that the losses take.

    `apply_fn` is a pytree holding the batch statistics. Pass it into a jitted function as an
    argument, and a retrained model needs no new compilation.
    """
    fixed = {name: tree for name, tree in variables.items() if name != "params"}
    return jax.tree_util.Partial(_Evaluate(model), fixed), variables["params"]


def batch_size_for(image_shape: tuple[int, ...]) -> int:
    """Images to evaluate at once."""
    most = 64 if backend.on_cpu() else 1024
    return max(1, min(most, most * 128**2 // (image_shape[0] * image_shape[1])))


def in_batches(fn: Callable[..., Any], images: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """`fn` of any number of images and values that go with them, always at one batch size."""
    size, parts = batch_size_for(images.shape[1:]), []
    for start in range(0, len(images), size):
        numbers = np.arange(start, start + size).clip(max=len(images) - 1)
        parts.append(fn(images[numbers], *(other[numbers] for other in others)))
    return np.concatenate(parts)[: len(images)]


def logits(apply_fn: jax.tree_util.Partial, params: PyTree, images: np.ndarray) -> np.ndarray:
    network = jax.device_put((apply_fn, params))
    return in_batches(functools.partial(_compiled_logits(), *network), images)


def predict(model: nn.Module, variables: PyTree, images: np.ndarray) -> np.ndarray:
    """The logits of any number of images, from one compilation."""
    return logits(*as_function(model, variables), images)


@functools.cache
def _compiled_logits() -> Any:
    return backend.jit(lambda apply_fn, params, images: apply_fn(params, to_float(images)))
