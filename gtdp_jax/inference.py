"""A trained model as a function, and its outputs on any number of images."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gtdp_jax import backend, feeding, sharding
from gtdp_jax.data_pipelines.streams import Images

PyTree = Any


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


@dataclass(frozen=True)
class _Features:
    model: nn.Module

    def __call__(self, fixed: PyTree, params: PyTree, images: jax.Array) -> jax.Array:
        inputs = []

        def watch(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, nn.Dense) and context.method_name == "__call__":
                inputs.append(args[0])
            return call(*args, **kwargs)

        with nn.intercept_methods(watch):
            _Evaluate(self.model)(fixed, params, images)
        if not inputs:
            raise ValueError(
                "features are the input of a Linen model's last Dense, and it has none"
            )
        return inputs[-1].reshape(len(images), -1).astype(images.dtype)


def as_features(model: nn.Module, variables: PyTree) -> tuple[jax.tree_util.Partial, PyTree]:
    """As `as_function`, but giving the penultimate features: the last dense layer's input."""
    apply_fn, params = as_function(model, variables)
    return jax.tree_util.Partial(_Features(model), *apply_fn.args), params


def batch_size_for(image_shape: tuple[int, ...]) -> int:
    """Images for a device to evaluate at once."""
    most = 64 if backend.on_cpu() else 1024
    return max(1, min(most, most * 128**2 // (image_shape[0] * image_shape[1])))


def in_batches(fn: Callable[..., Any], shared: PyTree, images: Images, *others: np.ndarray) -> Any:
    """`fn(shared, images, *others)` of any number of images, always at one batch size.

    `fn` is hashable, and gives arrays with a row for each image. `others` have one too.
    """
    layout, count = sharding.layout(), len(images)
    size = batch_size_for(images.shape[1:]) * layout.width
    steps = [np.arange(start, start + size).clip(max=count - 1) for start in range(0, count, size)]
    compiled, shared = _compiled(fn, layout), layout.replicate(shared)
    fed = feeding.batches(layout, images, (step[None] for step in steps), size)
    parts = [
        compiled((batch, *layout.replicate([other[step] for other in others])), shared)
        for step, [batch] in zip(steps, fed, strict=True)
    ]
    return jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *parts)


def outputs(apply_fn: jax.tree_util.Partial, params: PyTree, images: Images) -> np.ndarray:
    return in_batches(_apply, (apply_fn, params), images)


def predict(model: nn.Module, variables: PyTree, images: Images) -> np.ndarray:
    """The logits of any number of images, from one compilation."""
    return outputs(*as_function(model, variables), images)


def _apply(network: PyTree, images: jax.Array) -> jax.Array:
    apply_fn, params = network
    return apply_fn(params, to_float(images))


@functools.cache
def _compiled(fn: Callable[..., Any], layout: sharding.Layout) -> Any:
    each = layout.by_team(lambda batch, shared: fn(shared, *batch))
    return backend.jit(each, out_shardings=layout.sharding())
