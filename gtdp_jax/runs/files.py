"""Writes that a kill or a full disk cannot leave half done under the final name."""

import contextlib
import hashlib
import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from gtdp_jax.errors import RunError

PARTIAL = ".partial"


@contextlib.contextmanager
def staged(path: epath.Path) -> Iterator[epath.Path]:
    """A place to build a file or folder, renamed to `path` on success. One writer at a time."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(partial)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise RunError(
            f"cannot write {path} ({error.strerror or error}). "
            "Make room or fix the cause, then repeat the command to resume."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            remove(partial)


def remove(path: epath.Path) -> None:
    """Deletes a file or folder if it exists. A folder loses its name before its contents."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif path.name.endswith(PARTIAL):
        path.rmtree()
    else:
        doomed = path.with_name(path.name + PARTIAL)
        remove(doomed)
        path.replace(doomed).rmtree()


def write_bytes(path: epath.Path, content: bytes) -> None:
    with staged(path) as partial:
        partial.write_bytes(content)


def write_json(path: epath.Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: epath.Path) -> Any:
    return json.loads(path.read_bytes())


def write_arrays(path: epath.Path, **arrays: Any) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write_bytes(path, buffer.getvalue())


def read_arrays(path: epath.Path) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(path.read_bytes())))


def fingerprint(value: Any) -> str:
    """A name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
