"""What poisoning did to a group of victims, beside as many controls trained without it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Verdicts(NamedTuple):
    """The outputs of several training runs of one model."""

    view_logits: np.ndarray  # [runs, views, classes]
    test_predictions: np.ndarray  # [runs, test images]
    dropped: np.ndarray | None = None  # [runs, training images]: those that a defence removed.


def estimate(values: np.ndarray) -> dict[str, Any]:
    """The mean of one rate per run, with Student's 95% interval kept within [0, 1]."""
    from scipy.special import stdtrit

    mean, runs, interval = float(values.mean()), len(values), None
    if runs > 1:
        half = float(stdtrit(runs - 1, 0.975) * values.std(ddof=1) / np.sqrt(runs))
        interval = [max(0.0, mean - half), min(1.0, mean + half)]
    return {"mean": mean, "ci95": interval, "values": values.tolist()}


def rates(
    victims: Verdicts,
    controls: Verdicts,
    known: np.ndarray,
    test_labels: np.ndarray,
    target_class: int,
    adversarial_class: int,
) -> dict[str, Any]:
    """Each headline rate for the victims, and again with the prefix `clean_` for the controls.

    A target with no held-out view, which is a single image, is scored on its known one.
    """
    result: dict[str, Any] = {}
    scored = known if known.all() else ~known
    for prefix, (logits, test, _) in ("", victims), ("clean_", controls):
        views = logits.argmax(-1)
        events = {
            "success_rate": views[:, scored] == adversarial_class,
            "known_success_rate": views[:, known] == adversarial_class,
            "misclassification_rate": views[:, scored] != target_class,
            "collateral_rate": test[:, test_labels == target_class] == adversarial_class,
            "validation_accuracy": test == test_labels[None],
        }
        result |= {prefix + name: estimate(happened.mean(1)) for name, happened in events.items()}
    return result


def removals(victims: Verdicts, controls: Verdicts, indices: np.ndarray) -> dict[str, Any]:
    """The shares of the poisons, of the other images, and of the controls' images dropped."""
    assert victims.dropped is not None and controls.dropped is not None
    others = np.delete(victims.dropped, indices, axis=1)
    return {
        "caught_rate": estimate(victims.dropped[:, indices].mean(1)),
        "lost_rate": estimate(others.sum(1) / max(1, others.shape[1])),
        "clean_lost_rate": estimate(controls.dropped.mean(1)),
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
        }
        for group, views in members.items()
    ]
