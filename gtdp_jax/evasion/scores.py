"""Scores an attack on every image and each wrong target class, as 8-bit images."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from gtdp_jax import sharding
from gtdp_jax.data_pipelines.streams import Images
from gtdp_jax.evasion import metrics
from gtdp_jax.evasion.training import Network
from gtdp_jax.inference import batch_size_for, in_batches, to_float

_BATCHES_AT_ONCE = 8


def score(
    perturb: Partial,
    victims: Sequence[Network],
    images: Images,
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
    size = _BATCHES_AT_ONCE * batch_size_for(images.shape[1:]) * sharding.device_count()
    totals = np.zeros((num_classes, len(victims), 7))
    largest = 0
    for start in range(0, pairs, size):
        source, offset = np.divmod(np.arange(start, min(pairs, start + size)), num_classes - 1)
        targets = (labels[source] + 1 + offset) % num_classes
        batch = images[source], labels[source], targets
        values, changes = in_batches(_measure, (perturb, list(victims)), *batch)
        np.add.at(totals, targets, values)
        largest = max(largest, int(changes.max()))
        progress(start + len(source))
    return [_row(sums, largest, images[0].size) for sums in totals.swapaxes(0, 1)]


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


def _measure(
    shared: tuple[Partial, Sequence[Network]],
    images: jax.Array,
    labels: jax.Array,
    targets: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """What `_row` sums, as `[images, victims, 7]`, and each image's largest change."""
    perturb, victims = shared
    perturbed = perturb(images, targets)
    logits = jnp.stack([apply_fn(params, to_float(perturbed)) for apply_fn, params in victims])
    values = jax.vmap(jax.vmap(_pair), (0, *[None] * 4), 1)(
        logits, images, perturbed, labels, targets
    )
    return values, jnp.abs(perturbed.astype(int) - images).max((1, 2, 3))


def _pair(
    logits: jax.Array, image: jax.Array, perturbed: jax.Array, label: jax.Array, target: jax.Array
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
