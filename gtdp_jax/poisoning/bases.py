"""Which training images become poisons."""

import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
import optax

from gtdp_jax.data_pipelines.streams import Images, Stream
from gtdp_jax.inference import in_batches, to_float
from gtdp_jax.poisoning.crafting import Surrogate

ImagesT = TypeVar("ImagesT", np.ndarray, Stream)


def poison_count(budget: float, train_size: int) -> int:
    """The budget in images, rounded up as the authors do, but not for a floating-point excess."""
    return math.ceil(round(budget * train_size, 6))


def random_bases(
    rng: np.random.Generator, labels: np.ndarray, adversarial_class: int, count: int
) -> np.ndarray:
    """Sorted indices of `count` images of the adversarial class, drawn without replacement."""
    candidates = np.flatnonzero(labels == adversarial_class)
    return np.sort(rng.choice(candidates, count, replace=False))


def aligned_bases(
    surrogates: Sequence[Surrogate],
    images: Images,
    labels: np.ndarray,
    adversarial_class: int,
    count: int,
) -> np.ndarray:
    """As `random_bases`, but the images whose own gradients reach furthest along the target's."""
    candidates = np.flatnonzero(labels == adversarial_class)
    batch = images[candidates], labels[candidates]
    scores = np.sum([in_batches(alignment, surrogate, *batch) for surrogate in surrogates], 0)
    return np.sort(candidates[np.argsort(-scores, kind="stable")[:count]])


def alignment(surrogate: Surrogate, images: jax.Array, labels: jax.Array) -> jax.Array:
    """Each image's gradient times the target's, as they are compared, from one pass for all."""

    def losses(params: optax.Params) -> jax.Array:
        logits = surrogate.apply_fn(params, to_float(images))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    target, pull_back = jax.vjp(surrogate.compared, surrogate.target_gradient)
    return jax.jvp(losses, (surrogate.params,), pull_back(target))[1]


def substitute(images: ImagesT, indices: np.ndarray, poisons: np.ndarray) -> ImagesT:
    """A copy of the training images with the poisons in their bases' places (equation 1)."""
    if isinstance(images, Stream):
        return images.substituted(indices, poisons)
    poisoned = np.array(images)
    poisoned[indices] = poisons
    return poisoned
