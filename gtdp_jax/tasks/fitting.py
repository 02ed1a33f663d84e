"""A training loop as a run needs it: with a bar, curves, checkpoints and a watch on the loss."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from gtdp_jax import backend, loop, sharding
from gtdp_jax.data_pipelines.streams import Images
from gtdp_jax.errors import RunError
from gtdp_jax.runs import checkpoints, files
from gtdp_jax.runs.folder import Run
from gtdp_jax.runs.pace import Pace
from gtdp_jax.tasks import seeds
from gtdp_jax.tasks.progress import Bars
from gtdp_jax.tasks.settings import Settings

_CURVES = ("loss", "accuracy", "tfr", "fidelity_score")
_STEPS_BETWEEN_LOOKS = 50  # A look at the state makes the host wait for an accelerator.


class Job(NamedTuple):
    name: str  # Of its curve, its progress bar and its folder.
    stream: seeds.Stream
    key: str  # A fingerprint of all that shapes it. A checkpoint made under another is dropped.
    revise: loop.Revise | None = None


class Fitter:
    def __init__(self, settings: Settings, run: Run, bars: Bars):
        self._settings, self._run, self._bars = settings, run, bars

    @contextlib.contextmanager
    def fit(
        self,
        learner: loop.Learner,
        jobs: Sequence[Job],
        images: Images,
        labels: np.ndarray,
        start: Any = None,
        context: tuple[Any, ...] = (),
    ) -> Iterator[Sequence[Any]]:
        """Each job's last state. The checkpoints stay until the block, which saves them, ends."""
        like = functools.cache(lambda: jax.eval_shape(learner.init, jax.random.key(0), start))
        for job in jobs:
            if files.sound_json(self._marker(job)) != job.key and not self.resumes_unmarked(job):
                files.remove(self._run.scratch / job.name)
                files.write_json(self._marker(job), job.key)
        states = {job: self._resumed(job.name, like) for job in jobs}
        levels: dict[int, list[Job]] = {}  # A kill, or a change of devices, can leave them uneven.
        for job, state in states.items():
            levels.setdefault(int(state.step) if state else 0, []).append(job)
        with Pace(self._settings.checkpoint_seconds) as pace:
            for first, level in levels.items():
                keys = [seeds.key(self._settings.seed, job.stream) for job in level]
                resumed = [states[job] for job in level] if first else None
                revisers = [job.revise for job in level if job.revise]
                run = loop.run(learner, keys, images, labels, resumed, start, context, revisers)
                names = [job.name for job in level]
                states.update(
                    zip(level, self._watch(learner, names, first, run, pace), strict=True)
                )
            yield list(states.values())
        for job in jobs:
            files.remove(self._run.scratch / job.name)

    def resumes_unmarked(self, job: Job) -> bool:
        """Whether it has a checkpoint from before 0.4.0, of which nobody knows the fingerprint."""
        if not self._run.migrated or files.is_whole(self._marker(job)):
            return False
        return any(job.name in name.split("+") for name in files.names(self._run.scratch))

    def _marker(self, job: Job) -> epath.Path:
        return self._run.scratch / "keys" / f"{job.name}.json"

    def _resumed(self, name: str, like: Callable[[], Any]) -> Any:
        """From the job's own checkpoints, or from those of a pair, which format 1 names a+b."""
        pairs = [n.split("+") for n in files.names(self._run.scratch) if name in n.split("+")]
        for names in [name], *pairs:
            series = checkpoints.Series(self._run.scratch / "+".join(names))
            if states := series.latest(lambda: [like()] * len(names)):  # noqa: B023
                return states[names.index(name)]
        return None

    def _watch(
        self,
        learner: loop.Learner,
        names: Sequence[str],
        first: int,
        run: Iterator[tuple[int, sharding.Dealt]],
        pace: Pace,
    ) -> Sequence[Any]:
        title, steps = ", ".join(names), learner.recipe.steps(learner.shape[0])

        def check(values: Any) -> None:
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(values))):
                raise RunError(
                    f"{title}: the loss stopped being finite by step {done}. The last good "
                    "checkpoint is kept; try a lower --learning-rate, or --precision float32."
                )

        with self._bars.bar(title, steps, first) as update:
            for done, states in run:
                epochs, into_epoch = divmod(done, learner.recipe.steps_per_epoch(learner.shape[0]))
                if into_epoch and done % _STEPS_BETWEEN_LOOKS and not backend.on_cpu():
                    continue
                check(states.pick(lambda state: state.loss))
                update(done)
                if done == steps or pace.due():
                    check([state.variables for state in states])  # A loss predates its update.
                    if done < steps:
                        for name, state in zip(names, states, strict=True):
                            checkpoints.Series(self._run.scratch / name).save(done, [state])
                        curves = (curve(state)[:epochs] for state in states)
                        self._run.log(dict(zip(names, curves, strict=True)))
                        pace.saved()
        return states


def curve(state: Any) -> list[dict[str, float]]:
    """A point per epoch."""
    lines = {n: np.asarray(x).tolist() for n, x in state._asdict().items() if n in _CURVES}
    epochs = range(len(state.loss))
    return [{"epoch": e} | {name: line[e] for name, line in lines.items()} for e in epochs]
