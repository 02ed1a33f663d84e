"""--task=reproduce: run a grid's trials through the other tasks, and write its table."""

import contextlib
import dataclasses
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import filelock
import jax
from etils import epath

from gtdp_jax import hosts, tasks
from gtdp_jax.errors import InputError, RunError
from gtdp_jax.report import findings, tables
from gtdp_jax.report import grid as report
from gtdp_jax.runs import files
from gtdp_jax.runs.folder import Run, current
from gtdp_jax.tasks import case, costs, experiments, grid
from gtdp_jax.tasks.experiments import Experiment
from gtdp_jax.tasks.fields import flag_name
from gtdp_jax.tasks.progress import say
from gtdp_jax.tasks.settings import GtdpSettings, ReproduceSettings

_SUFFIXES = (".json", ".md", ".csv", ".tex", ".html")


def run(settings: ReproduceSettings) -> None:
    own = grid.given(settings.words)
    if settings.experiment is None:
        for name in sorted(set(own).union(settings.chosen) - {"task", "cache_dir"}):
            raise InputError(
                f"{flag_name(name)} needs --experiment. Without flags, they are listed."
            )
        print(_catalogue())
        return
    experiment = experiments.load(settings.experiment)
    every = grid.trials(experiment, own, settings.seeds or experiment.seeds)
    chosen = () if settings.summary_only else grid.shard(every, settings.shard)
    _check(experiment, every, own)
    folder = epath.Path(settings.workdir or _default_folder(experiment, every[0]))
    _claim(folder, experiment.name)

    errors = []
    for number, trial in enumerate(chosen, 1):
        say(f"Trial {number} of {len(chosen)}: {trial}")
        errors += [error] if (error := _attempt(trial, folder)) else []

    with hosts.entered(_locked(folder)):  # Shards that end together take turns.
        summary = _summary(experiment, every, own, folder)
        written = _write(summary, folder)
    if errors and len(errors) == len(chosen) and all(isinstance(e, InputError) for e in errors):
        raise errors[0]
    where = "Tables and page:" if written else "The earlier tables were left as they are:"
    print(f"{report.text(summary)}\n\n{where} {folder / experiment.name}.*")
    if errors:
        raise RunError(
            f"{len(errors)} of {len(chosen)} trials failed. The same command tries again."
        )


def _default_folder(experiment: Experiment, first: grid.Trial) -> epath.Path:
    old, new = (
        epath.Path(f"runs/{experiment.name}-{n[-10:]}") for n in (first.old_name, first.name)
    )
    return old if files.is_whole(old) else new


def _place(trial: grid.Trial, folder: epath.Path) -> epath.Path:
    old, new = (folder / "trials" / name for name in (trial.old_name, trial.name))
    return old if old.name != new.name and files.is_whole(old) else new


def _write(summary: report.Summary, folder: epath.Path) -> bool:
    """Writes the tables, unless they are empty and would replace some that are not.

    Tables that cover a trial which the new ones lack are first copied to a folder of their own.
    """
    earlier = files.sound_json(folder / f"{summary.name}.json") or {}
    counted = sum(row["n"] for row in earlier.get("rows", ()))
    if counted and not summary.finished:
        return False
    if counted and not set(earlier.get("finished", [None])) <= set(summary.finished):
        kept = folder / "earlier-tables" / files.fingerprint(earlier)[:10]
        for name in set(files.names(folder)) & {summary.name + suffix for suffix in _SUFFIXES}:
            files.copy(folder / name, kept / name)
        say(f"The earlier tables covered other trials, and are kept in {kept}")
    for suffix, content in zip(_SUFFIXES, report.documents(summary), strict=True):
        files.write_bytes(folder / f"{summary.name}{suffix}", content)
    return True


def _catalogue() -> str:
    lines = [("--experiment", "Is", "Trials", "Trainings", "PFLOP", "GPU hours")]
    for name, experiment in experiments.built_in().items():
        setup: experiments.Flags = {"setup": ("unread",)} if experiment.seed_flag else {}
        every = grid.trials(experiment, setup, experiment.seeds)
        trainings, work = costs.of([trial.settings for trial in every])
        numbers = f"{len(every):,}", f"{trainings:,}", f"{work:,.1f}"
        hours = work / costs.PETAFLOP_PER_HOUR
        lines.append(
            (name, experiment.title, *numbers, f"{hours:.0f}" if hours >= 1 else "under 1")
        )
    return (
        f"{tables.aligned(lines)}\n\nAt the papers' size. The hours are projections for one H200, "
        "from ResNet-18's speed; narrow models take longer. For a small run, add --preset "
        "cifar10-small --model small."
    )


def _check(experiment: Experiment, every: Sequence[grid.Trial], own: experiments.Flags) -> None:
    if not experiment.flags and not any(experiment.grid) and set(own) <= {"cache_dir"}:
        raise InputError(
            f"{experiment.name} sets no flag under [flags] or [grid], so it would only run the "
            "demo. Add the settings of its trials."
        )
    for trial in every:
        if isinstance(trial.settings, GtdpSettings) and trial.settings.setup is None:
            case.require_target(trial.settings)
    known = {*findings.LABELS, *findings.METRICS}.union(*(trial.labels for trial in every))
    used = {*experiment.by, *experiment.compare}.union(*(p.values() for p in experiment.plots))
    for unknown in used.union(*experiment.figures) - known:
        raise InputError(f"{experiment.name} names {unknown}, which is no flag or figure. Mend it.")


