"""A grid's table, for the terminal and as JSON, Markdown, CSV, LaTeX and a page."""

import contextlib
import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtdp_jax.report import figures, tables
from gtdp_jax.report.findings import METRICS, Estimate, Outcome, Row, Table
from gtdp_jax.report.page import render

_FAILURES_SHOWN = _NOTES_SHOWN = 10


class Summary(NamedTuple):
    name: str
    title: str
    standing: Sequence[str]  # What the figures are, and are not.
    table: Table
    outcomes: Sequence[Outcome]
    plots: Sequence[Mapping[str, str]]
    pictures: Mapping[str, np.ndarray]
    finished: Sequence[str]  # The folders of the trials that are in the table.


def text(summary: Summary) -> str:
    return "\n\n".join([summary.title, tables.aligned(_lines(summary.table)), *_notes(summary)])


def documents(summary: Summary) -> Iterator[bytes]:
    """JSON, Markdown, CSV, LaTeX and HTML."""
    parts = summary.title, _lines(summary.table), _notes(summary)
    records = list(_records(summary))
    failures = {outcome.name: outcome.error for outcome in summary.outcomes if outcome.error}
    whole = {"experiment": summary.name, "notes": parts[2], "rows": records, "failures": failures}
    whole["finished"] = list(summary.finished)
    for content in (
        json.dumps(whole, indent=2),
        tables.markdown(*parts),
        _csv(records),
        tables.latex(*parts),
    ):
        yield content.encode(errors="replace")
    yield render(
        "grid.html",
        results={"synthetic": any(o.results and o.results["synthetic"] for o in summary.outcomes)},
        heading=summary.title,
        table=parts[1],
        notes=parts[2],
        plots={f"{p['y']} by {p['x']}": _plot(summary.table, p) for p in summary.plots},
        pictures={name: figures.picture(sheet) for name, sheet in summary.pictures.items()},
    )


def _notes(summary: Summary) -> list[str]:
    outcomes, notes = summary.outcomes, list(summary.standing)
    failed = [outcome for outcome in outcomes if outcome.error]
    waiting = sum(not outcome.results for outcome in outcomes) - len(failed)
    if failed or waiting:
        notes.append(
            f"Of {len(outcomes)} trials, {len(failed)} failed and {waiting} have not finished. "
            "They are in no mean, and the same command runs them."
        )
    notes += [f"Failed: {outcome.name}: {outcome.error}" for outcome in failed[:_FAILURES_SHOWN]]
    of_trials = (note for o in outcomes if o.results for note in o.results["notes"])
    notes += list(dict.fromkeys(of_trials))[:_NOTES_SHOWN]
    if "margin" in summary.table.metrics:
        notes.append(
            "The margin is the adversarial class's logit minus the highest other. Views flip at 0."
        )
    compared = " or ".join(summary.table.compare)
    paired = f" Differences are from the first row with another {compared}, on paired seeds."
    return [
        *notes,
        "n counts trials. A 95% interval treats trials on one object as related. With one object "
        "it is over the seeds, and holds for that object alone."
        + (paired if summary.table.compare else ""),
    ]


def _lines(table: Table) -> list[list[str]]:
    def number(metric: str, value: float | None, sign: str = "") -> str:
        return "" if value is None else f"{value:{sign}.{1 if '%' in METRICS[metric] else 2}f}"

    def interval(metric: str, found: Estimate | None) -> str:
        return " to ".join(number(metric, end) for end in (found and found.interval) or ())

    def cells(row: Row) -> Iterator[tuple[str, str]]:
        yield from ((name.replace("_", " "), value) for name, value in row.labels.items())
        yield "n", str(row.finished) + (f" of {row.planned}" if row.finished < row.planned else "")
        for metric in table.metrics:
            found = row.estimates.get(metric)
            yield METRICS[metric], number(metric, found.mean if found else None)
            if metric == table.metrics[0]:
                yield "95% interval", interval(metric, found)
            if any(metric in other.published for other in table.rows):
                yield "Paper", f"{row.published[metric]:g}" if metric in row.published else ""
            if metric == table.metrics[0] and table.compare:
                change = row.difference
                yield "Difference", number(metric, change.mean if change else None, "+")
                yield "95% interval", interval(metric, change)
        if any(other.cautions for other in table.rows):
            yield "Cautions", _cautions(row)

    rows = [list(cells(row)) for row in table.rows]
    return [[heading for heading, _ in rows[0]], *([value for _, value in row] for row in rows)]


def _cautions(row: Row) -> str:
    return "; ".join(
        f"{label} ({count} of {row.finished})" for label, count in row.cautions.items()
    )


def _records(summary: Summary) -> Iterator[dict[str, Any]]:
    def spelled(name: str, found: Estimate | None) -> dict[str, float | None]:
        low, high = (found and found.interval) or (None, None)
        return {name: found.mean if found else None, f"{name}_low": low, f"{name}_high": high}

    for row in summary.table.rows:
        record: dict[str, Any] = {**row.labels, "n": row.finished, "planned": row.planned}
        record["objects"] = row.objects
        for metric in summary.table.metrics:
            record |= spelled(metric, row.estimates.get(metric))
            record[f"{metric}_paper"] = row.published.get(metric)
        if summary.table.compare:
            record |= spelled("difference", row.difference)
            record["pairs"] = row.difference.n if row.difference else 0
        yield record | {"cautions": _cautions(row), "standing": summary.standing[0]}


def _csv(records: Sequence[Mapping[str, Any]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for line in list(records[0]), *(list(record.values()) for record in records):
        writer.writerow([tables.inert(cell) if isinstance(cell, str) else cell for cell in line])
    return buffer.getvalue()


def _plot(table: Table, plot: Mapping[str, str]) -> str:
    """y against a label or another figure, with a line for each value of the other labels."""
    x, y = plot["x"], plot["y"]
    rows = [
        row for row in table.rows if y in row.estimates and x in {**row.labels, **row.estimates}
    ]
    if rows and "rows" in plot:
        across = plot["rows"]
        cells = {(r.labels.get(x, ""), r.labels.get(across, "")): r.estimates[y].mean for r in rows}
        return figures.heatmap(cells, x, across, METRICS[y])
    # Against another figure, a line runs through the last label's values.
    along = x if x in table.by or not table.by else table.by[-1]
    places: list[Any] = [r.labels[x] if x in table.by else r.estimates[x].mean for r in rows]
    with contextlib.suppress(ValueError):
        places = list(map(float, places))
    lines = defaultdict(list)
    for place, row in zip(places, rows, strict=True):
        name = ", ".join(value for label, value in row.labels.items() if label != along)
        lines[name].append((place, *row.estimates[y][:2]))
    if places and isinstance(places[0], float):
        for points in lines.values():
            points.sort(key=lambda point: point[0])
    return figures.bands(lines, METRICS.get(x, x), METRICS[y])
