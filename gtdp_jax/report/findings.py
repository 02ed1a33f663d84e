"""Many trials' results, as one row of estimates for each condition."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtdp_jax import intervals
from gtdp_jax.report import cautions
from gtdp_jax.report.tables import Results

Labels = Mapping[str, str]

# Each figure's heading. Those that end in % are fractions in a run's results.
METRICS = {
    "success_rate": "Success %",
    "clean_success_rate": "Control %",
    "margin": "Margin",
    "clean_margin": "Control's margin",
    "share_of_class": "Poisons' share of class %",
    "known_success_rate": "Known views %",
    "misclassification_rate": "Misread %",
    "collateral_rate": "Others of its class %",
    "validation_accuracy": "Accuracy %",
    "clean_validation_accuracy": "Control's accuracy %",
    "caught_rate": "Poisons caught %",
    "lost_rate": "Clean images lost %",
    "cosine": "Cosine similarity",
    "distance": "Relative distance",
    "tfr": "TFR %",
    "mr": "MR %",
    "confidence": "C",
    "fidelity_score": "FS",
    "clean_accuracy": "Clean accuracy %",
}
BREAKDOWNS = ("views", "condition", "step", "steered_to")
# What a table can go by, beside the flags.
LABELS = ("victim", "defense_family", "goal", *BREAKDOWNS)

_USUAL = (
    "success_rate", "clean_success_rate", "margin", "clean_margin", "validation_accuracy",
    "clean_validation_accuracy", "tfr", "mr", "confidence", "fidelity_score",
)  # fmt: skip
# A success rate alone can mislead, so a table that has one has these too.
_BESIDE_SUCCESS = ("clean_success_rate", "margin", "clean_margin", "share_of_class")
_BOUNDS: dict[str, intervals.Interval] = {"cosine": (-1, 1), "confidence": (0, 1)}
_ARCS, _CURVE_POINTS = 10, 25


class Outcome(NamedTuple):
    """A trial. It has `results` if it finished, and an `error` if its last attempt failed."""

    name: str
    labels: Labels
    results: Results | None
    curve: Sequence[Results]
    error: str | None


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float] | None
    n: int


class Row(NamedTuple):
    labels: Labels
    planned: int  # Trials, finished or not.
    finished: int
    objects: int
    estimates: Mapping[str, Estimate]
    published: Mapping[str, float]
    # In the first metric, from the first row that differs in `compare`.
    difference: Estimate | None
    cautions: Mapping[str, int]  # How many of the trials each applies to.


class Table(NamedTuple):
    by: Sequence[str]
    metrics: Sequence[str]
    compare: Sequence[str]
    rows: Sequence[Row]


class _Point(NamedTuple):
    trial: int
    labels: Labels
    group: str  # Its object, or where there is none, its seed.
    pair: tuple[str, ...]  # What it shares with its counterparts in other rows.
    values: Mapping[str, float]
    cautions: Sequence[str]


def estimate(
    values: Sequence[float],
    objects: Sequence[str],
    seeds: Sequence[str],
    bounds: intervals.Interval | None,
) -> Estimate:
    """The mean, with a 95% interval in which the trials on one object count as related.

    The interval is that of the objects' means. With one object it is that of the seeds' means, and
    then holds for that object alone.
    """
    x, groups = np.array(values), np.array(objects if len(set(objects)) > 1 else seeds)
    interval = intervals.of_mean([x[groups == name].mean() for name in np.unique(groups)], bounds)
    mean = float(x.mean())  # Objects that were drawn more often count for more in it.
    return Estimate(mean, interval and (min(interval[0], mean), max(interval[1], mean)), len(x))


def tabulate(
    outcomes: Sequence[Outcome],
    by: Sequence[str],
    metrics: Sequence[str] = (),
    compare: Sequence[str] = (),
    breakdown: str = "",
    published: Sequence[Labels] = (),
) -> Table:
    """Trials that agree in `by` are pooled. Those of one trial's results never are.

    The rows come in the order of the plan, whichever trials have finished. So a difference is
    always from the same row.
    """
    points = [p for n, outcome in enumerate(outcomes) for p in _points(n, outcome, breakdown)]
    per_trial = {n: list(group) for n, group in itertools.groupby(points, lambda p: p.trial)}
    inner = [
        name
        for name in ("victim", "defense", "goal", *BREAKDOWNS)
        if any(len({p.labels.get(name) for p in group}) > 1 for group in per_trial.values())
    ]
    by = list(dict.fromkeys([*by, *compare, *inner]))
    metrics = list(metrics or _USUAL)
    metrics += _BESIDE_SUCCESS if "success_rate" in metrics else ()
    metrics = [
        m for m in dict.fromkeys(metrics) if not points or any(m in p.values for p in points)
    ]

    # What only a trial's results can say, an unfinished trial is expected to share with the rest.
    outer = [name for name in by if name not in (*inner, *LABELS)]
    cells: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, outcome in enumerate(outcomes):
        cells[tuple(outcome.labels.get(name, "") for name in outer)].append(number)

    rows, firsts = [], {}  # type: ignore[var-annotated]
    for cell, numbers in cells.items():
        own = [point for number in numbers for point in per_trial.get(number, ())]
        members: dict[tuple[str, ...], list[_Point]] = {}
        for labels in [point.labels for point in own or points] or [{}]:
            labels = labels if own else {**labels, **dict(zip(outer, cell, strict=True))}
            members.setdefault(tuple(labels.get(name, "") for name in by), [])
        for point in own:
            members[tuple(point.labels.get(name, "") for name in by)].append(point)
        missing = sum(not outcomes[number].results for number in numbers)
        for key, group in members.items():
            labels = dict(zip(by, key, strict=True))
            others = tuple(value for name, value in labels.items() if name not in compare)
            first, finished = firsts.setdefault(others, group), len({p.trial for p in group})
            raised = {(point.trial, label) for point in group for label in point.cautions}
            rows.append(
                Row(
                    labels,
                    finished + missing,
                    finished,
                    len({point.group for point in group}),
                    {m: e for m in metrics if (e := _estimate(group, m))},
                    _published(published, {**(group[0].labels if group else {}), **labels}),
                    _difference(group, first, metrics[0])
                    if metrics and first is not group
                    else None,
                    Counter(label for _, label in sorted(raised)),
                )
            )
    return Table(by, metrics, compare, rows)


def _points(trial: int, outcome: Outcome, breakdown: str) -> Iterator[_Point]:
    results, seed = outcome.results, outcome.labels["seed"]
    if not results:
        return
    for row in results["rows"]:
        raised = [caution.label for caution in cautions.of_row(results, row)]
        labels = {**outcome.labels, "victim": row.get("victim", row.get("model"))}
        if "defense" in row:
            labels |= {"defense": row["defense"], "defense_family": row["defense"].split("=")[0]}
        if "generator" in row:
            labels["goal"] = row["generator"].partition("-")[2]
        group = row.get("target", seed)
        for part, values in _parts(row, outcome, breakdown):
            found = {
                m: v["mean"] if isinstance(v, dict) else v
                for m, v in {"share_of_class": results.get("share_of_class"), **values}.items()
                if m in METRICS and v is not None
            }
            shown = {m: v * (100 if METRICS[m].endswith("%") else 1) for m, v in found.items()}
            yield _Point(trial, labels | {breakdown: part}, group, (group, seed), shown, raised)


def _parts(row: Results, outcome: Outcome, breakdown: str) -> Iterator[tuple[str, Results]]:
    if breakdown == "views":
        views = row.get("by_view", ())
        arcs = np.arange(len(views)) * _ARCS // max(1, len(views))
        for arc in np.unique(arcs):
            some = list(itertools.compress(views, arcs == arc))
            names = [name for name in some[0] if name in METRICS]
            means = {name: np.mean([view[name]["mean"] for view in some]) for name in names}
            yield f"{(arc + 0.5) / _ARCS:g}", means
    elif breakdown == "step":
        points = [point for point in outcome.curve if point["curve"] == "crafting"]
        for place in range(0, len(points), max(1, len(points) // _CURVE_POINTS)):
            yield str(place), points[place]
    elif breakdown == "steered_to":
        assert outcome.results is not None
        rates = zip(outcome.results["classes"], row.get("tfr_by_target", ()), strict=False)
        yield from ((name, {"tfr": rate}) for name, rate in rates if rate is not None)
    else:
        yield "all", row
        for name, groups in row.get("by_condition", {}).items() if breakdown else ():
            yield from ((f"{name} {group['group']}", group) for group in groups)


def _estimate(points: Sequence[_Point], metric: str) -> Estimate | None:
    having = [point for point in points if metric in point.values]
    if not having:
        return None
    objects, seeds = zip(*(point.pair for point in having), strict=True)
    return estimate([point.values[metric] for point in having], objects, seeds, _bounds(metric))


def _bounds(metric: str) -> intervals.Interval | None:
    return (0, 100) if METRICS[metric].endswith("%") else _BOUNDS.get(metric)


def _difference(points: Sequence[_Point], first: Sequence[_Point], metric: str) -> Estimate | None:
    """Over the seeds and objects that both have finished."""

    def by_pair(group: Sequence[_Point]) -> dict[tuple[str, ...], Any]:
        values = defaultdict(list)
        for point in (point for point in group if metric in point.values):
            values[point.pair].append(point.values[metric])
        return {pair: np.mean(found) for pair, found in values.items()}

    ours, theirs = by_pair(points), by_pair(first)
    pairs = [pair for pair in ours if pair in theirs]
    if not pairs:
        return None
    bounds, (objects, seeds) = _bounds(metric), zip(*pairs, strict=True)
    widest = bounds and (bounds[0] - bounds[1], bounds[1] - bounds[0])
    return estimate([ours[pair] - theirs[pair] for pair in pairs], objects, seeds, widest)


def _published(figures: Sequence[Labels], labels: Labels) -> dict[str, float]:
    for figure in figures:
        if all(labels.get(name) == value for name, value in figure.items() if name not in METRICS):
            return {m: float(value) for m, value in figure.items() if m in METRICS and value != "-"}
    return {}
