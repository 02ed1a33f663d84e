"""What a generator minimises."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike


def fooling_loss(
    logits: jax.Array | Sequence[jax.Array],
    targets: ArrayLike,
    residuals: jax.Array,
    weight: ArrayLike,
) -> jax.Array:
    """Equation 4 of UPSET and ANGRI, averaged over the images.

    Args:
        logits: `[n, classes]` of the perturbed images, or a sequence of them, one per classifier.
        targets: `[n]`, the classes to steer to.
        residuals: `[n, ...]`, in the paper's units, where pixels run from -1 to 1: the change to
            the image for ANGRI, and R(t) for UPSET. Their squares are summed, not averaged.
        weight: w, the price of the residuals.

    >>> round(float(fooling_loss(jnp.zeros((1, 2)), [1], jnp.ones((1, 5)), 0.1)), 3)  # ln 2 + 0.5
    1.193
    """
    stacked, targets = _stack(logits, targets)
    fooling = optax.softmax_cross_entropy_with_integer_labels(stacked, targets).sum(0)
    return jnp.mean(fooling + weight * _squares(residuals))


def bounded_loss(
    logits: jax.Array | Sequence[jax.Array],
    targets: ArrayLike,
    residuals: jax.Array,
    weight: ArrayLike,
) -> jax.Array:
    """`fooling_loss`, with a soft count of failures in place of the cross-entropy.

    The cross-entropy spends distortion on images that are far from being fooled. This levels off
    for them, but with an arctangent's long tail, so that they are never wholly given up.
    """
    failures = jnp.pi / 2 - jnp.arctan(log_odds(logits, targets) / 2)
    return jnp.mean(failures.sum(0) + weight * _squares(residuals))


def log_odds(logits: jax.Array | Sequence[jax.Array], targets: ArrayLike) -> jax.Array:
    """`[classifiers, n]`: the log of each target's probability over that of all other classes."""
    stacked, targets = _stack(logits, targets)
    chosen = jax.nn.one_hot(targets, stacked.shape[-1], dtype=bool)
    return jnp.sum(stacked, -1, where=chosen) - jax.nn.logsumexp(stacked, -1, where=~chosen)


def _stack(
    logits: jax.Array | Sequence[jax.Array], targets: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """`[classifiers, n, classes]` and `[classifiers, n]`."""
    stacked = jnp.asarray(logits)
    stacked = stacked.reshape(-1, *stacked.shape[-2:])
    return stacked, jnp.broadcast_to(jnp.asarray(targets), stacked.shape[:2])


def _squares(residuals: jax.Array) -> jax.Array:
    return jnp.square(residuals).reshape(len(residuals), -1).sum(1)
