"""Gets a run its classifiers: from disk if they were trained before, else with checkpoints."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from etils import epath

from gtdp_jax import (
    augment,
    defenses,
    feeding,
    gradients,
    inference,
    loop,
    models,
    recipe,
    sharding,
    training,
)
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.data_pipelines.streams import Images
from gtdp_jax.runs import files
from gtdp_jax.runs.cache import ModelCache
from gtdp_jax.runs.folder import Run
from gtdp_jax.tasks import saved, seeds
from gtdp_jax.tasks.fitting import Fitter, Job, curve
from gtdp_jax.tasks.plans import Plan
from gtdp_jax.tasks.progress import Bars, say
from gtdp_jax.tasks.settings import Settings
from gtdp_jax.training import Trainer

GetImages = Callable[[], Images]  # Called only if there is training to do.


def side_by_side() -> int:
    """Models per device at once. On an H100 two are a tenth faster each, and four no better."""
    return 2 if jax.default_backend() == "gpu" else 1


class Classifiers:
    """Trains on one data set, for one run."""

    def __init__(self, settings: Settings, dataset: Dataset, run: Run, bars: Bars):
        self._settings, self._dataset, self._run = settings, dataset, run
        self._fitter = Fitter(settings, run, bars)
        self._cache = ModelCache(settings.cache_dir, settings.cache_size * 1e9)

    def clean(
        self, plan: Plan, jobs: Sequence[Job], images: GetImages | None = None
    ) -> Iterator[saved.Trained]:
        """Models of the unpoisoned data, which all runs share through the cache.

        Args:
            images: that data as a defence transforms it. The plan's digest must cover the defence.
        """
        images = images or (lambda: self._dataset.train.images)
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
                trained = self._obtain(plan, group, homes, images)
            yield from trained

    def poisoned(
        self, plan: Plan, jobs: Sequence[Job], images: GetImages, folder: epath.Path
    ) -> Iterator[saved.Trained]:
        """Models of these training images, kept in `folder`."""
        for group in _groups(jobs):
            yield from self._obtain(plan, group, [folder / job.name for job in group], images)

    def predict(self, trained: saved.Trained, images: Images) -> np.ndarray:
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
            jax.block_until_ready(states.pick(lambda state: state.loss))
            clock.append(time.monotonic())
        return float(np.diff(clock).min()) * trainer.steps_per_epoch

    def _cache_key(self, plan: Plan, job: Job) -> str:
        return files.fingerprint(
            {
                "data": self._dataset.train_digest,
                "blueprint": dataclasses.asdict(plan.blueprint),
                "trainer": repr(plan.trainer),  # Layers, precision, recipe, augmentation.
                "weights, own code and defence": plan.digest,
                "seed": [self._settings.seed, *job.stream],
                "code": _training_code(),
                "jax": [jax.__version__, jax.default_backend()],
            }
        )

    def _obtain(
        self, plan: Plan, jobs: Sequence[Job], homes: Sequence[epath.Path], images: GetImages
    ) -> list[saved.Trained]:
        places = dict(zip(jobs, homes, strict=True))
        found = {job: saved.load(home) for job, home in places.items() if files.is_whole(home)}
        for job in found:
            say(f"{job.name}: already trained")
        missing = {job: home for job, home in places.items() if job not in found}
        if missing:
            data = images(), self._dataset.train.labels
            with self._fitter.fit(plan.trainer, list(missing), *data, plan.start) as states:
                for (job, home), state in zip(missing.items(), states, strict=True):
                    dropped = tuple(
                        np.flatnonzero(~np.asarray(getattr(state, "keep", True))).tolist()
                    )
                    found[job] = saved.Trained(
                        plan.blueprint, state.variables, curve(state), dropped
                    )
                    saved.save(home, found[job])
        self._run.log({job.name: found[job].curve for job in jobs})
        return [found[job] for job in jobs]


def _groups(jobs: Sequence[Job]) -> list[Sequence[Job]]:
    size = side_by_side() * sharding.device_count()
    return [jobs[start : start + size] for start in range(0, len(jobs), size)]


@functools.cache
def _training_code() -> str:
    """A digest of the source that shapes a model, so that no edit can meet a stale cache."""
    modules = training, loop, feeding, sharding, recipe, augment, gradients, inference, seeds
    sources = [Path(str(module.__file__)) for module in modules]
    for package in models, defenses:
        sources += sorted(Path(str(package.__file__)).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
