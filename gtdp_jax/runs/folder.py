"""A run's folder: its identity, its lock and its curves."""

import contextlib
import itertools
import json
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import jax
from etils import epath

import gtdp_jax
from gtdp_jax import hosts
from gtdp_jax.errors import DamagedError, InputError, OtherRunError
from gtdp_jax.runs import files, old_results
from gtdp_jax.runs.stopwatch import Stopwatch

FORMAT = 1
_LOCK = ".lock"
_CONTENTS = (
    "checkpoints", "classifier", "controls", "crafting.json", "generators", "logits.npz",
    "metrics.jsonl", "pictures.npz", "poisons.npz", "report.html", "results.json", "rulings",
    "target.npz", "victims",
)  # fmt: skip
_REMEDY = "Give another --workdir, or none."


@dataclass(frozen=True)
class Claim:
    """What a run is, to compare with what a folder holds.

    Attributes:
        inputs: digests of the data, and the draws, by names that a message can use.
        programs: likewise, fingerprints of what is computed from them.
        settings: the resolved flags that shape the results. They only explain a difference.
        incidental: flags that are recorded and may change between resumes, such as paths.
        compare_old: takes the settings of a folder from before 0.4.0, which has no fingerprints.
            It gives the differences from them, and the methods that have been corrected since.
    """

    inputs: Mapping[str, Any]
    programs: Mapping[str, Any]
    settings: Mapping[str, Any]
    incidental: Mapping[str, Any]
    compare_old: Callable[[Mapping[str, Any]], tuple[list[str], list[str]]]

    @property
    def identity(self) -> dict[str, Any]:
        return json.loads(json.dumps({"inputs": self.inputs, "programs": self.programs}))


class Run:
    """A run folder.

    Attributes:
        scratch: what only an unfinished run needs.
        migrated: whether a release before 0.4.0 began it.
        outdated: why a finished run's results may not be what today's code would give, if so.
    """

    def __init__(self, path: epath.Path, *, migrated: bool = False, outdated: str = ""):
        self.path, self.migrated, self.outdated = path, migrated, outdated
        self.scratch = path / "checkpoints"
        self._seconds = self.scratch / "seconds.json"
        self.stopwatch = Stopwatch(files.sound_json(self._seconds) or {})

    def metrics(self) -> list[dict[str, Any]]:
        """The points of the curves. If the file was cut short, those before the cut."""
        path, points = self.path / "metrics.jsonl", []
        for line in files.read_bytes(path).splitlines() if files.is_whole(path) else ():
            with contextlib.suppress(ValueError):
                points.append(json.loads(line))
        return [point for point in points if isinstance(point, dict) and "curve" in point]

    @hosts.once
    def log(self, curves: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        """Replaces the named curves whole, so a resumed run repeats no row. Saves the clock too."""
        rows = [row for row in self.metrics() if row["curve"] not in curves]
        rows += [{"curve": name, **point} for name, points in curves.items() for point in points]
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        files.write_bytes(self.path / "metrics.jsonl", lines.encode())
        files.write_json(self._seconds, self.stopwatch.seconds())

    @hosts.once
    def results(self) -> dict[str, Any] | None:
        """None until the run has finished, and if the file is damaged."""
        results = files.sound_json(self.path / "results.json")
        if not isinstance(results, dict) or "rows" not in results:
            return None
        return old_results.upgraded(results, self.path)

    def finish(self, results: Mapping[str, Any]) -> None:
        files.write_json(
            self.path / "results.json", {"seconds": self.stopwatch.seconds(), **results}
        )


@contextlib.contextmanager
def open_run(path: epath.Path, claim: Claim, *, accept_outdated: bool) -> Iterator[Run]:
    """Creates or resumes a run, and holds its lock, which dies with the process.

    Raises `OtherRunError` if the folder holds anything else.

    Args:
        accept_outdated: open a finished run on the same inputs even if other releases computed it
            in another way. Its results can then still be read.
    """
    with hosts.entered(_held(path, claim, accept_outdated)) as (path, migrated, outdated):
        run = Run(path, migrated=migrated, outdated=outdated)
        if not migrated and not files.is_whole(path / "results.json"):
            config = {
                "format": FORMAT,
                "settings": {**claim.settings, **claim.incidental},
                "identity": claim.identity,
                "environment": environment(),
            }
            files.write_json(path / "config.json", config)
        with run.stopwatch:
            yield run
        files.remove(run.scratch)


def versions(path: epath.Path) -> Iterator[epath.Path]:
    """The folder, and those that take over when its run is no longer what the code computes."""
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))


def current(path: epath.Path) -> epath.Path:
    """Which of `versions(path)` was last used, as `mark_current` noted it."""
    name = files.sound_json(path.with_name(f"{path.name}.current"))
    return path.with_name(name) if isinstance(name, str) else path


