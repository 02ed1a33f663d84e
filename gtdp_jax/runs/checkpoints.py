"""Pytrees on disk. This is the only module that knows Orbax."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath

from gtdp_jax import hosts
from gtdp_jax.errors import DamagedError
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


@hosts.once
def restore(path: epath.Path, like: PyTree) -> PyTree:
    """Reads a tree shaped `like`, whatever devices wrote it. Raises `DamagedError` if it is not."""
    template = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
    with files.local(path) as here:
        try:
            return _checkpointer().restore(here.resolve(), template)
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax and TensorStore raise all kinds.
            cause = str(error).partition("\n")[0][:100]
            raise DamagedError(f"cannot read {path} ({cause}). Restore it.") from error


class Series:
    """The newest checkpoint of one loop. The one before is deleted only once it is whole."""

    def __init__(self, path: epath.Path):
        self._path = path

    def latest(self, like: Callable[[], PyTree]) -> PyTree | None:
        """None if there is no sound checkpoint. `like` gives the shapes, if they are needed."""
        for step in sorted(self._steps(), reverse=True):
            try:
                return restore(self._path / str(step) / "state", like())
            except DamagedError:
                files.remove(self._path / str(step))
        return None

    @hosts.once
    def save(self, step: int, tree: PyTree) -> None:
        older = self._steps()
        with files.staged(self._path / str(step)) as partial:
            save(partial / "state", tree)
        for old in older:
            files.remove(self._path / str(old))

    def _steps(self) -> list[int]:
        return [int(name) for name in files.names(self._path) if name.isdigit()]


@functools.cache
def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # A model is whole on every host that trains it, so the leader has all there is to write.
    leader = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=leader)
    return ocp.Checkpointer(handler, multiprocessing_options=leader)
