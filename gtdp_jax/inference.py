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

from gtdp_jax import backend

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


def outputs(apply_fn: jax.tree_util.Partial, params: PyTree, images: np.ndarray) -> np.ndarray:
    network = jax.device_put((apply_fn, params))
    return in_batches(functools.partial(_compiled_outputs(), *network), images)


def predict(model: nn.Module, variables: PyTree, images: np.ndarray) -> np.ndarray:
    """The logits of any number of images, from one compilation."""
    return outputs(*as_function(model, variables), images)


@functools.cache
def _compiled_outputs() -> Any:
    return backend.jit(lambda apply_fn, params, images: apply_fn(params, to_float(images)))
