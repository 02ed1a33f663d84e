"""Epochs of shuffled batches, for anything with a pure `init` and `step`."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gtdp_jax import backend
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


def run(
    learner: Learner,
    keys: Sequence[jax.Array],
    images: ArrayLike,
    labels: ArrayLike,
    states: Sequence[PyTree] | None = None,
    start: PyTree = None,
    context: tuple[PyTree, ...] = (),
    revisers: Sequence[Revise] = (),
) -> Iterator[tuple[int, Sequence[PyTree]]]:
    """Trains a model per key, side by side, from `init(key, start)` or on from `states`.

    Yields the steps done and the states: each step on a CPU, where a step is slow, and twice an
    epoch at most on an accelerator. The data stays on the device, and nothing here waits for it.
    The states are donated to the next step, so read or copy them before asking for more.
    """
    images, labels, context = jax.tree.map(jnp.asarray, (images, labels, context))
    if jnp.shape(images) != learner.shape or jnp.shape(labels) != learner.shape[:1]:
        raise ValueError(
            f"this trainer takes images {learner.shape} with a label each, "
            f"not images {jnp.shape(images)} with labels {jnp.shape(labels)}"
        )
    init, shuffle, advance = _compiled(learner)
    init_keys, order_keys, step_keys = zip(*(jax.random.split(k, 3) for k in keys), strict=True)
    states = [init(key, start) for key in init_keys] if states is None else list(states)
    done = first = int(states[0].step)
    recipe, size = learner.recipe, learner.shape[0]
    full_batches, remainder = divmod(size, recipe.batch_size)
    while done < recipe.steps(size):
        epoch, batch = divmod(done, recipe.steps_per_epoch(size))
        if batch == 0 and revisers:
            states = [revise(epoch, state) for revise, state in zip(revisers, states, strict=True)]
        if batch == 0 or done == first:
            masks = (getattr(state, "keep", None) for state in states)
            orders = [
                shuffle(key, epoch, keep) for key, keep in zip(order_keys, masks, strict=True)
            ]
        batch_size = recipe.batch_size if batch < full_batches else remainder
        count = 1 if backend.on_cpu() else max(1, full_batches - batch)
        states = advance(step_keys, states, orders, images, labels, context, batch_size, count)
        done += count
        yield done, states


@functools.cache
def _compiled(learner: Learner) -> tuple[Any, Any, Any]:
    recipe, total = learner.recipe, learner.shape[0]

    def shuffle(key: jax.Array, epoch: int, keep: jax.Array | None) -> jax.Array:
        order = jax.random.permutation(jax.random.fold_in(key, epoch), total)
        if keep is None:
            return order
        kept_first = order[jnp.argsort(~keep[order], stable=True)]
        return kept_first[jnp.arange(total) % jnp.maximum(1, keep.sum())]

    step = jax.jit(learner.step)  # Traced once, however many models are side by side.

    def advance(
        keys: Sequence[jax.Array],
        states: Sequence[PyTree],
        orders: Sequence[jax.Array],
        images: jax.Array,
        labels: jax.Array,
        context: tuple[PyTree, ...],
        size: int,
        count: int,
    ) -> list[PyTree]:
        def next_batch(key: jax.Array, state: PyTree, order: jax.Array) -> PyTree:
            start = state.step % recipe.steps_per_epoch(total) * recipe.batch_size
            batch = jax.lax.dynamic_slice_in_dim(order, start, size)
            return step(key, state, images[batch], labels[batch], *context)

        # Not vmap: its grouped convolutions took two thirds longer per model on an H100.
        return _repeat(lambda states: list(map(next_batch, keys, states, orders)), states, count)

    return (
        backend.jit_once(learner.init),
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
