"""A training loop as a run needs it: with a bar, curves, checkpoints and a watch on the loss."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gtdp_jax import backend, loop
from gtdp_jax.errors import RunError
from gtdp_jax.runs import checkpoints
from gtdp_jax.runs.folder import Run
from gtdp_jax.tasks import seeds
from gtdp_jax.tasks.progress import Bars
from gtdp_jax.tasks.settings import Settings

_CURVES = ("loss", "accuracy", "tfr", "fidelity_score")


class Job(NamedTuple):
    name: str  # Of its curve, its progress bar and its folder.
    stream: seeds.Stream
    revise: loop.Revise | None = None


class Fitter:
    def __init__(self, settings: Settings, run: Run, bars: Bars):
        self._settings, self._run, self._bars = settings, run, bars

    @contextlib.contextmanager
    def fit(
        self,
        learner: loop.Learner,
        jobs: Sequence[Job],
        images: np.ndarray,
        labels: np.ndarray,
        start: Any = None,
        context: tuple[Any, ...] = (),
    ) -> Iterator[Sequence[Any]]:
        """Each job's last state. The checkpoints stay until the block, which saves them, ends."""
        names = [job.name for job in jobs]
        title, folder = ", ".join(names), self._run.scratch / "+".join(names)
        series = checkpoints.Series(folder, self._settings.checkpoint_seconds)
        keys = [seeds.key(self._settings.seed, job.stream) for job in jobs]
        resumed = series.latest(lambda: [jax.eval_shape(learner.init, key, start) for key in keys])
        steps = learner.recipe.steps(len(labels))
        revisers = [job.revise for job in jobs if job.revise]
        run = loop.run(learner, keys, images, labels, resumed, start, context, revisers)
        with self._bars.bar(title, steps, int(resumed[0].step) if resumed else 0) as update:
            for done, states in run:
                epochs, into_epoch = divmod(done, learner.recipe.steps_per_epoch(len(labels)))
                if into_epoch and not backend.on_cpu():
                    continue  # Looking at the state would make the host wait inside an epoch.
                keep = done == steps or series.due()
                # A loss is from before its update, so weights are checked too before they are kept.
                watched = jax.device_get([(s.loss, s.variables if keep else ()) for s in states])
                if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(watched)):
                    raise RunError(
                        f"{title}: the loss stopped being finite by step {done}. The last good "
                        "checkpoint is kept; try a lower --learning-rate, or --precision float32."
                    )
                update(done)
                if keep and done < steps:
                    series.save(done, list(states))
                    self._run.log(
                        {n: curve(s)[:epochs] for n, s in zip(names, states, strict=True)}
                    )
        yield states
        series.discard()


def curve(state: Any) -> list[dict[str, float]]:
    """A point per epoch."""
    lines = {n: np.asarray(x).tolist() for n, x in state._asdict().items() if n in _CURVES}
    epochs = range(len(state.loss))
    return [{"epoch": e} | {name: line[e] for name, line in lines.items()} for e in epochs]