def mark_current(path: epath.Path, version: epath.Path) -> None:
    if current(path).name != version.name:
        files.write_json(path.with_name(f"{path.name}.current"), version.name)


def differences(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    ours = json.loads(json.dumps(settings))
    return [
        f"{key} {saved.get(key)}, not {ours[key]}" for key in ours if saved.get(key) != ours[key]
    ]


def environment() -> dict[str, Any]:
    libraries = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
    return {
        "versions": {
            "gtdp-jax": gtdp_jax.__version__,
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in libraries},
        },
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "device_count": jax.device_count(),
        "process_count": jax.process_count(),
    }


@contextlib.contextmanager
def _held(
    path: epath.Path, claim: Claim, accept_outdated: bool
) -> Iterator[tuple[epath.Path, bool, str]]:
    if files.in_bucket(path):  # A bucket has no lock that dies with its process.
        _check_bucket(path)
        yield path, *_check(path, claim, accept_outdated)
        return
    if "\\" in Path(path).resolve().as_posix():  # Orbax would take it for a separator.
        raise InputError(f"{path} has a backslash in its full path. Give another --workdir.")
    with contextlib.ExitStack() as stack:
        try:
            # Before the lock too, to leave a stranger's folder untouched.
            _check(path, claim, accept_outdated)
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path / _LOCK, blocking=False))
        except filelock.Timeout:
            raise InputError(
                f"{path} is in use by a live run. Wait for it, or give another --workdir."
            ) from None
        except OSError as error:
            raise InputError(
                f"cannot use {path} as a run folder ({error.strerror}). Give another --workdir."
            ) from error
        yield path, *_check(path, claim, accept_outdated)


def _check_bucket(path: epath.Path) -> None:
    try:
        (path / _LOCK).write_bytes(b"")
        (path / _LOCK).unlink()
    except Exception as error:  # Its client's errors share no base.
        cause = str(error).partition("\n")[0][:200]
        raise InputError(
            f"cannot write to {path} ({cause}). Check the bucket's name and your credentials, and "
            "install gtdp-jax's `gcs` extra."
        ) from error


def _check(path: epath.Path, claim: Claim, accept_outdated: bool) -> tuple[bool, str]:
    """Refuses a folder with other work. Otherwise gives `Run`'s `migrated` and `outdated`."""
    config = _config(path)
    if config is None:
        return False, ""
    migrated = "identity" not in config
    changed, corrected = (
        claim.compare_old(config["settings"]) if migrated else _compare(config, claim)
    )
    if changed:
        listed = "; ".join(changed[:3])
        raise OtherRunError(
            f"{path} holds a run with other settings, data or code ({listed}). {_REMEDY}"
        )
    if not corrected:
        return migrated, ""
    outdated = f"it was begun with other software, which differs in {', '.join(corrected)}"
    if not (accept_outdated and files.is_whole(path / "results.json")):
        raise OtherRunError(f"{path} holds a run that cannot go on: {outdated}. {_REMEDY}")
    return migrated, outdated


def _compare(config: Mapping[str, Any], claim: Claim) -> tuple[list[str], list[str]]:
    """As `Claim.compare_old`. Another version of a library may trace the same program otherwise."""

    def changed(part: str) -> list[str]:
        theirs, ours = config["identity"].get(part, {}), claim.identity[part]
        return [name for name in {**theirs, **ours} if theirs.get(name) != ours.get(name)]

    inputs, programs = changed("inputs"), changed("programs")
    if not inputs and not programs:
        return [], []
    names = {**config["settings"], **claim.settings}
    shown = (name for name in names if name not in claim.incidental and "digest" not in name)
    flags = differences(config["settings"], {name: claim.settings.get(name) for name in shown})
    versions = {
        name: environment()["versions"][name] for name in ("gtdp-jax", "jax", "flax", "optax")
    }
    libraries = differences(config["environment"].get("versions", {}), versions)
    if libraries and not inputs and not flags:
        return [], [f"its version ({libraries[0]})"]
    return flags or [f"{name} changed" for name in inputs + programs], []


def _config(path: epath.Path) -> dict[str, Any] | None:
    """None if the folder is free."""
    if not files.is_whole(path / "config.json"):
        names = files.entries(path)
        if any(name.removesuffix(files.PARTIAL) in _CONTENTS for name in names):
            raise OtherRunError(f"{path} holds other work that a run would overwrite. {_REMEDY}")
        return None
    try:
        config = files.read_json(path / "config.json")
        newer = config["format"] > FORMAT
        config |= {name: dict(config[name]) for name in ("settings", "environment")}
    except (DamagedError, ValueError, KeyError, TypeError):
        raise OtherRunError(
            f"{path / 'config.json'} is damaged, or is not that of a gtdp run. {_REMEDY}"
        ) from None
    if newer:
        raise InputError(f"{path} was written by a newer release. Upgrade gtdp-jax to open it.")
    return config
