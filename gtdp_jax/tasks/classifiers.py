"""Gets a run its classifiers: from disk if they were trained before, else with checkpoints."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from gtdp_jax import augment, backend, models, training
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.errors import RunError
from gtdp_jax.runs import checkpoints, files
from gtdp_jax.runs.cache import ModelCache
from gtdp_jax.runs.folder import Run
from gtdp_jax.tasks import saved, seeds
from gtdp_jax.tasks.plans import Plan
from gtdp_jax.tasks.progress import Bars, say
from gtdp_jax.tasks.settings import Settings
from gtdp_jax.training import Trainer, TrainState


class Job(NamedTuple):
    name: str  # Of its curve, its progress bar and its folder.
    stream: seeds.Stream


def side_by_side() -> int:
    """Models to train at once. On an H100 two are a tenth faster each, and four no better."""
    return 2 if jax.default_backend() == "gpu" else 1


class Classifiers:
    """Trains on one data set, for one run."""

    def __init__(self, settings: Settings, dataset: Dataset, run: Run, bars: Bars):
        self._settings, self._dataset, self._run, self._bars = settings, dataset, run, bars
        self._cache = ModelCache(settings.cache_dir, settings.cache_size * 1e9)

    def clean(self, plan: Plan, jobs: Sequence[Job]) -> Iterator[saved.Trained]:
        """Models of the unpoisoned data, which all runs share through the cache."""
        if plan.trainer.steps == 0:
            yield from (saved.Trained(plan.blueprint, plan.start, []) for _ in jobs)
            return
        for group in _groups(jobs):
            with contextlib.ExitStack() as stack:
                homes = []
                for job in group:
                    waiting = functools.partial(say, f"{job.name}: another run is training it")
                    entry = self._cache.entry(self._cache_key(plan, job), waiting)
                    homes.append(stack.enter_context(entry))
                trained = self._obtain(plan, group, homes, self._dataset.train.images)
            yield from trained

    def poisoned(
        self, plan: Plan, jobs: Sequence[Job], images: np.ndarray, folder: epath.Path
    ) -> Iterator[saved.Trained]:
        """Models of these training images, kept in `folder`."""
        for group in _groups(jobs):
            yield from self._obtain(plan, group, [folder / job.name for job in group], images)

    def predict(self, trained: saved.Trained, images: np.ndarray) -> np.ndarray:
        model = trained.blueprint.build(self._settings.precision)
        with self._run.stopwatch.phase("evaluation"):
            return training.predict(model, trained.variables, images)

    def seconds_per_epoch(self, trainer: Trainer) -> float:
        """An estimate for a CPU, from a few steps of the program that training will use."""
        if trainer.steps < 2:  # The first step is all compilation.
            trainer = dataclasses.replace(
                trainer, recipe=dataclasses.replace(trainer.recipe, epochs=2)
            )
        clock = [time.monotonic()]
        for _, states in itertools.islice(
            trainer.run([jax.random.key(0)], *self._dataset.train), 4
        ):
            jax.block_until_ready(states)
            clock.append(time.monotonic())
        return float(np.diff(clock).min()) * trainer.steps_per_epoch

    def _cache_key(self, plan: Plan, job: Job) -> str:
        return files.fingerprint(
            {
                "data": self._dataset.train_digest,
                "blueprint": dataclasses.asdict(plan.blueprint),
                "trainer": repr(plan.trainer),  # Layers, precision, recipe, augmentation.
                "start and own code": plan.digest,
                "seed": [self._settings.seed, *job.stream],
                "code": _training_code(),
                "jax": [jax.__version__, jax.default_backend()],
            }
        )

    def _obtain(
        self, plan: Plan, jobs: Sequence[Job], homes: Sequence[epath.Path], images: np.ndarray
    ) -> list[saved.Trained]:
        found = {job: saved.load(h) for job, h in zip(jobs, homes, strict=True) if h.exists()}
        for job in found:
            say(f"{job.name}: already trained")
        missing = {job: home for job, home in zip(jobs, homes, strict=True) if job not in found}
        if missing:
            series = checkpoints.Series(
                self._run.scratch / "+".join(job.name for job in missing),
                self._settings.checkpoint_seconds,
            )
            states = self._train(plan, list(missing), images, series)
            for (job, home), state in zip(missing.items(), states, strict=True):
                curve = _curve(state, len(state.loss))
                found[job] = saved.Trained(plan.blueprint, state.variables, curve)
                saved.save(home, found[job])
            series.discard()
        self._run.log({job.name: found[job].curve for job in jobs})
        return [found[job] for job in jobs]

    def _train(
        self, plan: Plan, jobs: Sequence[Job], images: np.ndarray, series: checkpoints.Series
    ) -> Sequence[TrainState]:
        trainer, title = plan.trainer, ", ".join(job.name for job in jobs)
        keys = [seeds.key(self._settings.seed, job.stream) for job in jobs]
        resumed = series.latest(lambda: [jax.eval_shape(trainer.init, key) for key in keys])
        start = int(resumed[0].step) if resumed else 0
        with self._bars.bar(title, trainer.steps, start) as update:
            labels = self._dataset.train.labels
            for done, states in trainer.run(keys, images, labels, resumed, plan.start):
                epochs, into_epoch = divmod(done, trainer.steps_per_epoch)
                if into_epoch and not backend.on_cpu():
                    continue  # Looking at the state would make the host wait inside an epoch.
                keep = done == trainer.steps or series.due()
                # A loss is from before its update, so weights are checked too before they are kept.
                watched = jax.device_get([(s.loss, s.variables if keep else ()) for s in states])
                if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(watched)):
                    raise RunError(
                        f"{title}: the loss stopped being finite by step {done}. The last good "
                        "checkpoint is kept; try a lower --learning-rate, or --precision float32."
                    )
                update(done)
                if keep and done < trainer.steps:
                    series.save(done, list(states))
                    self._run.log(
                        {j.name: _curve(s, epochs) for j, s in zip(jobs, states, strict=True)}
                    )
        return states


def _groups(jobs: Sequence[Job]) -> list[Sequence[Job]]:
    size = side_by_side()
    return [jobs[start : start + size] for start in range(0, len(jobs), size)]


def _curve(state: TrainState, epochs: int) -> list[dict[str, float]]:
    loss, accuracy = np.asarray(state.loss).tolist(), np.asarray(state.accuracy).tolist()
    return [{"epoch": e, "loss": loss[e], "accuracy": accuracy[e]} for e in range(epochs)]


@functools.cache
def _training_code() -> str:
    """A digest of the source that shapes a model, so that no edit can meet a stale cache."""
    sources = [Path(str(module.__file__)) for module in (training, augment, seeds)]
    sources += sorted(Path(models.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
