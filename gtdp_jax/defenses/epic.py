"""EPIc (Yang et al., 2022): drops images whose gradients stand apart, as training goes on."""

import functools

import numpy as np

from gtdp_jax.defenses.defense import Defense, Evidence, Pruning, Schedule, by_class, check_range

_MOST_TO_TABULATE = 12_000  # Images of one class. Their similarities take 0.6 GB.
_ROWS_AT_ONCE = 64


def authors_schedule(epochs: int, epsilon: float = 16, long: bool = False) -> list[float]:
    """The fractions of training at which the authors' examples select.

    Of 200 epochs they take 30, 40, ..., 150. Of 40 they take 10, 12, ..., 34 at epsilon 8, and
    5, 10, ..., 35 at epsilon 16. Other settings get the nearest of the three, in proportion.

    Args:
        long: take the schedule for 200 epochs, however many there are.
    """
    if long or epochs >= 120:
        return [epoch / 200 for epoch in range(30, 151, 10)]
    return [epoch / 40 for epoch in (range(10, 35, 2) if epsilon < 12 else range(5, 36, 5))]


def epic(fraction: float = 0.1, schedule: Schedule = authors_schedule) -> Defense:
    """Takes this fraction of each class as medoids, and drops those that stand for no other.

    As in its authors' code, the medoids are chosen among all images, the dropped ones included.
    """
    check_range("the fraction", fraction, 0, 1)

    def prune(evidence: Evidence) -> np.ndarray:
        return keep_grouped(evidence.logits, evidence.labels, fraction)

    return Defense(prune=Pruning(prune, schedule, sees_dropped=True))


def keep_grouped(logits: np.ndarray, labels: np.ndarray, fraction: float) -> np.ndarray:
    """One round. An image's gradient at the logits is its softmax minus its one-hot label."""
    from scipy.special import softmax

    gradients = softmax(logits.astype(float), axis=1)
    gradients[np.arange(len(labels)), labels] -= 1

    def choose(points: np.ndarray) -> np.ndarray:
        owners = medoids(points, int(round(fraction * len(points), 6)))
        return (owners < 0) | (np.bincount(owners + 1)[owners + 1] > 1)

    return by_class(choose, gradients, labels)


def medoids(points: np.ndarray, count: int) -> np.ndarray:
    """Each point's medoid, of `count` chosen greedily to maximise the summed best similarity.

    A new medoid changes the other candidates' gains only through the points that it takes over,
    so each choice costs those few rows of the similarity matrix. With no medoid, all are -1.
    """
    from scipy.spatial.distance import cdist

    size, classes = points.shape

    def compute(rows: np.ndarray) -> np.ndarray:
        # exp(-distance / classes), less 1: most distances are tiny, and float32 would lose them.
        return np.expm1(-cdist(points[rows], points).astype(np.float32) / classes)

    def blocks(rows: np.ndarray) -> list[np.ndarray]:
        return np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)

    everything = np.arange(size)
    similarities = compute
    if size <= _MOST_TO_TABULATE:
        table = np.empty((size, size), np.float32)
        for rows in blocks(everything):
            table[rows] = compute(rows)
        similarities = functools.partial(np.take, table, axis=0)

    best, owners = np.full(size, -1, np.float32), np.full(size, -1)
    gains = sum(
        (similarities(rows).sum(0, dtype=float) for rows in blocks(everything)), np.zeros(size)
    )
    for _ in range(count):
        medoid = gains.argmax()
        [offer] = similarities(np.array([medoid]))
        for rows in blocks(np.flatnonzero(offer > best)):
            # What a candidate offered these points between their old best and their new is gone.
            old, new = best[rows, None], offer[rows, None]
            gains -= similarities(rows).clip(old, new).sum(0, dtype=float) - old.sum(dtype=float)
            best[rows], owners[rows] = offer[rows], medoid
        gains[medoid] = -np.inf
    return owners
