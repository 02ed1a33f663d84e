"""Writes that a kill or a full disk cannot leave half done under the final name."""

import contextlib
import hashlib
import io
import json
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from gtdp_jax import hosts
from gtdp_jax.errors import DamagedError, RunError

PARTIAL = ".partial"


def in_bucket(path: epath.Path) -> bool:
    return str(path).startswith("gs://")


@contextlib.contextmanager
def _reaching(path: epath.Path) -> Iterator[None]:
    """Turns a bucket's failures into `RunError`. Its client's errors share no base class."""
    try:
        yield
    except (FileNotFoundError, RunError):
        raise
    except Exception as error:
        if not in_bucket(path):
            raise
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        raise RunError(
            f"cannot reach {path} ({cause}). Check the bucket and your credentials, then repeat "
            "the command to resume."
        ) from error


@contextlib.contextmanager
def staged(path: epath.Path) -> Iterator[epath.Path]:
    """A local place to build a file or folder, moved to `path` on success. One writer at a time."""
    try:
        with (_uploaded if in_bucket(path) else _renamed)(path) as place:
            yield place
    except OSError as error:
        raise RunError(
            f"cannot write {path} ({error.strerror or error}). "
            "Make room or fix the cause, then repeat the command to resume."
        ) from error


@contextlib.contextmanager
def staged_among_others(path: epath.Path) -> Iterator[epath.Path]:
    """As `staged`, in a local folder that is not ours, where any fixed name may be taken."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL, ".gtdp-", path.parent) as scratch:
            yield (place := epath.Path(scratch, path.name))
            place.replace(path)
    except OSError as error:
        raise RunError(f"cannot write {path} ({error.strerror or error}).") from error


@contextlib.contextmanager
def _renamed(path: epath.Path) -> Iterator[epath.Path]:
    partial = _partial(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(partial)
        yield partial
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            remove(partial)


@contextlib.contextmanager
def _uploaded(path: epath.Path) -> Iterator[epath.Path]:
    """A bucket writes a file whole but cannot rename a folder, so a marker stands beside that."""
    with tempfile.TemporaryDirectory() as scratch:
        place = epath.Path(scratch, path.name)
        yield place
        with _reaching(path), _marked(path) if place.is_dir() else contextlib.nullcontext():
            _copy(place, path)


@contextlib.contextmanager
def _marked(folder: epath.Path) -> Iterator[None]:
    """Empties a folder in a bucket, which does not count as whole until the block has ended."""
    _partial(folder).write_bytes(b"")
    if folder.exists():
        folder.rmtree()
    yield
    _partial(folder).unlink()


@contextlib.contextmanager
def local(folder: epath.Path) -> Iterator[epath.Path]:
    """The folder, or if it is in a bucket, a copy on this machine."""
    if not in_bucket(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        with _reaching(folder):
            _copy(folder, epath.Path(scratch))
        yield epath.Path(scratch)


def _copy(source: epath.Path, destination: epath.Path) -> None:
    if source.is_dir():
        for entry in source.iterdir():
            _copy(entry, destination / entry.name)
        return
    if not in_bucket(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(source.read_bytes())


def _partial(path: epath.Path) -> epath.Path:
    return path.with_name(path.name + PARTIAL)


@hosts.once
def is_whole(path: epath.Path) -> bool:
    """Whether it exists, and its writing has finished."""
    with _reaching(path):
        marked = in_bucket(path) and _partial(path).exists()
        return path.exists() and not marked and not path.name.endswith(PARTIAL)


@hosts.once
def names(folder: epath.Path) -> list[str]:
    """Of what is whole in a folder, which need not exist."""
    return [name for name in entries(folder) if is_whole(folder / name)]


@hosts.once
def entries(folder: epath.Path) -> list[str]:
    """The names of everything in a folder, which need not exist."""
    with _reaching(folder):
        return sorted(entry.name for entry in folder.iterdir()) if folder.exists() else []


@hosts.once
def remove(path: epath.Path) -> None:
    """Deletes a file or folder if it exists. A folder stops being whole before its contents go."""
    with _reaching(path):
        if not path.is_dir():
            path.unlink(missing_ok=True)
        elif in_bucket(path):
            with _marked(path):
                pass
        elif path.name.endswith(PARTIAL):
            path.rmtree()
        else:
            remove(_partial(path))
            path.replace(_partial(path)).rmtree()


@hosts.once
def read_bytes(path: epath.Path) -> bytes:
    with _reaching(path):
        return path.read_bytes()


@hosts.once
def write_bytes(path: epath.Path, content: bytes) -> None:
    with staged(path) as partial:
        partial.write_bytes(content)


def write_json(path: epath.Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


@hosts.once
def read_json(path: epath.Path) -> Any:
    with _decoding(path):
        return json.loads(read_bytes(path))


def sound_json(path: epath.Path) -> Any:
    """None if the file is missing or damaged."""
    with contextlib.suppress(DamagedError):
        return read_json(path) if is_whole(path) else None
    return None


def write_arrays(path: epath.Path, **arrays: Any) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write_bytes(path, buffer.getvalue())


@hosts.once
def read_arrays(path: epath.Path) -> dict[str, np.ndarray]:
    with _decoding(path):
        return dict(np.load(io.BytesIO(read_bytes(path))))


@hosts.once
def is_sound(path: epath.Path) -> bool:
    """Whether one of a run's files is there, and has not been cut short."""
    try:
        if path.suffix == ".npz":
            read_arrays(path)
        elif path.suffix == ".json":
            read_json(path)
        else:
            ending = b"</html>" if path.suffix == ".html" else b"}"
            return is_whole(path) and read_bytes(path).rstrip().endswith(ending)
    except DamagedError:
        return False
    return True


@contextlib.contextmanager
def _decoding(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except (
        EOFError, FileNotFoundError, TypeError, ValueError, zipfile.BadZipFile, zlib.error
    ) as error:  # fmt: skip
        raise DamagedError(f"{path} is missing or damaged. Restore it.") from error


@hosts.once
def copy(source: epath.Path, destination: epath.Path) -> None:
    """Replaces a file or folder with a copy of another."""
    remove(destination)
    with staged(destination) as partial, _reaching(source):
        _copy(source, partial)


def fingerprint(value: Any) -> str:
    """A name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
