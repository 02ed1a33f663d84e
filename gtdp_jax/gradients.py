"""Gradients of the cross-entropy with respect to a classifier's parameters.

`apply_fn(params, images) -> logits` is any JAX function that treats each image apart from the
others, as a network in evaluation mode does. Labels are integers.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from gtdp_jax import backend
from gtdp_jax.loop_convolutions import channels_last

PyTree = Any
ApplyFn = Callable[[PyTree, jax.Array], jax.Array]


class _Batch(NamedTuple):
    images: jax.Array
    labels: jax.Array
    weights: jax.Array  # Each image's share of the mean; zero for padding.


def mean_gradient(
    apply_fn: ApplyFn,
    params: PyTree,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    chunk_size: int | None = None,
    where: ArrayLike | None = None,
) -> PyTree:
    """The gradient of the mean cross-entropy, as a pytree shaped like `params`.

    It is cheap to differentiate again in reverse mode, with respect to `images`, `params` or
    values that `apply_fn` closes over. Forward mode raises.

    Args:
        apply_fn: the classifier.
        params: its trainable parameters.
        images: floats, `[n, ...]`.
        labels: `[n]`, or one label for all.
        chunk_size: the most images to hold activations for at once, here and in the derivative.
            It changes the result by rounding only.
        where: a mask of the images that count, `[n]`. With none of them, the result is zero.
    """
    chunks = _split(images, labels, chunk_size, where)
    # Whatever `apply_fn` closes over must become an argument, or the rule below could not see it.
    traced = jax.make_jaxpr(functools.partial(_loss, apply_fn))(params, _first(chunks))
    jaxpr = traced.jaxpr

    def loss(params: PyTree, captured: list[Any], chunk: _Batch) -> jax.Array:
        return jax.core.eval_jaxpr(jaxpr, captured, *jax.tree.leaves((params, chunk)))[0]

    return _summed_gradient(loss, params, list(traced.consts), chunks)


def per_sample_gradients(
    apply_fn: ApplyFn, params: PyTree, images: ArrayLike, labels: ArrayLike
) -> PyTree:
    """Each image's own gradient: a pytree like `params`, with a leading axis for the image.

    This holds n copies of the parameters. `reduce_per_sample_gradients` does not.
    """

    def loss(params: PyTree, image: jax.Array, label: jax.Array) -> jax.Array:
        return _loss(apply_fn, params, _Batch(image[None], label[None], jnp.ones(1)))

    batch = _batch(images, labels)
    return jax.vmap(jax.grad(loss), (None, 0, 0))(params, batch.images, batch.labels)


def reduce_per_sample_gradients(
    fn: Callable[[PyTree], PyTree],
    apply_fn: ApplyFn,
    params: PyTree,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    chunk_size: int,
    stack: bool = False,
) -> PyTree:
    """The mean over images of `fn(that image's gradient)`, holding `chunk_size` gradients at most.

    With a clipping `fn` this is the gradient of DP-SGD. With `stack`, the results are stacked
    instead of averaged, which suits small ones such as `fn=optax.tree.norm`.
    """

    def reduce(chunk: _Batch) -> tuple[PyTree, PyTree]:
        values = jax.vmap(fn)(per_sample_gradients(apply_fn, params, chunk.images, chunk.labels))
        if stack:
            return None, values
        weigh = functools.partial(jnp.tensordot, chunk.weights, axes=1, precision="highest")
        return jax.tree.map(weigh, values), None

    mean, stacked = _accumulate(reduce, _split(images, labels, chunk_size))
    count = jnp.shape(images)[0]
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:count], stacked) if stack else mean


def gradients_at_once(params: PyTree) -> int:
    """A `chunk_size` for `reduce_per_sample_gradients` that holds 400 MB of them at most."""
    return max(1, 10**8 // optax.tree.size(params))


def shares(where: ArrayLike) -> jax.Array:
    """Each image's weight in the mean of those in a mask."""
    mask = jnp.asarray(where, bool)
    return mask / jnp.maximum(1, mask.sum())


