"""Many trials' results, as one row of estimates for each condition."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtdp_jax.report.tables import Results

Labels = Mapping[str, str]

# Each figure's heading. Those that end in % are fractions in a run's results.
METRICS = {
    "success_rate": "Success %",
    "clean_success_rate": "Control %",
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
    "success_rate", "clean_success_rate", "validation_accuracy", "clean_validation_accuracy", "tfr",
    "mr", "confidence", "fidelity_score",
)  # fmt: skip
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
    difference: (
        Estimate | None
    )  # In the first metric, from the first row that differs in `compare`.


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


def estimate(values: Sequence[float], groups: Sequence[str]) -> Estimate:
    """The mean, with a 95% interval in which the values of one group count as related.

    It is Student's interval on the jackknife that leaves out a group at a time, so one group alone
    has none.
    """
    from scipy.special import stdtrit

    x, names = np.array(values), np.array(groups)
    count, mean = len(set(groups)), float(x.mean())
    if count < 2:
        return Estimate(mean, None, len(x))
    without = np.array([x[names != name].mean() for name in np.unique(names)])
    half = float(stdtrit(count - 1, 0.975) * np.sqrt((count - 1) * without.var()))
    return Estimate(mean, (mean - half, mean + half), len(x))


def tabulate(
    outcomes: Sequence[Outcome],
    by: Sequence[str],
    metrics: Sequence[str] = (),
    compare: Sequence[str] = (),
    breakdown: str = "",
    published: Sequence[Labels] = (),
) -> Table:
    """Trials that agree in `by` are pooled. Those of one trial's results never are."""
    points = [p for n, outcome in enumerate(outcomes) for p in _points(n, outcome, breakdown)]
    per_trial = [list(group) for _, group in itertools.groupby(points, lambda p: p.trial)]
    inner = [
        name
        for name in ("victim", "defense", "goal", *BREAKDOWNS)
        if any(len({p.labels.get(name) for p in group}) > 1 for group in per_trial)
    ]
    by = list(dict.fromkeys([*by, *compare, *inner]))
    metrics = [m for m in metrics or _USUAL if not points or any(m in p.values for p in points)]

    members: dict[tuple[str, ...], list[_Point]] = defaultdict(list)
    for point in points:
        members[tuple(point.labels.get(name, "") for name in by)].append(point)
    missing = [outcome.labels for outcome in outcomes if not outcome.results]

    def could_join(labels: Labels, key: tuple[str, ...]) -> bool:
        mine = zip(by, key, strict=True)
        return all(name in inner or labels.get(name, value) == value for name, value in mine)

    for labels in missing:
        if not any(could_join(labels, key) for key in members):
            members[tuple(labels.get(name, "") for name in by)] = []

    rows, firsts = [], {}  # type: ignore[var-annotated]
    for key, group in members.items():
        others = tuple(value for name, value in zip(by, key, strict=True) if name not in compare)
        first = firsts.setdefault(others, group)
        finished = len({point.trial for point in group})
        labels = dict(zip(by, key, strict=True))
        rows.append(
            Row(
                labels,
                finished + sum(could_join(other, key) for other in missing),
                finished,
                len({point.group for point in group}),
                {m: e for m in metrics if (e := _estimate(group, m))},
                _published(published, {**(group[0].labels if group else {}), **labels}),
                _difference(group, first, metrics[0]) if metrics and first is not group else None,
            )
        )
    return Table(by, metrics, compare, rows)


def _points(trial: int, outcome: Outcome, breakdown: str) -> Iterator[_Point]:
    results, seed = outcome.results, outcome.labels["seed"]
    for row in results["rows"] if results else ():
        labels = {**outcome.labels, "victim": row.get("victim", row.get("model"))}
        if "defense" in row:
            labels |= {"defense": row["defense"], "defense_family": row["defense"].split("=")[0]}
        if "generator" in row:
            labels["goal"] = row["generator"].partition("-")[2]
        group = row.get("target", seed)
        for part, values in _parts(row, outcome, breakdown):
            found = {
                m: v["mean"] if isinstance(v, dict) else v
                for m, v in values.items()
                if m in METRICS
            }
            shown = {m: v * (100 if METRICS[m].endswith("%") else 1) for m, v in found.items()}
            yield _Point(trial, labels | {breakdown: part}, group, (group, seed), shown)


def _parts(row: Results, outcome: Outcome, breakdown: str) -> Iterator[tuple[str, Results]]:
    if breakdown == "views":
        views = np.array([view["success_rate"]["mean"] for view in row.get("by_view", ())])
        arcs = np.arange(len(views)) * _ARCS // max(1, len(views))
        for arc in np.unique(arcs):
            yield f"{(arc + 0.5) / _ARCS:g}", {"success_rate": views[arcs == arc].mean()}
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
    found = estimate([point.values[metric] for point in having], [point.group for point in having])
    if found.interval and METRICS[metric].endswith("%"):
        return found._replace(interval=(max(0, found.interval[0]), min(100, found.interval[1])))
    return found


def _difference(points: Sequence[_Point], first: Sequence[_Point], metric: str) -> Estimate | None:
    """Over the seeds and objects that both have finished."""

    def by_pair(group: Sequence[_Point]) -> dict[tuple[str, ...], Any]:
        values = defaultdict(list)
        for point in (point for point in group if metric in point.values):
            values[point.pair].append(point.values[metric])
        return {pair: np.mean(found) for pair, found in values.items()}

    ours, theirs = by_pair(points), by_pair(first)
    pairs = [pair for pair in ours if pair in theirs]
    return estimate([ours[p] - theirs[p] for p in pairs], [p[0] for p in pairs]) if pairs else None


def _published(figures: Sequence[Labels], labels: Labels) -> dict[str, float]:
    for figure in figures:
        if all(labels.get(name) == value for name, value in figure.items() if name not in METRICS):
            return {m: float(value) for m, value in figure.items() if m in METRICS and value != "-"}
    return {}
