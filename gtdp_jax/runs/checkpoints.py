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
    """Reads a tree shaped `like`, whatever devices wrote it."""
    template = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
    with files.local(path) as here:
        return _checkpointer().restore(here.resolve(), template)


class Series:
    """The newest checkpoint of one loop. The one before is deleted only once it is whole."""

    def __init__(self, path: epath.Path):
        self._path = path

    def latest(self, like: Callable[[], PyTree]) -> PyTree | None:
        """None if there is no checkpoint. `like` gives the shapes, and is called if there is."""
        steps = self._steps()
        return restore(self._path / str(max(steps)) / "state", like()) if steps else None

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