def _loss(apply_fn: ApplyFn, params: PyTree, batch: _Batch) -> jax.Array:
    logits = apply_fn(params, batch.images)
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    return jnp.sum(batch.weights * losses)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed_gradient(
    loss: Callable[..., jax.Array], params: PyTree, captured: PyTree, chunks: _Batch
) -> PyTree:
    return _forward(loss, params, captured, chunks)[0]


def _forward(
    loss: Callable[..., jax.Array], params: PyTree, captured: PyTree, chunks: _Batch
) -> tuple[PyTree, PyTree]:
    total, _ = _accumulate(lambda chunk: (jax.grad(loss)(params, captured, chunk), None), chunks)
    return total, (params, captured, chunks)


def _backward(loss: Callable[..., jax.Array], inputs: PyTree, direction: PyTree) -> PyTree:
    """Pulls a cotangent v back through g = dL/dparams without differentiating the backward pass.

    Second derivatives commute, so the gradient of <v, g> with respect to any input x is the
    derivative of dL/dx as the parameters move along v. That takes ordinary convolutions only, and
    treats each chunk apart. With one chunk, XLA shares the primal half with `_forward`; whatever
    cotangents the caller does not use, it drops.
    """
    params, captured, chunks = inputs
    floats = [x if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact) else None for x in captured]

    def pull_back(chunk: _Batch) -> tuple[PyTree, jax.Array]:
        def total(shared: PyTree, images: jax.Array) -> jax.Array:
            merged = [
                old if new is None else new for old, new in zip(captured, shared[1], strict=True)
            ]
            return loss(shared[0], merged, chunk._replace(images=images))

        def gradients(params: PyTree) -> tuple[PyTree, jax.Array]:
            return jax.grad(total, (0, 1))((params, floats), chunk.images)

        return jax.jvp(gradients, (params,), (direction,))[1]

    shared, images = _accumulate(pull_back, chunks)
    return *shared, chunks._replace(images=images, labels=None, weights=None)


_summed_gradient.defvjp(_forward, _backward)


def _batch(images: ArrayLike, labels: ArrayLike) -> _Batch:
    images, labels = jnp.asarray(images), jnp.asarray(labels)
    count = len(images)
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise TypeError(f"images must be floats in [0, 1], not {images.dtype}: divide by 255")
    if count == 0 or labels.shape not in ((), (count,)):
        raise ValueError(f"got {count} images and labels of shape {labels.shape}")
    return _Batch(images, jnp.broadcast_to(labels, count), jnp.full(count, 1 / count))


def _split(
    images: ArrayLike, labels: ArrayLike, chunk_size: int | None, where: ArrayLike | None = None
) -> _Batch:
    """Equal chunks along a new leading axis, padded with weightless copies of the last image."""
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    batch = _batch(images, labels)
    count = len(batch.images)
    if where is not None:
        batch = batch._replace(weights=shares(where))
    chunks = -(-count // (chunk_size or count))

    def fold(x: jax.Array, mode: str) -> jax.Array:
        padded = jnp.pad(x, [(0, -count % chunks)] + [(0, 0)] * (x.ndim - 1), mode)
        return padded.reshape(chunks, -1, *x.shape[1:])

    return _Batch(*map(fold, batch, ("edge", "edge", "constant")))


def _first(chunks: _Batch) -> _Batch:
    return jax.tree.map(lambda x: x[0], chunks)


def _accumulate(
    fn: Callable[[_Batch], tuple[PyTree, PyTree]], chunks: _Batch
) -> tuple[PyTree, PyTree]:
    """Applies `fn` to one chunk at a time, summing its first result and stacking its second."""
    first = _first(chunks)
    if len(chunks.images) == 1:
        total, rest = fn(first)
        return total, jax.tree.map(lambda x: x[None], rest)

    # Jitted so that asking for its shapes and scanning it share one trace.
    fn = jax.jit(channels_last(fn) if backend.on_cpu() else fn)

    def add(total: PyTree, chunk: _Batch) -> tuple[PyTree, PyTree]:
        part, rest = fn(chunk)
        return optax.tree.add(total, part), rest

    return jax.lax.scan(add, optax.tree.zeros_like(jax.eval_shape(fn, first)[0]), chunks)
