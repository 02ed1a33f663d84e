"""The gradient-matching objective of G-TDP."""

import jax
from jax.typing import ArrayLike

from gtdp_jax.distances import Distance, d_mul
from gtdp_jax.gradients import ApplyFn, PyTree, mean_gradient


def matching_loss(
    apply_fn: ApplyFn,
    params: PyTree,
    images: ArrayLike,
    labels: ArrayLike,
    target_gradient: PyTree,
    distance: Distance = d_mul,
    *,
    chunk_size: int | None = None,
) -> jax.Array:
    """How far the poisons' mean gradient is from the target's (equations 5 to 9).

    Reverse-mode derivatives of any order are exact; forward mode (`jax.jvp`) raises.

    Args:
        apply_fn: `(params, images) -> logits`, in evaluation mode.
        params: the surrogate's trainable parameters.
        images: the poisons, as floats, `[n, height, width, channels]`, already augmented.
        labels: their true labels, `[n]`.
        target_gradient: `mean_gradient` of the known views under the adversarial label.
        distance: `(poison_gradient, target_gradient) -> scalar`.
        chunk_size: bounds memory without changing the objective; see `mean_gradient`.

    >>> import jax.numpy as jnp
    >>> linear = lambda weights, images: images.reshape(len(images), -1) @ weights
    >>> weights, poisons, views = jnp.eye(4, 2), jnp.ones((5, 2, 2, 1)), jnp.ones((3, 2, 2, 1)) / 2
    >>> target = mean_gradient(linear, weights, views, 1)
    >>> jax.grad(matching_loss, argnums=2)(linear, weights, poisons, 1, target).shape
    (5, 2, 2, 1)
    """
    gradient = mean_gradient(apply_fn, params, images, labels, chunk_size=chunk_size)
    return distance(gradient, target_gradient)
