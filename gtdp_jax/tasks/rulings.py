"""A record of what a user's own filter decided, by which to tell whether it has changed since.

A filter is Python that runs between epochs, so no traced program shows it. Each of its decisions is
saved with the model that it judged by. A model that was trained under the filter still stands if
today's filter, shown the same models and images, makes the same decisions.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from etils import epath

from gtdp_jax import hosts
from gtdp_jax.data_pipelines.streams import Images
from gtdp_jax.defenses import Defense
from gtdp_jax.errors import DamagedError
from gtdp_jax.runs import checkpoints, files
from gtdp_jax.runs.stopwatch import Stopwatch
from gtdp_jax.tasks import saved
from gtdp_jax.tasks.plans import Plan
from gtdp_jax.training import FilteredState

FOLDER = "rulings"  # In a run's folder, with a folder for each model, and in that for each epoch.


class _NotRecordedError(Exception):
    """The filter asks for a model, which it did not before."""


@dataclass(frozen=True, eq=False)
class Filtering:
    """A defence's rules, as they apply to one model in training.

    Attributes:
        first: gives the variables of the model that `Defense.keep` judges by.
        folder: where to record the decisions; None for one of our own filters.
    """

    defense: Defense
    plan: Plan
    key: jax.Array
    images: Callable[[], Images]
    labels: np.ndarray
    first: Callable[[], Any]
    folder: epath.Path | None
    stopwatch: Stopwatch

    def revise(self, epoch: int, state: Any) -> Any:
        consulted = [state.variables] if epoch else []

        def first() -> Any:
            consulted.append(self.first())
            return consulted[0]

        revised = self._decide(first, epoch, state)
        if self.folder is not None and revised is not state:
            masks = {"before": np.asarray(state.keep), "after": np.asarray(revised.keep)}
            _write(self.folder / str(epoch), masks, consulted[0] if consulted else None)
        return revised

    def stands(self, record: epath.Path) -> bool:
        """Whether the rules repeat every decision in this record of a model's training."""
        with contextlib.suppress(DamagedError, _NotRecordedError):
            return all(self._repeats(record / name) for name in files.names(record))
        return False

    def _repeats(self, ruling: epath.Path) -> bool:
        masks, variables = files.read_arrays(ruling / "masks.npz"), None
        if files.is_whole(ruling / "variables"):
            variables = checkpoints.restore(ruling / "variables", saved.shapes(self.plan.blueprint))

        def first() -> Any:
            if variables is None:
                raise _NotRecordedError
            return variables

        unused: Any = None
        state = FilteredState(unused, variables, unused, unused, unused, masks["before"])  # type: ignore[arg-type]
        return np.array_equal(self._decide(first, int(ruling.name), state).keep, masks["after"])

    def _decide(self, first: Callable[[], Any], epoch: int, state: Any) -> Any:
        trainer, data = self.plan.trainer, (self.images(), self.labels)
        with self.stopwatch.phase("filtering"):
            return self.defense.revise(trainer, self.key, *data, first, epoch, state)


@hosts.once
def _write(ruling: epath.Path, masks: dict[str, np.ndarray], variables: Any) -> None:
    files.remove(ruling)
    with files.staged(ruling) as partial:
        files.write_arrays(partial / "masks.npz", **masks)
        if variables is not None:
            checkpoints.save(partial / "variables", variables)
