"""A run's folder: its identity, its lock and its curves."""

import contextlib
import json
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import jax
from etils import epath

import gtdp_jax
from gtdp_jax import hosts
from gtdp_jax.errors import InputError
from gtdp_jax.runs import files
from gtdp_jax.runs.stopwatch import Stopwatch

FORMAT = 1
_LOCK = ".lock"
_CONTENTS = (
    "checkpoints", "classifier", "generators", "logits.npz", "metrics.jsonl", "pictures.npz",
    "poisons.npz", "report.html", "results.json", "target.npz", "victims",
)  # fmt: skip


class Run:
    """An open, locked run folder.

    Attributes:
        scratch: what only an unfinished run needs.
    """

    def __init__(self, path: epath.Path):
        self.path = path
        self.scratch = path / "checkpoints"
        self._seconds = self.scratch / "seconds.json"
        self.stopwatch = Stopwatch(
            files.read_json(self._seconds) if files.is_whole(self._seconds) else {}
        )

    @hosts.once
    def metrics(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        return (
            list(map(json.loads, files.read_bytes(path).splitlines()))
            if files.is_whole(path)
            else []
        )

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
        """None until the run has finished."""
        path = self.path / "results.json"
        return files.read_json(path) if files.is_whole(path) else None

    def finish(self, results: Mapping[str, Any]) -> None:
        files.write_json(
            self.path / "results.json", {**results, "seconds": self.stopwatch.seconds()}
        )


@contextlib.contextmanager
def open_run(
    workdir: Path | None, identity: Mapping[str, Any], incidental: Mapping[str, Any]
) -> Iterator[Run]:
    """Creates or resumes a run, and holds its lock, which dies with the process.

    Args:
        workdir: None for a folder under `runs/` named after the identity.
        identity: the settings that shape the results. A folder with other ones is refused.
        incidental: settings that are recorded and may change between resumes, such as paths.
    """
    identity = json.loads(json.dumps(identity))
    data = re.sub(r"\W", "-", identity["dataset"])
    name = f"{identity['task']}-{data}-{files.fingerprint(identity)[:10]}"
    hosts.agree(identity, last=True)
    claim = _claimed(epath.Path(workdir or Path("runs", name)), identity, incidental)
    with hosts.entered(claim) as path:
        run = Run(path)
        if run.results() is None:
            settings = {**identity, **incidental}
            config = {"format": FORMAT, "settings": settings, "environment": environment()}
            files.write_json(path / "config.json", config)
        with run.stopwatch:
            yield run
        files.remove(run.scratch)


@contextlib.contextmanager
def _claimed(
    path: epath.Path, identity: Mapping[str, Any], incidental: Mapping[str, Any]
) -> Iterator[epath.Path]:
    if files.in_bucket(path):  # A bucket has no lock that dies with its process.
        _check_bucket(path)
        _check(path, identity, incidental)
        yield path
        return
    if "\\" in Path(path).resolve().as_posix():  # Orbax would take it for a separator.
        raise InputError(f"{path} has a backslash in its full path. Give another --workdir.")
    with contextlib.ExitStack() as stack:
        try:
            # Before the lock too, to leave a stranger's folder untouched.
            _check(path, identity, incidental)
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
        _check(path, identity, incidental)
        yield path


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


def _check(path: epath.Path, identity: Mapping[str, Any], incidental: Mapping[str, Any]) -> None:
    remedy = "Give another --workdir, or none."
    if not (path / "config.json").exists():
        entries = path.iterdir() if path.exists() else ()
        if any(entry.name in _CONTENTS for entry in entries):
            raise InputError(f"{path} holds other work that a run would overwrite. {remedy}")
        return
    try:
        config = files.read_json(path / "config.json")
        newer, saved = config["format"] > FORMAT, dict(config["settings"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path / 'config.json'} is not that of a gtdp run. {remedy}") from None
    if newer:
        raise InputError(f"{path} was written by a newer release. Upgrade gtdp-jax to open it.")
    keys = [key for key in {**identity, **saved} if key not in incidental]
    changed = [key for key in keys if saved.get(key) != identity.get(key)]
    if changed:
        listed = "; ".join(
            f"{key} {saved.get(key)}, not {identity.get(key)}" for key in changed[:3]
        )
        raise InputError(f"{path} holds a run with other settings ({listed}). {remedy}")
