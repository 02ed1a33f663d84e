"""Gets a run its classifiers: from disk if they were trained before, else with checkpoints."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from gtdp_jax import sharding, training
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.data_pipelines.streams import Images
from gtdp_jax.errors import DamagedError
from gtdp_jax.runs import files
from gtdp_jax.runs.cache import ModelCache, Whereabouts
from gtdp_jax.runs.folder import Run
from gtdp_jax.tasks import identity, rulings, saved, seeds
from gtdp_jax.tasks.fitting import Fitter, Job, curve
from gtdp_jax.tasks.plans import Plan
from gtdp_jax.tasks.progress import Bars, say
from gtdp_jax.tasks.settings import Settings
from gtdp_jax.training import Trainer


class Request(NamedTuple):
    """One classifier that a run needs.

    Attributes:
        name: of its curve, its progress bar and its checkpoints.
        home: its place in the run's folder, which holds all that resuming needs.
        filtering: the rules by which it drops training images, if it does.
        rules: JSON values that tell those rules from others.
    """

    name: str
    stream: seeds.Stream
    home: epath.Path
    filtering: rulings.Filtering | None = None
    rules: Any = None

    @property
    def record(self) -> epath.Path | None:
        """Where the decisions of a user's own filter are kept."""
        return self.filtering.folder if self.filtering else None


def side_by_side() -> int:
    """Models per device at once. On an H100 two are a tenth faster each, and four no better."""
    return 2 if jax.default_backend() == "gpu" else 1


class Classifiers:
    """Trains on one data set, for one run."""

    def __init__(self, settings: Settings, dataset: Dataset, run: Run, bars: Bars):
        self._settings, self._dataset, self._run = settings, dataset, run
        self._fitter = Fitter(settings, run, bars)
        self._cache = ModelCache(settings.cache_dir, settings.cache_size * 1e9)
        self.whereabouts = Whereabouts(settings.cache_dir, run.path, settings.cache_size > 0)

    def obtain(
        self,
        plan: Plan,
        requests: Sequence[Request],
        images: Images | None = None,
        *,
        clean: bool,
    ) -> Iterator[saved.Trained]:
        """Each classifier: from this run's folder, from another run's or the cache, or trained.

        Args:
            images: the training images, if they are poisoned or transformed.
            clean: whether there are no poisons among them. Such models are copied to the cache,
                since many runs need them. Others are only noted there.
        """
        if plan.trainer.steps == 0:
            yield from (saved.Trained(plan.blueprint, plan.start, []) for _ in requests)
            return
        images = self._dataset.train.images if images is None else images
        data = identity.of_images(images, self._dataset.train.labels)
        size = side_by_side() * sharding.device_count()
        for start in range(0, len(requests), size):
            group = {self._key(plan, data, r): r for r in requests[start : start + size]}
            with contextlib.ExitStack() as stack:
                entries = {
                    key: stack.enter_context(self._cache.entry(key, _waiting(request)))
                    for key, request in group.items()
                    if clean and request.record is None
                }
                found = {key: self._find(key, r, entries.get(key)) for key, r in group.items()}
                missing = {key: group[key] for key, trained in found.items() if trained is None}
                if missing:
                    found |= self._train(plan, missing, images, entries)
            models = {group[key].name: trained for key, trained in found.items() if trained}
            self._run.log({name: trained.curve for name, trained in models.items()})
            yield from models.values()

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

    def _key(self, plan: Plan, data: str, request: Request) -> str:
        seed = jax.random.key_data(seeds.key(self._settings.seed, request.stream)).tolist()
        return files.fingerprint([plan.fingerprint, data, seed, request.rules])

    def _find(self, key: str, request: Request, entry: epath.Path | None) -> saved.Trained | None:
        trained = _read(request.home, key, or_unmarked=self._run.migrated)
        source = entry or self.whereabouts.find(key)
        if trained is None and source is not None and self._borrow_rulings(request, source):
            trained = _read(source, key, or_unmarked=False)
            if trained is not None:
                saved.save(request.home, trained, key)
        if trained is not None:
            say(f"{request.name}: already trained")
        return trained

    def _borrow_rulings(self, request: Request, source: epath.Path) -> bool:
        """Whether a user's filter would decide as it did for the model at `source`."""
        if request.filtering is None or request.record is None:
            return True
        theirs = source.parent.parent / rulings.FOLDER / source.name
        if theirs == request.record or not files.names(theirs):
            return False
        if stands := request.filtering.stands(theirs):
            files.copy(theirs, request.record)
        return stands

    def _train(
        self, plan: Plan, missing: dict[str, Request], images: Images, entries: dict[str, Any]
    ) -> dict[str, saved.Trained]:
        jobs = [
            Job(r.name, r.stream, key, r.filtering.revise if r.filtering else None)
            for key, r in missing.items()
        ]
        unverified = [job.key for job in jobs if self._fitter.resumes_unmarked(job)]
        found, labels = {}, self._dataset.train.labels
        with self._fitter.fit(plan.trainer, jobs, images, labels, plan.start) as states:
            for (key, request), state in zip(missing.items(), states, strict=True):
                dropped = tuple(np.flatnonzero(~np.asarray(getattr(state, "keep", True))).tolist())
                found[key] = saved.Trained(plan.blueprint, state.variables, curve(state), dropped)
                saved.save(request.home, found[key], None if key in unverified else key)
                if key in entries and key not in unverified:
                    saved.save(entries[key], found[key], key)
                elif not request.home.is_relative_to(self._run.scratch):
                    self.whereabouts.note(key, request.home)
        return found


def _read(folder: epath.Path, key: str, *, or_unmarked: bool) -> saved.Trained | None:
    """The model in `folder`, if it is whole and has this key. Before 0.4.0, models had none."""
    try:
        if files.is_whole(folder) and saved.key(folder) in (key, *[None] * or_unmarked):
            return saved.load(folder)
    except DamagedError:
        say(f"The model in {folder} is damaged, so it will be made again.")
    return None


def _waiting(request: Request) -> Callable[[], None]:
    return functools.partial(say, f"{request.name}: another run is training it")
