"""Targeted projected gradient descent (Madry et al., 2018): a search for each image anew."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gtdp_jax import backend
from gtdp_jax.evasion.attack import to_levels
from gtdp_jax.evasion.objective import log_odds
from gtdp_jax.evasion.training import Network
from gtdp_jax.loop_convolutions import channels_last
from gtdp_jax.training import to_float

STEPS = 40


def targeted_pgd(
    classifiers: Sequence[Network],
    fidelity: float | jax.Array,
    epsilon: float | jax.Array,
    images: ArrayLike,
    targets: ArrayLike,
) -> jax.Array:
    """uint8 images, each within the L2 distance that gives this fidelity score, up to rounding.

    Args:
        epsilon: a further L-infinity bound, as a fraction of the pixel range; 1 for none.
    """
    x = to_float(images)
    radius = fidelity * x[0].size / 255
    lower, upper = jnp.maximum(-epsilon, -x), jnp.minimum(epsilon, 1 - x)

    def odds(delta: jax.Array) -> jax.Array:
        logits = [apply_fn(params, x + delta) for apply_fn, params in classifiers]
        # The least convinced classifier leads, and unlike a probability this never saturates.
        return -jax.nn.logsumexp(-log_odds(logits, targets), axis=0).sum()

    def length(v: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.square(v).sum((1, 2, 3), keepdims=True) + 1e-30)

    def step(number: jax.Array, delta: jax.Array) -> jax.Array:
        slope = jax.grad(odds)(delta)
        # A pixel at its bound would otherwise use up the step without moving.
        slope = jnp.where(jnp.where(slope > 0, delta < upper, delta > lower), slope, 0)
        delta += radius * 0.25 * (1 - number / STEPS) * slope / length(slope)
        delta = jnp.clip(delta, lower, upper)
        return delta * jnp.minimum(1, radius / length(delta))

    body = channels_last(step) if backend.on_cpu() else step
    return to_levels(x + jax.lax.fori_loop(0, STEPS, body, jnp.zeros_like(x)))
