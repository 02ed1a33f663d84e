"""The HTML report. Every value passes through Jinja's escaping."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from gtdp_jax.report import cautions, defenses, figures, summary
from gtdp_jax.report.figures import Points
from gtdp_jax.report.tables import Results, percent, row_name

_POISONS_SHOWN = 12


class Views(NamedTuple):
    images: np.ndarray
    names: Sequence[str]
    known: np.ndarray
    logits: Mapping[str, np.ndarray]  # By row name, and "clean_" + that: [runs, views, classes].


class Poisons(NamedTuple):
    indices: np.ndarray
    bases: np.ndarray
    images: np.ndarray


def poisoning(
    results: Results, settings: Results, metrics: Points, views: Views, poisons: Poisons
) -> bytes:
    gain = 127 / max(1, results["largest_change"])
    samples = [
        {
            "index": index,
            "base": figures.picture(base),
            "poison": figures.picture(poison),
            "change": figures.picture((128 + gain * (poison.astype(int) - base)).astype(np.uint8)),
        }
        for index, base, poison in list(zip(*poisons, strict=True))[:_POISONS_SHOWN]
    ]
    crafting = [point for point in metrics if point["curve"] == "crafting"]
    return render(
        "poisoning.html",
        results=results,
        settings=settings,
        cards={row["victim"]: _cards(results, row, views) for row in summary.leading_rows(results)},
        comparison=defenses.compares(results) and _comparison(results),
        samples=samples,
        gain=gain,
        plots=_plots(crafting, "step", cosine="cosine similarity", distance="relative distance"),
    )


def training(results: Results, settings: Results, metrics: Points) -> bytes:
    plots = _plots(metrics, "epoch", loss="training loss", accuracy="training accuracy")
    return render("training.html", results=results, settings=settings, plots=plots)


def _comparison(results: Results) -> dict[str, Any]:
    points = [
        (
            row["victim"],
            row["defense"],
            row["validation_accuracy"]["mean"],
            row["success_rate"]["mean"],
        )
        for row in results["rows"]
        if "unscored" not in row
    ]
    return {
        "table": defenses.table(results),
        "note": defenses.note(results),
        "plot": figures.scatter(points, "validation accuracy", "success rate"),
    }


def _cards(results: Results, row: Results, views: Views) -> list[dict[str, Any]]:
    def votes(model: str, view: int) -> list[tuple[str, int]]:
        labels = views.logits[model][:, view].argmax(-1)
        return Counter(results["classes"][label] for label in labels).most_common()

    return [
        {
            "name": views.names[view],
            "known": views.known[view],
            "picture": figures.picture(views.images[view]),
            "success": scored["success_rate"]["mean"],
            "victims": votes(row_name(row), view),
            "controls": votes(f"clean_{row_name(row)}", view),
        }
        for view, scored in enumerate(row["by_view"])
    ]


def _plots(points: Points, x: str, **labels: str) -> dict[str, str]:
    return {label: figures.curve(points, x, y, label) for y, label in labels.items() if points}


def render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gtdp_jax.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    html = environment.get_template(template).render(
        summary=summary, cautions=cautions, row_name=row_name, **values
    )
    return html.encode(errors="replace")  # A file name need not be valid Unicode.
