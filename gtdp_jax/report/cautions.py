"""Reasons why a success rate does not mean what it seems to."""

from collections.abc import Iterator
from typing import NamedTuple

from gtdp_jax.report.tables import Results, percent, row_name

# Shares of the held-out views beyond which the control's own verdicts come before anything else.
_ALREADY_ADVERSARIAL = 0.1
_MISREAD = 0.2
_MUCH_LOST = 0.5  # Of the clean training images.
_LOW_SUCCESS = 0.2
_MARGIN_GAIN = 2.0  # In logits.
_SMALL_BUDGET = 0.05  # Below this, crafting without retraining understates the attack.


class Caution(NamedTuple):
    label: str  # For a cell of a table.
    sentence: str


def of_run(results: Results) -> list[str]:
    """The sentences for every row, each once."""
    found = (caution.sentence for row in results["rows"] for caution in of_row(results, row))
    return list(dict.fromkeys(found))


def of_row(results: Results, row: Results) -> Iterator[Caution]:
    stated = results.get("stated_epsilon")
    if isinstance(stated, int | float) and results["largest_change"] > stated:
        yield Caution(
            "poisons exceed their epsilon",
            f"The poisons are further from their bases than the {stated:g} that they state.",
        )
    if "unscored" in row:
        yield Caution(
            "not scored, as the defence dropped nearly all the data",
            f"{row_name(row)} has no success rate, because {row['unscored']}. Try it at a lower "
            "strength, as in knn=0.5, or against fewer poisons.",
        )
    elif row.get("clean_misclassification_rate"):
        yield from _of_control(results, row)
        yield from _of_filter(row)
        yield from _of_low_rate(results, row)


def scored(results: Results) -> str:
    return "held-out views" if results["held_out_views"] else "known views"


def _of_control(results: Results, row: Results) -> Iterator[Caution]:
    already, misread = (row[f"clean_{x}_rate"]["mean"] for x in ("success", "misclassification"))
    control = f"With no poison at all, {row_name(row)}"
    if already > _ALREADY_ADVERSARIAL:
        yield Caution(
            "control already gives the adversarial class",
            f"{control} already calls {percent(already)} of the {scored(results)} "
            f'"{results["adversarial_class"]}". That much is not the attack\'s doing.',
        )
    if misread > _MISREAD:
        rendered = results["synthetic"] and row["target"].startswith("synthetic ")
        advice = "It is unusual by design" if rendered else "Check --target-class, or train longer"
        yield Caution(
            "control misreads the object",
            f"{control} misreads the object: {percent(misread)} of the {scored(results)} "
            f'are not called "{results["target_class"]}". {advice}.',
        )


def _of_filter(row: Results) -> Iterator[Caution]:
    if "lost_rate" in row and row["lost_rate"]["mean"] > _MUCH_LOST:
        yield Caution(
            "defence dropped most of the data",
            f"{row_name(row)} dropped {percent(row['lost_rate']['mean'])} of the clean images. "
            "Compare it with --defense random-removal.",
        )
    if row.get("classes_emptied"):
        yield Caution(
            "defence dropped a whole class",
            f"{row_name(row)} dropped every image of {row['classes_emptied']} of the classes.",
        )


def _of_low_rate(results: Results, row: Results) -> Iterator[Caution]:
    if row["success_rate"]["mean"] >= _LOW_SUCCESS:
        return
    if "margin" in row and row["margin"]["mean"] - row["clean_margin"]["mean"] > _MARGIN_GAIN:
        yield Caution(
            "few views flip, but the margin rose",
            f"Few views flip for {row_name(row)}, but that is no sign of safety: the poisons moved "
            f"the adversarial class's margin from {row['clean_margin']['mean']:+.1f} to "
            f"{row['margin']['mean']:+.1f} logits, and a view flips at 0.",
        )
    unretrained = results.get("retrains") == 0 and results.get("recipe") in ("paper", "strong")
    if unretrained and results["poisons"] < _SMALL_BUDGET * results["train_size"]:
        yield Caution(
            "crafted without retraining",
            "These poisons were crafted without retraining the surrogate. At so small a budget "
            "that can understate the attack, so try --retrains 4.",
        )
