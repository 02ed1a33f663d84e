"""Brings the results of releases before 0.4.0 up to date as they are read. No file changes."""

import contextlib
from typing import Any

import numpy as np
from etils import epath

from gtdp_jax.errors import DamagedError
from gtdp_jax.poisoning import scores
from gtdp_jax.runs import files


def upgraded(results: dict[str, Any], folder: epath.Path) -> dict[str, Any]:
    """Adds margins from the saved logits, and replaces Student's intervals for the rates."""
    if "notes" in results:
        return results
    results = {"notes": [], **_with_new_intervals(results)}
    for row in (row for row in results["rows"] if "success_rate" in row):
        name = row["victim"] + ("" if row["defense"] == "none" else f"/{row['defense']}")
        with contextlib.suppress(DamagedError, KeyError):
            logits = files.read_arrays(folder / "logits.npz")
            wanted = results["classes"].index(results["adversarial_class"])
            for prefix in "", "clean_":
                margins = scores.margins(logits[prefix + name], wanted)
                scored = margins[:, scores.scored_views(logits["known"])]
                row[f"{prefix}margin"] = scores.estimate(scored.mean(1), bounds=None)
        row |= scores.withheld(row)
    return results


def _with_new_intervals(value: Any) -> Any:
    if isinstance(value, dict) and set(value) == {"mean", "ci95", "values"}:
        return scores.estimate(np.array(value["values"]))
    if isinstance(value, dict):
        return {key: _with_new_intervals(item) for key, item in value.items()}
    return list(map(_with_new_intervals, value)) if isinstance(value, list) else value
