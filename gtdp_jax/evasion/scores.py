"""Scores an attack on every image and each wrong target class, as 8-bit images."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from gtdp_jax import backend
from gtdp_jax.evasion import metrics
from gtdp_jax.evasion.training import Network
from gtdp_jax.inference import batch_size_for, to_float


def score(
    perturb: Partial,
    victims: Sequence[Network],
    images: np.ndarray,
    labels: np.ndarray,
    num_classes: int,
    progress: Callable[[int], None] = lambda done: None,
) -> list[dict[str, Any]]:
    """For each victim, the paper's four metrics, other measures of distortion, and TFR by target.

    Args:
        perturb: `(uint8 images, targets) -> uint8 images`, like `Partial(attack.perturb, params)`.
        progress: called with the pairs of an image and a target that are done.
    """
    pairs = len(labels) * (num_classes - 1)
    size = batch_size_for(images.shape[1:])
    perturb, networks = jax.device_put((perturb, list(victims)))
    totals = np.zeros((len(victims), num_classes, 7))
    largest = 0
    for start in range(0, pairs, size):
        numbers = np.arange(start, start + size)
        source, offset = np.divmod(numbers.clip(max=pairs - 1), num_classes - 1)
        targets = (labels[source] + 1 + offset) % num_classes
        batch = images[source], labels[source], targets
        values, change = jax.device_get(_compiled()(perturb, networks, *batch))
        counted = numbers < pairs  # The last batch is filled up with copies.
        np.add.at(totals.swapaxes(0, 1), targets[counted], values.swapaxes(0, 1)[counted])
        largest = max(largest, int(change))
        progress(min(pairs, start + size))
    return [_row(sums, largest, images[0].size) for sums in totals]


def _row(by_target: np.ndarray, largest: int, values: int) -> dict[str, Any]:
    pairs, fooled, wrong, sure, fidelity, squares, finite = by_target.sum(0).tolist()
    if finite < pairs:
        raise FloatingPointError("a classifier's output is not finite")
    return {
        "tfr": fooled / pairs,
        "mr": wrong / pairs,
        "confidence": sure / max(1, fooled),
        "fidelity_score": fidelity / pairs,
        "l2": fidelity / pairs * values / 255,
        "linf": largest,
        "psnr": 10 * math.log10(255**2 * pairs / squares) if squares else None,
        "pairs": int(pairs),
        "tfr_by_target": [
            hits / count if count else None for count, hits in by_target[:, :2].tolist()
        ],
    }


@functools.cache
def _compiled() -> Any:
    def each(
        logits: jax.Array,
        image: jax.Array,
        perturbed: jax.Array,
        label: jax.Array,
        target: jax.Array,
    ) -> jax.Array:
        logits = logits[None]
        return jnp.stack(
            [
                1,
                metrics.targeted_fooling_rate(logits, target),
                metrics.misclassification_rate(logits, label),
                metrics.confidence(logits, target),
                metrics.fidelity_score(image[None], perturbed[None]),
                jnp.square(perturbed.astype(float) - image).mean(),
                jnp.isfinite(logits).all(),
            ]
        )

    def batch(
        perturb: Partial,
        victims: Sequence[Network],
        images: jax.Array,
        labels: jax.Array,
        targets: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        perturbed = perturb(images, targets)
        logits = jnp.stack([apply_fn(params, to_float(perturbed)) for apply_fn, params in victims])
        values = jax.vmap(jax.vmap(each), (0, *[None] * 4))(
            logits, images, perturbed, labels, targets
        )
        return values, jnp.abs(perturbed.astype(int) - images).max()

    return backend.jit(batch)
