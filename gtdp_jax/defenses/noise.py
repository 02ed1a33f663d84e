"""Defences that clip gradients and add noise to them. Neither computes a privacy budget."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from gtdp_jax.defenses.defense import Defense, check_range
from gtdp_jax.training import PyTree


def gradient_noise(sigma: float = 0.005, norm: float = 1.0) -> Defense:
    """The paper's "DP": clips the batch's mean gradient, and adds noise of `norm * sigma`."""
    check_range("sigma", sigma, 0, 1e3)
    noise = _noise(lambda batch_size: norm * sigma)
    return Defense(gradient=optax.chain(optax.clip_by_global_norm(norm), noise))


def dp_sgd(sigma: float = 0.1, norm: float = 1.0) -> Defense:
    """Clips each image's gradient, and adds noise of `norm * sigma` to their sum."""
    check_range("sigma", sigma, 0, 1e3)

    def clip(gradient: PyTree) -> PyTree:
        return optax.tree.scale(norm / jnp.maximum(norm, optax.tree.norm(gradient)), gradient)

    return Defense(per_sample=clip, gradient=_noise(lambda batch_size: norm * sigma / batch_size))


def _noise(deviation: Callable[[int], float]) -> optax.GradientTransformationExtraArgs:
    def update(
        updates: PyTree, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        flat, unravel = ravel_pytree(updates)  # One draw compiles faster than one for each leaf.
        noise = jax.random.normal(extra_args["key"], flat.shape, flat.dtype)
        return unravel(flat + deviation(extra_args["batch_size"]) * noise), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)
