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

from gtdp_jax import backend

PyTree = Any
Augment = Callable[[jax.Array, jax.Array], jax.Array]


@dataclass(frozen=True)
class Recipe:
    """SGD with Nesterov momentum and weight decay. The defaults are the paper's for ResNet-18.

    Attributes:
        drops: the fractions of training at which the rate falls tenfold, so that they keep their
            places when `epochs` changes. None gives one cycle instead: up to `learning_rate` over
            the first quarter, then down to zero.
    """

    learning_rate: float = 0.1
    batch_size: int = 128
    epochs: int = 40
    drops: tuple[float, ...] | None = (14 / 40, 24 / 40, 35 / 40)
    momentum: float = 0.9
    weight_decay: float = 5e-4

    def steps_per_epoch(self, size: int) -> int:
        """The last, short batch counts."""
        return -(-size // self.batch_size)

    def schedule(self, size: int) -> optax.Schedule:
        """The learning rate at each step, on a training set of `size` images."""
        steps = self.epochs * self.steps_per_epoch(size)
        if self.drops is None:
            knots, heights = jnp.array([0, 0.25, 1]), jnp.array([0, self.learning_rate, 0])
            return lambda step: jnp.interp((step + 0.5) / steps, knots, heights)
        drops = jnp.array([max(1, round(drop * steps)) for drop in self.drops])
        return lambda step: self.learning_rate * 0.1 ** jnp.sum(step >= drops)

    def optimiser(self, size: int) -> optax.GradientTransformation:
        return optax.chain(
            optax.add_decayed_weights(self.weight_decay),
            optax.sgd(self.schedule(size), self.momentum, nesterov=True),
        )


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
        return self.recipe.epochs * self.steps_per_epoch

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
        """Trains a model per key, side by side, from `init(key, start)` or on from `states`.

        Yields the steps done and the states: each step on a CPU, where a step is slow, and twice an
        epoch at most on an accelerator. The data stays on the device, and nothing here waits for
        it. The states are donated to the next step, so read or copy them before asking for more.
        """
        images, labels = jnp.asarray(images), jnp.asarray(labels)
        if images.shape != self.shape or labels.shape != self.shape[:1]:
            raise ValueError(
                f"this trainer takes images {self.shape} with a label each, "
                f"not images {images.shape} with labels {labels.shape}"
            )
        init, shuffle, advance = _compiled(self)
        init_keys, order_keys, step_keys = zip(*(jax.random.split(k, 3) for k in keys), strict=True)
        states = [init(key, start) for key in init_keys] if states is None else list(states)
        done = first = int(states[0].step)
        full_batches, remainder = divmod(len(labels), self.recipe.batch_size)
        while done < self.steps:
            epoch, batch = divmod(done, self.steps_per_epoch)
            if batch == 0 or done == first:
                orders = [shuffle(key, epoch) for key in order_keys]
            size = self.recipe.batch_size if batch < full_batches else remainder
            count = 1 if backend.on_cpu() else max(1, full_batches - batch)
            states = advance(step_keys, states, orders, images, labels, size, count)
            done += count
            yield done, states

    def fit(
        self, key: jax.Array, images: ArrayLike, labels: ArrayLike, start: PyTree = None
    ) -> PyTree:
        """One model's variables, after the whole of `run`."""
        [(_, [state])] = collections.deque(self.run([key], images, labels, None, start), maxlen=1)
        return state.variables


@functools.cache
def _compiled(trainer: Trainer) -> tuple[Any, Any, Any]:
    def shuffle(key: jax.Array, epoch: int) -> jax.Array:
        return jax.random.permutation(jax.random.fold_in(key, epoch), trainer.shape[0])

    step = jax.jit(trainer.step)  # Traced once, however many models are side by side.

    def advance(
        keys: Sequence[jax.Array],
        states: Sequence[TrainState],
        orders: Sequence[jax.Array],
        images: jax.Array,
        labels: jax.Array,
        size: int,
        count: int,
    ) -> list[TrainState]:
        def next_batch(key: jax.Array, state: TrainState, order: jax.Array) -> TrainState:
            start = state.step % trainer.steps_per_epoch * trainer.recipe.batch_size
            batch = jax.lax.dynamic_slice_in_dim(order, start, size)
            return step(key, state, images[batch], labels[batch])

        # Not vmap: its grouped convolutions took two thirds longer per model on an H100.
        return _repeat(lambda states: list(map(next_batch, keys, states, orders)), states, count)

    return (
        jax.jit(trainer.init),
        jax.jit(shuffle),
        backend.jit(advance, static_argnames=("size", "count"), donate_argnames="states"),
    )


def _repeat(fn: Callable[[PyTree], PyTree], tree: PyTree, count: int) -> PyTree:
    """Applies `fn` `count` times. Kernels cross iterations in cuDNN's order, saving transposes."""
    if count == 1:
        return fn(tree)

    def roll(tree: PyTree, source: int, destination: int) -> PyTree:
        return jax.tree.map(
            lambda x: jnp.moveaxis(x, source, destination) if x.ndim == 4 else x, tree
        )

    def body(_: jax.Array, carried: PyTree) -> PyTree:
        return roll(fn(roll(carried, 0, 3)), 3, 0)

    return roll(jax.lax.fori_loop(0, count, body, roll(tree, 3, 0)), 0, 3)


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


def predict(model: nn.Module, variables: PyTree, images: np.ndarray) -> np.ndarray:
    """The logits of any number of images, from one compilation."""
    size = 64 if backend.on_cpu() else 1024
    apply_fn, params = jax.device_put(as_function(model, variables))
    logits = []
    for start in range(0, len(images), size):
        batch = np.take(images, range(start, start + size), axis=0, mode="clip")
        logits.append(_compiled_logits()(apply_fn, params, batch))
    return np.concatenate(logits)[: len(images)]


@functools.cache
def _compiled_logits() -> Any:
    return backend.jit(lambda apply_fn, params, images: apply_fn(params, to_float(images)))
