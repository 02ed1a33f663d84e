"""Pytrees on disk. This is the only module that knows Orbax."""

import functools
import os
import re
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath

from gtdp_jax.runs import files

PyTree = Any


def save(path: epath.Path, tree: PyTree) -> None:
    """Writes a new folder, and returns only when it is whole. Raises `OSError` otherwise."""
    path.parent.mkdir(exist_ok=True)
    try:
        _checkpointer().save(path.resolve(), jax.device_get(tree))
    except ValueError as error:  # How TensorStore reports the system's errors.
        code = re.search(r"os_error_code='(\d+)'", str(error))
        if code is None:
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from error


def restore(path: epath.Path, like: PyTree) -> PyTree:
    """Reads a tree shaped `like`, whatever devices wrote it."""
    template = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
    return _checkpointer().restore(path.resolve(), template)


class Series:
    """The newest checkpoint of one loop. The one before is deleted only once it is whole."""

    def __init__(self, path: epath.Path, seconds_between: float):
        self._path = path
        self._seconds_between = seconds_between
        self._saved_at = time.monotonic()

    def latest(self, like: Callable[[], PyTree]) -> PyTree | None:
        """None if there is no checkpoint. `like` gives the shapes, and is called if there is."""
        steps = self._steps()
        return restore(self._path / str(max(steps)) / "state", like()) if steps else None

    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._seconds_between

    def save(self, step: int, tree: PyTree) -> None:
        older = self._steps()
        with files.staged(self._path / str(step)) as partial:
            save(partial / "state", tree)
        for old in older:
            files.remove(self._path / str(old))
        self._saved_at = time.monotonic()

    def discard(self) -> None:
        files.remove(self._path)

    def _steps(self) -> list[int]:
        entries = self._path.iterdir() if self._path.exists() else ()
        return [int(entry.name) for entry in entries if entry.name.isdigit()]


@functools.cache
def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    return ocp.Checkpointer(ocp.StandardCheckpointHandler())
