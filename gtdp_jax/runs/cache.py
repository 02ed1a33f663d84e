"""What runs share: clean models, the places of other finished work, and compiled programs."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from gtdp_jax import __version__, hosts
from gtdp_jax.errors import InputError
from gtdp_jax.runs import files

_PROGRAM_BYTES = 10**9
_ENTRY = re.compile(rf"([0-9a-f]{{64}})({re.escape(files.PARTIAL)})?")


class ModelCache:
    """Folders named by a fingerprint. Past `max_bytes`, the least recently used are deleted."""

    def __init__(self, root: Path, max_bytes: float):
        self._folder = _private_folder(root / "models")
        self._max_bytes = max_bytes

    def entry(
        self, key: str, on_wait: Callable[[], None]
    ) -> contextlib.AbstractContextManager[epath.Path]:
        """The entry's path, to read or to fill. Other runs wait for it, and cannot evict it."""
        return hosts.entered(self._held(_on_this_system(key), on_wait))

    @contextlib.contextmanager
    def _held(self, key: str, on_wait: Callable[[], None]) -> Iterator[epath.Path]:
        lock, path = self._lock(key), self._folder / key
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            on_wait()
            held = lock.acquire()
        with held:
            if path.exists():
                path.touch()
            yield epath.Path(path)
        self._trim()

    def _lock(self, key: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self._folder / f"{key}.lock")

    def _trim(self) -> None:
        entries = [path for path in self._folder.iterdir() if _ENTRY.fullmatch(path.name)]
        for path in _excess(entries, self._max_bytes):
            lock = self._lock(path.name.removesuffix(files.PARTIAL))
            with contextlib.suppress(filelock.Timeout), lock.acquire(blocking=False):
                files.remove(epath.Path(path))


class Whereabouts:
    """Notes of which run's folder holds some poisons or a victim, so that no run makes them twice.

    A note takes no room to speak of, so none is ever evicted. Whoever follows one must check that
    the work is still there.
    """

    def __init__(self, root: Path, asking: epath.Path, enabled: bool):
        self._folder = _private_folder(root / "whereabouts")
        self._enabled, self._in_bucket = enabled, files.in_bucket(asking)

    @hosts.once
    def find(self, key: str) -> epath.Path | None:
        with contextlib.suppress(OSError, ValueError):
            place = epath.Path(os.fsdecode((self._folder / _on_this_system(key)).read_bytes()))
            # A run on a local disk never reaches for a bucket.
            usable = (
                self._enabled and place.name and (self._in_bucket or not files.in_bucket(place))
            )
            return place if usable else None
        return None

    @hosts.once
    def note(self, key: str, place: epath.Path) -> None:
        if self._enabled:
            place = place if files.in_bucket(place) else place.resolve()
            with contextlib.suppress(OSError):
                (self._folder / _on_this_system(key)).write_bytes(os.fsencode(place))


def _on_this_system(key: str) -> str:
    """Another kind of device rounds otherwise, and another release may order its batches so."""
    return files.fingerprint([key, __version__, jax.__version__, jax.default_backend()])


@contextlib.contextmanager
def cached_compilation(root: Path) -> Iterator[None]:
    """Keeps every compiled program in a folder that only this user can write: they are code."""
    folder = _private_folder(root / "programs")
    for path in _excess(list(folder.glob("*-cache")), _PROGRAM_BYTES):
        path.unlink(missing_ok=True)
    show = warnings.showwarning

    def heal(message: Warning | str, *rest: Any) -> None:
        # JAX writes entries in place and never replaces one, so a kill can leave it broken for
        # good. It warns just before compiling afresh: deleting it now lets it be written again.
        broken = re.match(
            r"Error reading persistent compilation cache entry for '(.*?)'", str(message)
        )
        if broken is None:
            return show(message, *rest)
        for path in folder.glob(f"{broken[1]}-*-cache"):
            path.unlink(missing_ok=True)

    options = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        # XLA shares the tuning of a program's kernels among the hosts that compile it, and only
        # process 0 writes this cache. If it alone found a program here, the others would wait a
        # day for its share. So every host compiles every program.
        options["jax_enable_compilation_cache"] = False
    before = {name: getattr(jax.config, name) for name in options}
    try:
        _configure(options)
        with warnings.catch_warnings():
            warnings.showwarning = heal  # type: ignore[assignment]
            warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
            yield
    finally:
        _configure(before)


def _configure(options: dict[str, Any]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def _private_folder(path: Path) -> Path:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot make {path} ({error.strerror}). Give another --cache-dir."
        ) from error
    return path


def _excess(entries: list[Path], max_bytes: float) -> Iterator[Path]:
    """The entries beyond the newest `max_bytes`."""
    measured = []
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):  # Another run may be deleting it.
            size = sum(path.stat().st_size for path in (entry, *entry.rglob("*")))
            measured.append((entry.stat().st_mtime, size, entry))
    for _, size, entry in sorted(measured, reverse=True):
        max_bytes -= size
        if max_bytes < 0:
            yield entry
