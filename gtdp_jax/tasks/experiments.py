"""An experiment as data: the papers' own, and a user's TOML file of the same form."""

import dataclasses
import difflib
import functools
import itertools
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from gtdp_jax.errors import InputError
from gtdp_jax.report.findings import BREAKDOWNS, METRICS

Flags = dict[str, tuple[str, ...]]  # Each flag's words, under its name with underscores.

MAX_BYTES, MAX_CELLS = 10**6, 2000


@dataclass(frozen=True)
class Experiment:
    """The keys of its file, which docs/experiments.md describes."""

    name: str
    title: str = ""
    seeds: int = 1
    flags: dict[str, Any] = field(default_factory=dict)
    grid: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    seed_flag: str = ""
    by: list[str] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)
    compare: list[str] = field(default_factory=list)
    breakdown: str = ""
    plots: list[dict[str, Any]] = field(default_factory=list)
    pictures: str = ""
    published: str = ""
    objects: str = ""
    least_train_size: int = 0
    note: str = ""

    @property
    def cells(self) -> list[Flags]:
        """Every combination of each block's values."""
        cells = []
        for block in self.grid:
            axes = [values if isinstance(values, list) else [values] for values in block.values()]
            cells += [words(dict(zip(block, c, strict=True))) for c in itertools.product(*axes)]
        return cells

    @property
    def figures(self) -> list[dict[str, str]]:
        """The rows of `published`, under its first line's headings."""
        lines = [line.split() for line in self.published.splitlines() if line.strip()]
        return [dict(zip(lines[0], line, strict=True)) for line in lines[1:]]


def words(values: Mapping[str, Any]) -> Flags:
    def word(value: Any) -> str:
        if not isinstance(value, str | int | float):
            raise ValueError(f"{value} is not a flag's value")
        return ("on" if value else "off") if isinstance(value, bool) else str(value)

    return {
        name.lstrip("-").replace("-", "_"): tuple(map(word, v if isinstance(v, list) else [v]))
        for name, v in values.items()
    }


@functools.cache
def built_in() -> dict[str, Experiment]:
    """An entry starts from those that it is `like`. A name with an underscore serves only that."""

    def merge(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        return old | new | {"flags": old.get("flags", {}) | new.get("flags", {})}

    entries: dict[str, dict[str, Any]] = {}
    for paper in "gtdp", "upset_angri":
        file = resources.files("gtdp_jax") / "experiments" / f"{paper}.toml"
        for name, entry in tomllib.loads(file.read_text("utf-8")).items():
            like = entry.pop("like", [])
            layers = [entries[other] for other in ([like] if isinstance(like, str) else like)]
            entries[name] = functools.reduce(merge, [*layers, entry], {})
    return {name: _checked(name, entry) for name, entry in entries.items() if name[0] != "_"}


def load(name: str) -> Experiment:
    if name in built_in():
        return built_in()[name]
    path = Path(name).expanduser()
    if not path.is_file():
        close = difflib.get_close_matches(name, built_in(), 1)
        raise InputError(
            f"--experiment {name} is neither an experiment nor a file. "
            + (f"Is it {close[0]}? " if close else "")
            + "--task=reproduce alone lists them."
        )
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES:,} bytes")
        entry = tomllib.loads(path.read_text("utf-8-sig"))
        if not entry:
            raise ValueError("it is empty")
        return _checked(path.stem, entry)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read {path} as an experiment ({error}). It must be TOML, in UTF-8."
        ) from error


def _checked(name: str, entry: dict[str, Any]) -> Experiment:
    for key in {"grid", "compare", "by", "metrics"} & set(entry):
        entry = entry if isinstance(entry[key], list) else entry | {key: [entry[key]]}
    usual = dataclasses.asdict(Experiment(name))
    for key, value in entry.items():
        if key not in usual or key == "name":
            raise ValueError(f"{key} is not a key; flags go under [flags] or [grid]")
        inside = dict if key in ("grid", "plots") else str
        wrong_item = isinstance(value, list) and not all(isinstance(x, inside) for x in value)
        if type(value) is not type(usual[key]) or wrong_item:
            raise ValueError(f"{key} cannot be {value!r}")
    experiment = Experiment(name, **entry)
    sizes = [[len(v) for v in block.values() if isinstance(v, list)] for block in experiment.grid]
    counts = list(map(math.prod, sizes))
    if 0 in counts or not 0 < sum(counts) <= MAX_CELLS or experiment.seeds < 1:
        raise ValueError(f"it needs a seed, and from 1 to {MAX_CELLS:,} cells")
    choices = {
        "metrics": (experiment.metrics, METRICS),
        "breakdown": ([experiment.breakdown], ("", *BREAKDOWNS)),
        "pictures": ([experiment.pictures], ("", "perturbed", "residuals")),
        "a plot's y": ([str(plot.get("y")) for plot in experiment.plots], METRICS),
    }
    for key, (given, known) in choices.items():
        for unknown in set(given) - set(known):
            raise ValueError(f"{key} is one of {', '.join(filter(None, known))}, not {unknown}")
    for plot in experiment.plots:
        if not isinstance(plot.get("x"), str) or not set(plot) <= {"x", "y", "rows"}:
            raise ValueError("a plot has an x and a y, and if it is a heat map, rows")
    for figure in experiment.figures:
        list(map(float, (v for k, v in figure.items() if k in METRICS and v != "-")))
    _ = experiment.cells, words(experiment.flags)
    return experiment