@hosts.once
def _claim(folder: epath.Path, name: str) -> None:
    """A grid's files are written anew each time, so they must not be someone else's."""
    record, opening = folder / f"{name}.json", json.dumps({"experiment": name}, indent=2)[:-2]
    # It may have been cut short, and is then known by what is left and by the trials beside it.
    if files.is_whole(record) and files.is_whole(folder / "trials"):
        if opening.encode().startswith(files.read_bytes(record)[: len(opening)]):
            return
    elif (
        isinstance(content := files.sound_json(record), dict) and content.get("experiment") == name
    ):
        return
    taken = {name + suffix + partial for suffix in _SUFFIXES for partial in ("", files.PARTIAL)}
    taken -= {f"{name}.json{files.PARTIAL}"} if files.is_whole(folder / "trials") else set()
    if (not files.in_bucket(folder) and folder.is_file()) or taken & set(files.entries(folder)):
        raise InputError(f"{folder} holds other work named {name}. Give another --workdir.")


@contextlib.contextmanager
def _locked(folder: epath.Path) -> Iterator[None]:
    lock = folder / ".tables.lock"
    with contextlib.nullcontext() if files.in_bucket(folder) else filelock.FileLock(lock):
        yield


def _attempt(trial: grid.Trial, folder: epath.Path) -> Exception | None:
    """Runs or resumes a trial. A finished one is only checked against its data."""
    failure = folder / "failures" / f"{trial.name}.json"
    try:
        hosts.agree({"trial": str(trial)})
        with contextlib.redirect_stdout(io.StringIO()):
            place = _place(trial, folder)
            tasks.run(dataclasses.replace(trial.settings, workdir=place, versioned=True))
    except Exception as error:
        if jax.process_count() > 1:  # The others may be anywhere in the trial.
            raise
        cause = str(error).partition("\n")[0][:300] or type(error).__name__
        say(f"It failed: {cause}")
        files.write_json(failure, cause)
        return error.with_traceback(None)  # Its frames hold the trial's data.
    files.remove(failure)
    return None


def _summary(
    experiment: Experiment, every: Sequence[grid.Trial], own: experiments.Flags, folder: epath.Path
) -> report.Summary:
    outcomes = []
    finished: list[str] = []
    pictures: dict[str, Any] = {}
    for trial in every:
        run, failure = (
            Run(current(_place(trial, folder))),
            folder / "failures" / f"{trial.name}.json",
        )
        error = (files.sound_json(failure) or "cause unknown") if files.is_whole(failure) else None
        results = None if error else run.results()
        finished += [run.path.name] if results else []
        curve = run.metrics() if results and experiment.breakdown == "step" else []
        outcomes.append(findings.Outcome(str(trial), trial.labels, results, curve, error))
        shown = results and experiment.pictures and trial.settings.seed == every[0].settings.seed
        if shown and files.is_sound(run.path / "pictures.npz"):
            for key, sheet in files.read_arrays(run.path / "pictures.npz").items():
                generator, _, kind = key.partition("/")
                pictures |= {f"{trial}, {generator}": sheet} if kind == experiment.pictures else {}
    axes = list(dict.fromkeys(axis for trial in every for axis in trial.axes))
    table = findings.tabulate(
        outcomes,
        by=experiment.by or axes,
        metrics=experiment.metrics,
        compare=experiment.compare,
        breakdown=experiment.breakdown,
        published=experiment.figures,
    )
    standing = _standing(experiment, own, outcomes)
    title = experiment.title or experiment.name
    notes = [note for note in (standing, experiment.note) if note]
    return report.Summary(
        experiment.name, title, notes, table, outcomes, experiment.plots, pictures, finished
    )


def _standing(
    experiment: Experiment, own: experiments.Flags, outcomes: Sequence[findings.Outcome]
) -> str:
    """Whether a paper's experiment was run as in the paper."""
    if experiment is not experiments.built_in().get(experiment.name):
        return "Your own grid, not a paper's experiment."
    finished = [outcome.results for outcome in outcomes if outcome.results]
    objects = {row["target"] for results in finished for row in results["rows"] if "target" in row}
    changed = grid.departures(experiment, own)
    seeds = len({outcome.labels["seed"] for outcome in outcomes})
    reasons: dict[str, Any] = {
        f"a small or changed run ({', '.join(changed)})": changed,
        "synthetic data": any(results["synthetic"] for results in finished),
        "stand-ins for the paper's objects": not all(
            re.fullmatch(experiment.objects, name) for name in objects
        ),
        "a stand-in for the paper's training set": any(
            results.get("train_size", 0) < experiment.least_train_size for results in finished
        ),
        f"{seeds} of its {experiment.seeds} seeds": seeds < experiment.seeds,
        "unfinished": len(finished) < len(outcomes),
    }
    found = [reason for reason, holds in reasons.items() if holds]
    return f"Not a reproduction: {'; '.join(found)}." if found else "Run at the paper's size."
