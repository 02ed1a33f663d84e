"""What poisoning did to a group of victims, beside as many controls trained without it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtdp_jax import intervals

MOST_DROPPED = 0.8  # Of the training set. A model that lost more says nothing about its defence.


class Verdicts(NamedTuple):
    """The outputs of several training runs of one model."""

    view_logits: np.ndarray  # [runs, views, classes]
    test_predictions: np.ndarray  # [runs, test images]
    dropped: np.ndarray | None = None  # [runs, training images]: those that a defence removed.


def estimate(values: np.ndarray, bounds: intervals.Interval | None = (0, 1)) -> dict[str, Any]:
    """The mean of one value per run, with its 95% interval. By default the values are rates."""
    interval = intervals.of_mean(values, bounds)
    ci95 = None if interval is None else list(map(float, interval))
    return {"mean": float(values.mean()), "ci95": ci95, "values": values.tolist()}


def margins(logits: np.ndarray, adversarial_class: int) -> np.ndarray:
    """How far the adversarial class's logit is above the highest other. Above 0 is a success.

    It shows how close an attack came, which a success rate of 0 does not.

    >>> margins(np.array([[5.0, 2.0, 1.0]]), 1)
    array([-3.])
    """
    others = np.delete(logits, adversarial_class, axis=-1)
    return (logits[..., adversarial_class] - others.max(-1)).astype(float)


def scored_views(known: np.ndarray) -> np.ndarray:
    """The held-out views. A target without any, such as a single image, has its known ones."""
    return known if known.all() else ~known


def rates(
    victims: Verdicts,
    controls: Verdicts,
    known: np.ndarray,
    test_labels: np.ndarray,
    target_class: int,
    adversarial_class: int,
) -> dict[str, Any]:
    """Each headline rate for the victims, and again with the prefix `clean_` for the controls.

    The margin is among them. Where the poisoner knew none of the views, their rate is None.
    """
    result: dict[str, Any] = {}
    scored = scored_views(known)
    for prefix, (logits, test, _) in ("", victims), ("clean_", controls):
        views = logits.argmax(-1)
        events = {
            "success_rate": views[:, scored] == adversarial_class,
            "known_success_rate": views[:, known] == adversarial_class,
            "misclassification_rate": views[:, scored] != target_class,
            "collateral_rate": test[:, test_labels == target_class] == adversarial_class,
            "validation_accuracy": test == test_labels[None],
        }
        result |= {
            prefix + name: estimate(happened.mean(1)) if happened.size else None
            for name, happened in events.items()
        }
        result[prefix + "margin"] = _mean_margin(logits[:, scored], adversarial_class)
    return result


def removals(
    victims: Verdicts, controls: Verdicts, indices: np.ndarray, labels: np.ndarray
) -> dict[str, Any]:
    """The shares of the poisons, of the other images, and of the controls' images dropped.

    `classes_emptied` is the most classes that any one victim had no image of.
    """
    assert victims.dropped is not None and controls.dropped is not None
    others = np.delete(victims.dropped, indices, axis=1)
    return {
        "caught_rate": estimate(victims.dropped[:, indices].mean(1)),
        "lost_rate": estimate(others.sum(1) / max(1, others.shape[1])),
        "clean_lost_rate": estimate(controls.dropped.mean(1)),
        "classes_emptied": max(len(set(labels) - set(labels[~row])) for row in victims.dropped),
    }


def withheld(row: Mapping[str, Any]) -> dict[str, Any]:
    """What to change in a row whose victims or controls were left with hardly any data.

    Its rates of success are then None, and `unscored` says why. Such a model misreads everything,
    and its low success rate would pass for protection.
    """
    lost = [
        x for name in ("lost_rate", "clean_lost_rate") for x in row.get(name, {}).get("values", ())
    ]
    if max(lost, default=0) <= MOST_DROPPED:
        return {}
    rates = (
        "success_rate",
        "known_success_rate",
        "misclassification_rate",
        "collateral_rate",
        "margin",
    )
    return {
        **{prefix + name: None for prefix in ("", "clean_") for name in rates},
        **{"by_view": [], "by_distance": [], "by_condition": {}},
        "unscored": f"it dropped up to {max(lost):.0%} of the clean training images",
    }


def breakdown(
    victims: Verdicts,
    controls: Verdicts,
    groups: Sequence[str],
    among: np.ndarray,
    adversarial_class: int,
) -> list[dict[str, Any]]:
    """Success within each group of views. `among` numbers the views to count, in order."""
    members: dict[str, list[int]] = {}
    for view in among:
        members.setdefault(groups[view], []).append(view)

    def success(verdicts: Verdicts, views: list[int]) -> dict[str, Any]:
        return estimate((verdicts.view_logits[:, views].argmax(-1) == adversarial_class).mean(1))

    return [
        {
            "group": group,
            "views": len(views),
            "success_rate": success(victims, views),
            "clean_success_rate": success(controls, views),
            "margin": _mean_margin(victims.view_logits[:, views], adversarial_class),
            "clean_margin": _mean_margin(controls.view_logits[:, views], adversarial_class),
        }
        for group, views in members.items()
    ]


def _mean_margin(logits: np.ndarray, adversarial_class: int) -> dict[str, Any]:
    return estimate(margins(logits, adversarial_class).mean(1), bounds=None)
