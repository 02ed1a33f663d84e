"""What every training task does around its own work: resolve settings, and keep a run folder."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import jax
from etils import epath

from gtdp_jax import hosts
from gtdp_jax.data_pipelines.dataset import Dataset, digest
from gtdp_jax.errors import InputError, OtherRunError
from gtdp_jax.runs import files, folder
from gtdp_jax.runs.folder import Run
from gtdp_jax.tasks import catalog, old_runs, plugins, sources
from gtdp_jax.tasks.progress import say
from gtdp_jax.tasks.settings import Precision, Settings

S = TypeVar("S", bound=Settings)


class Work(Protocol):
    """A task's work in an open run folder."""

    outputs: Sequence[str]  # The files that `compute` writes and `report` reads.

    def check(self) -> None:
        """Raises `OtherRunError` if the folder's work is outdated in a way that no digest shows."""

    def compute(self) -> dict[str, Any]:
        """The results. Whatever the folder already holds is used again."""

    def report(self, results: Mapping[str, Any]) -> bytes:
        """The page."""


def resolve(settings: S, dataset: Dataset, epochs: Iterable[int], models: Iterable[str]) -> S:
    """Spells out the defaults, for the record. `epochs` are those of each model that is trained."""
    lengths = set(epochs)
    train_size, test_size = dataset.sizes_read or (
        len(dataset.train.labels),
        len(dataset.test.labels),
    )
    return dataclasses.replace(
        sources.locate(settings),
        train_size=train_size + (settings.validation_size or 0),
        test_size=test_size,
        epochs=lengths.pop() if len(lengths) == 1 else settings.epochs,
        precision=precision(settings, list(models)),
        mirror="on" if dataset.mirror else "off",
    )


def precision(settings: Settings, models: Sequence[str]) -> Precision:
    """Resolves --precision. Except on a TPU, it does not reach the user's own models."""
    if models and all(map(plugins.is_plugin, models)) and jax.default_backend() != "tpu":
        if settings.precision == "bfloat16" and jax.default_backend() == "cpu":
            raise InputError(
                "--precision bfloat16 does not reach a model of your own. Leave it out, and set "
                "the type in the model."
            )
        return "float32" if settings.precision == "auto" else settings.precision
    return catalog.precision(settings.precision)


def new_output(out: Path | None) -> epath.Path:
    """--out, once it is known that writing there loses nothing."""
    if out is None:
        raise InputError("--out is needed: a new folder for the results.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} is in use, and nothing is overwritten. Give a new one.")
    return epath.Path(out.resolve())


def claim(
    settings: Settings,
    dataset: Dataset,
    inputs: Mapping[str, Any],
    programs: Mapping[str, Any],
    old: old_runs.Parts,
) -> folder.Claim:
    """A run's identity: the task's own `inputs` and `programs`, with what every task has."""
    common = {
        "the task": settings.task,
        "the seed": settings.seed,
        "the training images": dataset.train_digest,
        "the test images": digest(*dataset.scored),
        "the classes": files.fingerprint(dataset.classes),
    }
    recorded = settings.record(incidental=False) | {"train_digest": dataset.train_digest}
    compare = functools.partial(old_runs.compare, settings, dataset, old)
    # Whole paths, so that `evaluate` finds the same files from any working directory.
    places = {name: value for name, value in vars(settings).items() if isinstance(value, Path)}
    incidental = settings.record(incidental=True)
    incidental |= {name: str(path.resolve()) for name, path in places.items() if path.exists()}
    return folder.Claim(common | dict(inputs), programs, recorded, incidental, compare)


def carry_out(
    settings: Settings, claim: folder.Claim, begin: Callable[[Run], Work]
) -> tuple[epath.Path, dict[str, Any]]:
    """Does the work, or what is left of it. Returns the run's folder and its results."""
    hosts.agree(claim.identity["inputs"] | claim.identity["programs"], last=True)
    fixed = settings.workdir is not None and not settings.versioned
    for path in _folders(settings, claim):
        try:
            with folder.open_run(path, claim, accept_outdated=fixed) as run:
                work = begin(run)
                work.check()
                if settings.workdir is not None and settings.versioned:
                    folder.mark_current(epath.Path(settings.workdir), run.path)
                say(f"Run folder: {run.path}")
                return run.path, _results(run, work)
        except OtherRunError:
            if fixed:
                raise
    raise AssertionError("there is always a further folder")


def _folders(settings: Settings, claim: folder.Claim) -> Iterator[epath.Path]:
    if settings.workdir is not None:
        yield from folder.versions(epath.Path(settings.workdir))
        return
    prefix = f"{settings.task}-{re.sub(r'[^0-9A-Za-z_]', '-', settings.dataset)}-"
    # Before 0.4.0, the same command gave its folder another name.
    for name in files.names(epath.Path("runs")):
        if name.startswith(prefix) and old_runs.settings_of(epath.Path("runs", name)):
            yield epath.Path("runs", name)
    yield from folder.versions(epath.Path("runs", prefix + files.fingerprint(claim.identity)[:10]))


def _results(run: Run, work: Work) -> dict[str, Any]:
    """Finishes the run, or mends a finished one."""
    results, page = run.results(), run.path / "report.html"
    lost = [name for name in work.outputs if not files.is_sound(run.path / name)]
    if "target.npz" in lost and not files.is_whole(run.path / "target.npz"):
        lost.remove("target.npz")  # It holds the user's photos, which they may have taken out.
    if run.outdated:
        if results is None:
            raise InputError(
                f"{run.path / 'results.json'} is damaged, and cannot be made again, since "
                f"{run.outdated}. Restore it, or give another --workdir."
            )
        notes = [f"These are the run's stored results, and a new run may differ: {run.outdated}."]
        notes += [f"{name} is missing or damaged, and cannot be made again." for name in lost]
        results = {**results, "notes": [*notes, *results["notes"]]}
    elif results is None or lost:
        if files.is_whole(run.path / "results.json"):
            named = ", ".join(["results.json"] * (results is None) + lost)
            say(f"Missing or damaged, and being made again: {named}")
        clock = {"seconds": results["seconds"]} if results else {}
        results, lost = work.compute() | clock, []
        _write_report(run, work, results)
        run.finish(results)
    if not lost and not files.is_sound(page):
        _write_report(run, work, results)
    return results


def _write_report(run: Run, work: Work, results: Mapping[str, Any]) -> None:
    with run.stopwatch.phase("report"):
        files.write_bytes(run.path / "report.html", work.report(results))
