"""A run's surrogates: trained or loaded, and aimed at the known views."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from gtdp_jax import backend, training
from gtdp_jax.data_pipelines.streams import Images
from gtdp_jax.gradients import mean_gradient
from gtdp_jax.poisoning import whitening
from gtdp_jax.poisoning.crafting import Statistic, Surrogate, aim
from gtdp_jax.runs.folder import Run
from gtdp_jax.tasks import plans, saved, seeds
from gtdp_jax.tasks.classifiers import Classifiers, Request
from gtdp_jax.tasks.trial import Trial

_AUGMENTED_COPIES = 16  # Of each view, with --augment-views.
_CURVATURE_IMAGES = 512


def recipe(trial: Trial) -> dict[str, Any]:
    """All that shapes the surrogates and their aim, apart from the data and the seed."""
    settings, augment = trial.settings, plans.augmentation(trial.case.dataset)
    return {
        "training": trial.surrogate.fingerprint,
        "ensemble": settings.ensemble,
        "precision": settings.precision,
        "views": settings.augment_views == "on" and [_AUGMENTED_COPIES, vars(augment)],
        "whitening": settings.recipe == "strong" and [_CURVATURE_IMAGES, whitening.DAMPING],
    }


class Member(NamedTuple):
    trained: saved.Trained
    whitening: whitening.Whitening | None


class Surrogates:
    def __init__(self, trial: Trial, run: Run, classifiers: Classifiers):
        self._plan, self._run, self._classifiers = trial.surrogate, run, classifiers
        self._case, self._settings = trial.case, trial.settings

    @functools.cached_property
    def clean(self) -> list[Member]:
        requests = self._requests("surrogate", 0, 0)
        with self._run.stopwatch.phase("surrogates"):
            return self._members(self._classifiers.obtain(self._plan, requests, clean=True))

    def retrained(self, restart: int, retraining: int, images: Images) -> list[Member]:
        requests = self._requests(f"retraining-{restart}.{retraining}", restart, retraining)
        with self._run.stopwatch.phase("retraining"):
            return self._members(
                self._classifiers.obtain(self._plan, requests, images, clean=False)
            )

    def aimed(
        self, ensemble: Iterable[Member], precision: str, statistic: Statistic
    ) -> list[Surrogate]:
        case, settings = self._case, self._settings
        views = case.target.images[case.known]
        if settings.augment_views == "on":
            copies = training.to_float(views.repeat(_AUGMENTED_COPIES, axis=0))
            key = seeds.key(settings.seed, seeds.CRAFTING)
            views = np.asarray(plans.augmentation(case.dataset)(key, copies))
        view = training.as_function if statistic is mean_gradient else training.as_features
        compiled = _compiled_aim(statistic, settings.chunk_size)
        return [
            compiled(
                *view(trained.blueprint.build(precision), trained.variables),
                views,
                case.adversarial_class,
            )._replace(whitening=own)
            for trained, own in ensemble
        ]

    def _requests(self, prefix: str, restart: int, retraining: int) -> list[Request]:
        folder = self._run.scratch / "surrogates"
        return [
            Request(
                f"{prefix}-{n}", seeds.surrogate(n, restart, retraining), folder / f"{prefix}-{n}"
            )
            for n in range(self._settings.ensemble)
        ]

    def _members(self, ensemble: Iterable[saved.Trained]) -> list[Member]:
        strong = self._settings.recipe == "strong"
        return [Member(one, self._whitening(one) if strong else None) for one in list(ensemble)]

    def _whitening(self, trained: saved.Trained) -> whitening.Whitening:
        seed, images = self._settings.seed, self._case.dataset.train.images
        drawn = seeds.rng(seed, seeds.CURVATURE).permutation(len(images))[:_CURVATURE_IMAGES]
        augment_key, label_key = jax.random.split(seeds.key(seed, seeds.CURVATURE))
        with self._run.stopwatch.phase("crafting"):
            sample = training.to_float(images[np.sort(drawn)])
            if (augment := self._plan.trainer.augment) is not None:
                sample = jax.jit(augment)(augment_key, sample)
            model = trained.blueprint.build(self._settings.precision)
            network = training.as_function(model, trained.variables)
            return jax.block_until_ready(whitening.measure(label_key, *network, sample))


@functools.cache
def _compiled_aim(statistic: Statistic, chunk_size: int | None) -> Any:
    chunked = functools.partial(statistic, chunk_size=chunk_size)
    return backend.jit(functools.partial(aim, statistic=chunked))
