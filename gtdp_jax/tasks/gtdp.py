"""--task=gtdp: craft poisons, train victims and controls, and report."""

import functools
from typing import Any

from gtdp_jax import backend
from gtdp_jax.data_pipelines.dataset import digest
from gtdp_jax.report import summary
from gtdp_jax.runs.folder import Run
from gtdp_jax.runs.poison_sets import PoisonSet
from gtdp_jax.tasks import setup, victims
from gtdp_jax.tasks.classifiers import Classifiers
from gtdp_jax.tasks.craft import Crafting
from gtdp_jax.tasks.plans import Plan
from gtdp_jax.tasks.progress import Bars, duration, say
from gtdp_jax.tasks.settings import GtdpSettings
from gtdp_jax.tasks.trial import Trial, prepare


def run(settings: GtdpSettings) -> None:
    trial = prepare(settings)
    case, models = trial.case, (trial.surrogate, *trial.lineup.plans)
    digests = {"target_digest": case.target.digest, **trial.lineup.digests}
    if settings.setup is not None:
        digests["bases_digest"] = digest(trial.indices)
    with setup.open_run(trial.settings, case.dataset, models, **digests) as folder:
        say(f"Run folder: {folder.path}")
        results = folder.results() or _attack(trial, folder)
    print(summary.poisoning_text(results))
    print(f"\nReport: {folder.path / 'report.html'}")


def _attack(trial: Trial, run: Run) -> dict[str, Any]:
    settings, dataset, bars = trial.settings, trial.case.dataset, Bars()
    classifiers = Classifiers(settings, dataset, run, bars)
    if backend.on_cpu():
        say(f"Estimated time on this CPU, from nothing: {duration(_estimate(trial, classifiers))}")
    crafting = Crafting(trial, run, classifiers, bars)
    how = settings.record(incidental=False) | {"train_digest": dataset.train_digest}
    indices = crafting.indices
    poisons = PoisonSet(indices, crafting.poisons(), dataset.train.labels[indices], how)
    judging = victims.Judging(settings, trial.case, trial.lineup, poisons, run, classifiers)
    return judging.finish(crafting=crafting.arithmetic)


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
