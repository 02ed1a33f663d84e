"""The paper's four metrics (section 4). Logits are `[n, classes]`, of the perturbed images.

>>> logits = jnp.log(jnp.array([[0.1, 0.8, 0.1], [0.2, 0.2, 0.6], [0.5, 0.3, 0.2]]))
>>> scores = targeted_fooling_rate(logits, 1), misclassification_rate(logits, 0)
>>> [round(float(score), 2) for score in (*scores, confidence(logits, 1))]
[0.33, 0.67, 0.8]
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gtdp_jax.training import to_float


def targeted_fooling_rate(logits: jax.Array, targets: ArrayLike) -> jax.Array:
    """TFR: the share of images given their target class (equation 1)."""
    return jnp.mean(logits.argmax(-1) == jnp.asarray(targets))


def misclassification_rate(logits: jax.Array, labels: ArrayLike) -> jax.Array:
    """MR: the share of images not given their true class (equation 2)."""
    return jnp.mean(logits.argmax(-1) != jnp.asarray(labels))


def confidence(logits: jax.Array, targets: ArrayLike) -> jax.Array:
    """C: the target's mean probability among the images given that class; 0 if there are none."""
    fooled = logits.argmax(-1) == jnp.asarray(targets)
    return jnp.sum(fooled * jax.nn.softmax(logits).max(-1)) / jnp.maximum(1, fooled.sum())


def fidelity_score(images: ArrayLike, perturbed: ArrayLike) -> jax.Array:
    """FS: the mean L2 norm of the change in grey levels, over the number of values in an image.

    Lower is fainter. Images are uint8, or floats in [0, 1]. The paper defines this in words only,
    and this is the one reading that fits its figures.
    """
    change = 255 * (to_float(perturbed) - to_float(images))
    change = change.reshape(len(change), -1)
    return jnp.linalg.norm(change, axis=1).mean() / change.shape[1]
