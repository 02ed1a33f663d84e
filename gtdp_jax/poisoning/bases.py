"""Which training images become poisons."""

import math
from typing import TypeVar

import numpy as np

from gtdp_jax.data_pipelines.streams import Stream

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


def substitute(images: ImagesT, indices: np.ndarray, poisons: np.ndarray) -> ImagesT:
    """A copy of the training images with the poisons in their bases' places (equation 1)."""
    if isinstance(images, Stream):
        return images.substituted(indices, poisons)
    poisoned = np.array(images)
    poisoned[indices] = poisons
    return poisoned
