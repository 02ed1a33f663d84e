"""Epochs of shuffled batches, for anything with a pure `init` and `step`."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gtdp_jax import backend, feeding, sharding
from gtdp_jax.data_pipelines.streams import RESIDENT_BYTES, Images, Stream
from gtdp_jax.recipe import Recipe

PyTree = Any
Revise = Callable[[int, PyTree], PyTree]  # (epoch, state) -> state, before that epoch begins.


class Learner(Hashable, Protocol):
    """Equal ones share their compilations. Its state has a `step`.

    If the state has a mask `keep`, batches hold only those images. An epoch stays as long, and
    goes round them again, so that one compilation and one schedule serve any mask.
    """

    @property
    def recipe(self) -> Recipe: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def init(self) -> Callable[..., PyTree]:
        """`(key, start) -> state`."""

    @property
    def step(self) -> Callable[..., PyTree]:
        """`(key, state, images, labels, *context) -> state`."""


def streams(images: Images | ArrayLike) -> bool:
    """Whether the images come from the host batch by batch, and do not stay on the devices."""
    return isinstance(images, Stream) or (
        isinstance(images, np.ndarray) and images.nbytes > RESIDENT_BYTES
    )


def run(
    learner: Learner,
    keys: Sequence[jax.Array],
    images: Images | ArrayLike,
    labels: ArrayLike,
    states: Sequence[PyTree] | None = None,
    start: PyTree = None,
    context: tuple[PyTree, ...] = (),
    revisers: Sequence[Revise] = (),
) -> Iterator[tuple[int, sharding.Dealt]]:
    """Trains a model per key, side by side, from `init(key, start)` or on from `states`.

    Yields the steps done and the states: twice an epoch at most if the data stays on an
    accelerator, and otherwise each step. Nothing here waits for the devices. The states are
    donated to the next step, so read or copy them before asking for more.
    """
    if np.shape(images) != learner.shape or np.shape(labels) != learner.shape[:1]:
        raise ValueError(
            f"this trainer takes images {learner.shape} with a label each, "
            f"not images {np.shape(images)} with labels {np.shape(labels)}"
        )
    layout, streamed = sharding.layout(len(keys)), streams(images)
    (init, shuffle), advance = _helpers(learner), stepper(learner, layout)
    init_keys, order_keys, step_keys = zip(*(jax.random.split(k, 3) for k in keys), strict=True)
    states = [init(key, start) for key in init_keys] if states is None else states
    done = first = int(states[0].step)
    shared = layout.replicate((None if streamed else images, labels, context))
    dealt, dealt_keys = layout.deal(states), layout.deal(step_keys)
    states = sharding.Dealt(layout, dealt, len(keys))
    recipe, total = learner.recipe, learner.shape[0]
    full_batches, remainder = divmod(total, recipe.batch_size)
    while done < recipe.steps(total):
        epoch, batch = divmod(done, recipe.steps_per_epoch(total))
        if batch == 0 and revisers:
            dealt = layout.deal([fn(epoch, s) for fn, s in zip(revisers, states, strict=True)])
        if batch == 0 or done == first:
            masks = layout.collect([getattr(state, "keep", None) for state in dealt])
            orders = [
                shuffle(key, epoch, keep) for key, keep in zip(order_keys, masks, strict=False)
            ]
            dealt_orders, fed = layout.deal(orders), itertools.repeat([None] * len(dealt))
            if streamed:
                fed = _rest_of_epoch(layout, images, orders, batch, recipe.batch_size)  # type: ignore[assignment]
        size = recipe.batch_size if batch < full_batches else remainder
        count = 1 if streamed or backend.on_cpu() else max(1, full_batches - batch)
        dealt = advance(dealt, (dealt_keys, dealt_orders, next(fed)), shared, size, count)
        done, states = done + count, sharding.Dealt(layout, dealt, len(keys))
        yield done, states


@functools.cache
def stepper(learner: Learner, layout: sharding.Layout) -> Any:
    """The jitted `(states, inputs, shared, size, count) -> states` that `run` calls.

    It takes `count` steps on batches of `size`. `inputs` has a list each of keys, orders and
    streamed batches, dealt as the states are. `shared` is the images, the labels and the context.
    """
    recipe, total = learner.recipe, learner.shape[0]
    step = jax.jit(learner.step)  # Traced once, however many models are side by side.

    def advance(states: PyTree, inputs: PyTree, shared: PyTree, size: int, count: int) -> PyTree:
        def team(own: PyTree, shared: PyTree) -> list[PyTree]:
            (states, inputs), (images, labels, context) = own, shared

            def next_batch(state: PyTree, key: jax.Array, order: jax.Array, fed: Any) -> PyTree:
                start = state.step % recipe.steps_per_epoch(total) * recipe.batch_size
                batch = sharding.split(jax.lax.dynamic_slice_in_dim(order, start, size))
                pixels = sharding.split(images[batch] if fed is None else fed[:size])
                return step(key, state, pixels, labels[batch], *context)

            # Not vmap: its grouped convolutions took two thirds longer per model on an H100.
            return _repeat(lambda states: list(map(next_batch, states, *inputs)), states, count)

        return layout.by_team(team)((states, inputs), shared)

    return backend.jit(
        advance,
        static_argnames=("size", "count"),
        donate_argnames="states",
        out_shardings=layout.sharding(),
    )


@functools.cache
def _helpers(learner: Learner) -> tuple[Any, Any]:
    total = learner.shape[0]

    def shuffle(key: jax.Array, epoch: int, keep: jax.Array | None) -> jax.Array:
        order = jax.random.permutation(jax.random.fold_in(key, epoch), total)
        if keep is None:
            return order
        kept_first = order[jnp.argsort(~keep[order], stable=True)]
        return kept_first[jnp.arange(total) % jnp.maximum(1, keep.sum())]

    return backend.jit_once(learner.init), jax.jit(shuffle)


def _rest_of_epoch(
    layout: sharding.Layout, images: Any, orders: Sequence[jax.Array], batch: int, size: int
) -> Iterator[list[jax.Array]]:
    table = np.stack(orders)
    starts = range(batch * size, table.shape[1], size)
    return feeding.batches(layout, images, (table[:, s : s + size] for s in starts), size)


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
