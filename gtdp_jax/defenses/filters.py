"""Filters on a trained model's features. Each assumes that poisons are a small part of their class.

`budget` is the fraction of the training set that the defender believes to be poisoned.
"""

import numpy as np

from gtdp_jax.defenses.defense import Defense, Evidence, by_class, check_range

_DISTANCES_AT_ONCE = 2 * 10**7


def spectral(budget: float, multiple: float = 1.5) -> Defense:
    """Spectral signatures (Tran et al., 2018).

    Each class loses the `multiple * budget * n` images that lie furthest along the direction in
    which its features vary most, though never its last image.
    """
    check_range("the multiple", multiple, 0, 1e3)

    def keep(evidence: Evidence) -> np.ndarray:
        count = int(round(multiple * budget * len(evidence.labels), 6))

        def choose(features: np.ndarray) -> np.ndarray:
            centred = features - features.mean(0)
            scores = np.square(centred @ np.linalg.svd(centred, full_matrices=False)[2][0])
            return np.argsort(np.argsort(scores, kind="stable")) < max(1, len(scores) - count)

        return by_class(choose, evidence.features, evidence.labels)

    return Defense(keep=keep)


def knn(budget: float, multiple: float = 2.0) -> Defense:
    """Deep k-NN (Peri et al., 2020).

    Drops an image if under half of its `multiple * budget * n` nearest others share its label.
    """
    check_range("the multiple", multiple, 0, 1e3)

    def keep(evidence: Evidence) -> np.ndarray:
        features, labels = evidence.features - evidence.features.mean(0), evidence.labels
        k = int(np.clip(round(multiple * budget * len(labels), 6), 1, len(labels) - 1))
        squares, verdicts = np.square(features).sum(1), []
        for rows in np.array_split(
            np.arange(len(labels)), len(labels) ** 2 // _DISTANCES_AT_ONCE + 1
        ):
            distances = squares[None] - 2 * features[rows] @ features.T  # But for a row's constant.
            distances[np.arange(len(rows)), rows] = np.inf
            nearest = np.argpartition(distances, k - 1)[:, :k]
            verdicts.append(2 * (labels[nearest] == labels[rows, None]).sum(1) >= k)
        return np.concatenate(verdicts)

    return Defense(keep=keep)


def activation_clustering(share: float = 0.5) -> Defense:
    """Activation clustering (Chen et al., 2018).

    Splits each class in two by k-means, and drops the smaller part if it is at most this share.
    """
    check_range("the share", share, 0, 0.5)

    def keep(evidence: Evidence) -> np.ndarray:
        from scipy.cluster import vq

        def choose(features: np.ndarray) -> np.ndarray:
            # The best of several starts. It returns one centre if the features are all alike.
            centres, _ = vq.kmeans(features, min(2, len(features)), iter=5, seed=evidence.rng)
            clusters = vq.vq(features, centres)[0]
            larger = clusters == np.bincount(clusters).argmax()
            return larger | (np.mean(~larger) > share)

        return by_class(choose, evidence.features, evidence.labels)

    return Defense(keep=keep)


def random_removal(fraction: float) -> Defense:
    """The filters' control: drops this fraction of the images, blindly."""
    check_range("the fraction", fraction, 0, 1)

    def keep(evidence: Evidence) -> np.ndarray:
        count = len(evidence.labels)
        return evidence.rng.permutation(count) >= round(fraction * count)

    return Defense(keep=keep)
