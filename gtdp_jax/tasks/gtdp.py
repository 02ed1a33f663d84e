"""--task=gtdp: craft poisons, train victims and controls, and report."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from gtdp_jax import backend
from gtdp_jax.data_pipelines.dataset import digest
from gtdp_jax.report import summary
from gtdp_jax.runs.folder import Run
from gtdp_jax.runs.poison_sets import PoisonSet
from gtdp_jax.tasks import craft, setup, victims
from gtdp_jax.tasks.classifiers import Classifiers
from gtdp_jax.tasks.plans import Plan
from gtdp_jax.tasks.progress import Bars, duration, say
from gtdp_jax.tasks.settings import GtdpSettings
from gtdp_jax.tasks.trial import Trial, prepare


def run(settings: GtdpSettings) -> None:
    trial = prepare(settings)
    claim = victims.claim(
        trial.settings,
        trial.case,
        trial.lineup,
        programs={"the crafting of the poisons": craft.fingerprint(trial)},
        old_plans=[trial.surrogate],
        old_digests={} if settings.setup is None else {"bases_digest": digest(trial.indices)},
    )
    path, results = setup.carry_out(trial.settings, claim, functools.partial(_Attack, trial))
    print(summary.poisoning_text(results))
    print(f"\nReport: {path / 'report.html'}")


class _Attack:
    outputs: Sequence[str] = victims.Judging.outputs

    def __init__(self, trial: Trial, run: Run):
        self._trial, self._run, bars = trial, run, Bars()
        self._classifiers = Classifiers(trial.settings, trial.case.dataset, run, bars)
        self._crafting = craft.Crafting(trial, run, self._classifiers, bars)

    def check(self) -> None:
        if crafted := self._crafting.stored():
            self._judging(crafted).check()

    def compute(self) -> dict[str, Any]:
        if backend.on_cpu():
            seconds = _estimate(self._trial, self._classifiers)
            say(f"Estimated time on this CPU, from nothing: {duration(seconds)}")
        crafted = self._crafting.poisons()
        return self._judging(crafted).compute() | {"crafting": crafted.arithmetic}

    def report(self, results: Mapping[str, Any]) -> bytes:
        return self._judging(self._crafting.stored() or self._crafting.poisons()).report(results)

    def _judging(self, crafted: craft.Crafted) -> victims.Judging:
        settings, case, lineup = self._trial.settings, self._trial.case, self._trial.lineup
        how = settings.record(incidental=False) | {
            "train_digest": case.dataset.train_digest,
            "chosen": settings.chosen,
            "victim_epochs": settings.victim_epochs,
            "fine_tuned_victims": settings.victim_weights is not None,
        }
        labels = case.dataset.train.labels[crafted.indices]
        poisons = PoisonSet(crafted.indices, crafted.images, labels, how)
        return victims.Judging(settings, case, lineup, poisons, self._run)


def _estimate(trial: Trial, classifiers: Classifiers) -> float:
    """Seconds for the whole run, from timed training steps, with nothing cached or resumed."""
    s = trial.settings
    epoch = functools.cache(classifiers.seconds_per_epoch)

    def training(plan: Plan) -> float:
        return epoch(plan.trainer) * plan.trainer.recipe.epochs

    per_image = epoch(trial.surrogate.trainer) / len(trial.case.dataset.train.labels)
    surrogates = s.ensemble * (1 + s.restarts * s.retrains) * training(trial.surrogate)
    # A chunked crafting step makes nine passes over an image where a training step makes three.
    crafting = 3 * per_image * len(trial.indices) * s.passes
    judging = 2 * s.victim_runs * len(trial.lineup.guards) * sum(map(training, trial.lineup.plans))
    return judging + (0 if s.recipe == "random-noise" else surrogates + crafting)
