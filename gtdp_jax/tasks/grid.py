"""From an experiment and a command's own flags to the trials to run."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gtdp_jax.errors import InputError
from gtdp_jax.runs import files
from gtdp_jax.tasks import experiments, flags
from gtdp_jax.tasks.experiments import Experiment, Flags
from gtdp_jax.tasks.fields import flag_name
from gtdp_jax.tasks.settings import Settings

MAX_TRIALS = 100_000

_OF_THE_GRID = (
    "task", "experiment", "seeds", "shard", "summary_only", "workdir", "distributed", "coordinator",
    "num_processes", "process_id",
)  # fmt: skip
# No part of a run's identity, which has digests of what they point at. Here they tell cells apart.
_POINTERS = ("target", "object", "subfolders", "weights", "victim_weights", "setup", "poisons")


@dataclass(frozen=True)
class Trial:
    settings: Settings
    axes: tuple[str, ...]  # The flags that its block of the grid sets.

    @property
    def name(self) -> str:
        """Of its folder. Experiments that ask for the same trial give it the same name."""
        return self._name(self.settings.record(incidental=False))

    @property
    def old_name(self) -> str:
        """Before 0.4.0, a default that was spelled out changed the name."""
        return self._name(self.settings.record_as_spelled(incidental=False))

    def _name(self, record: dict[str, Any]) -> str:
        recorded = self.settings.record(incidental=True)
        own = ("data_dir",) * (self.settings.dataset in ("folder", "npz"))
        pointers = {name: recorded.get(name) for name in _POINTERS + own}
        return f"{self.settings.task}-{files.fingerprint(record | pointers)[:12]}"

    @property
    def labels(self) -> dict[str, str]:
        """Every setting, as a table would show it."""
        names = (field.name for field in dataclasses.fields(self.settings))
        return {name: _label(getattr(self.settings, name)) for name in names}

    def __str__(self) -> str:
        return ", ".join(f"{name} {self.labels[name]}" for name in (*self.axes, "seed"))


def given(words: Sequence[str]) -> Flags:
    """The flags of a `reproduce` command that are for its trials."""
    several = flags.lists("gtdp") | flags.lists("upset")
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name = word[2:].replace("-", "_")
            values = found[name] = found.get(name, []) if name in several else []
        elif found:
            values.append(word)
        else:
            raise InputError(f"{word} follows no flag. Give it as --experiment {word}.")
    return {k: v for k, v in experiments.words(found).items() if k not in _OF_THE_GRID}


def cells(experiment: Experiment, own: Flags) -> list[Trial]:
    """Each cell's first trial. A flag of the command replaces the experiment's, or its axis.

    A flag is refused if it has no effect in any cell.
    """
    found: dict[str, Trial] = {}
    ignored: dict[str, str] = {}
    used: set[str] = set()
    common = experiments.words(experiment.flags)
    published = experiment is experiments.built_in().get(experiment.name)
    for cell in experiment.cells:
        merged = common | cell | own
        if (
            merged.get("preset") == ("demo",)
            and "dataset" not in own
            and "target_class" not in own
            and published
        ):
            merged.pop("target_class", None)  # The demo has classes of its own.
        for name in set(merged) & {*_OF_THE_GRID, "help", "version"} - {"task"}:
            raise InputError(f"{experiment.name} sets {name}, which only the command can. Move it.")
        words = [word for name, values in merged.items() for word in (flag_name(name), *values)]
        settings, idle = flags.parse_leniently(words)
        if settings.task not in ("gtdp", "evaluate", "train", "upset", "angri"):
            raise InputError(f"--task={settings.task} gives no figures for a grid to collect.")
        # What a paper's experiment sets for all its trials is a default, like a preset's.
        supplied = set(common) - {*cell, *own} if published else set()
        ignored |= {name: reason for name, reason in idle.items() if name not in supplied}
        used |= set(merged) - set(idle)
        chosen = tuple(name for name in settings.chosen if name not in {*supplied, *idle})
        trial = Trial(dataclasses.replace(settings, chosen=chosen), tuple(cell))
        found[trial.name] = trial
    for name in sorted(set(ignored) - used):
        raise InputError(f"{flag_name(name)} would change nothing: {ignored[name]}. Leave it out.")
    return list(found.values())


def trials(experiment: Experiment, own: Flags, seeds: int) -> list[Trial]:
    """Seed by seed, so that an unfinished grid is paired, and a shard shares its clean models."""
    firsts = cells(experiment, own)
    if len(firsts) * seeds > MAX_TRIALS:
        raise InputError(f"that is over {MAX_TRIALS:,} trials. Lower --seeds.")

    def later(first: Trial, number: int) -> Trial:
        values: dict[str, Any] = {"seed": first.settings.seed + number}
        if name := experiment.seed_flag:
            if not isinstance(getattr(first.settings, name, ""), int | None):
                raise InputError(f"seed_flag must name a flag that takes a number, not {name}.")
            values[name] = (getattr(first.settings, name) or 0) + number
        return Trial(dataclasses.replace(first.settings, **values), first.axes)

    every = (later(first, number) for number in range(seeds) for first in firsts)
    return list({trial.name: trial for trial in every}.values())


def shard(every: Sequence[Trial], text: str) -> Sequence[Trial]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard is I/N, with I from 0 to N - 1, such as 0/4. It is not {text}.")
    part, parts = int(match[1]), int(match[2])
    return every[part * len(every) // parts : (part + 1) * len(every) // parts]


def departures(experiment: Experiment, own: Flags) -> list[str]:
    """The command's flags that take the trials away from the experiment's own settings."""

    def identities(flags: Flags) -> set[str]:
        records = (t.settings.record(incidental=False) for t in cells(experiment, flags))
        return {files.fingerprint(record | {"seed": 0}) for record in records}

    def departs(name: str) -> bool:
        try:
            return "weights" in name or not identities(paths | {name: own[name]}) <= papers
        except InputError:  # It makes sense only with another of them.
            return True

    paths = {name: own[name] for name in ("setup",) if name in own}
    papers = identities(paths)
    return [" ".join([flag_name(name), *own[name]]) for name in own if departs(name)]


def _label(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_label, value))
    return "" if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)
