"""--task=gtdp: craft poisons, train victims and controls, and report."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from gtdp_jax import backend
from gtdp_jax.poisoning import scores
from gtdp_jax.report import page, summary
from gtdp_jax.runs import files
from gtdp_jax.runs.folder import Run
from gtdp_jax.tasks import saved, seeds, setup
from gtdp_jax.tasks.classifiers import Classifiers
from gtdp_jax.tasks.craft import Crafting
from gtdp_jax.tasks.fitting import Job
from gtdp_jax.tasks.plans import Plan
from gtdp_jax.tasks.progress import Bars, duration, say
from gtdp_jax.tasks.settings import GtdpSettings
from gtdp_jax.tasks.trial import Trial, prepare


def run(settings: GtdpSettings) -> None:
    trial = prepare(settings)
    models = trial.surrogate, *trial.victims
    with setup.open_run(
        trial.settings, trial.dataset, models, target_digest=trial.target.digest
    ) as folder:
        say(f"Run folder: {folder.path}")
        for copy, original in trial.target.copies.items():
            say(f"Leaving out {copy}, a copy of {original}")
        results = folder.results() or _attack(trial, folder)
    print(summary.poisoning_text(results))
    print(f"\nReport: {folder.path / 'report.html'}")


def _attack(trial: Trial, run: Run) -> dict[str, Any]:
    settings, dataset, target, bars = trial.settings, trial.dataset, trial.target, Bars()
    classifiers = Classifiers(settings, dataset, run, bars)
    if backend.on_cpu():
        say(f"Estimated time on this CPU, from nothing: {duration(_estimate(trial, classifiers))}")

    crafting = Crafting(trial, run, classifiers, bars)
    poisons = crafting.poisons()
    images = trial.poisoned_images(poisons)

    def judge(models: Iterable[saved.Trained]) -> scores.Verdicts:
        both = np.concatenate([target.images, dataset.test.images])
        logits = np.stack([classifiers.predict(trained, both) for trained in models])
        views, test = np.split(logits, [len(target.images)], axis=1)
        return scores.Verdicts(views, test.argmax(-1))

    rows = []
    logits: dict[str, np.ndarray] = {}
    for plan in trial.victims:
        victim_jobs, control_jobs = (
            [Job(f"{prefix}{plan.slug}-{n}", seeds.victim(n)) for n in range(settings.victim_runs)]
            for prefix in ("", "control-")
        )
        with run.stopwatch.phase("victims"):
            victims = judge(classifiers.poisoned(plan, victim_jobs, images, run.path / "victims"))
        with run.stopwatch.phase("controls"):
            controls = judge(classifiers.clean(plan, control_jobs))
        rows.append(_row(trial, plan.name, victims, controls))
        logits |= {plan.name: victims.view_logits, f"clean_{plan.name}": controls.view_logits}

    results = {
        "dataset": dataset.name,
        "synthetic": dataset.synthetic,
        "classes": dataset.classes,
        "target_class": settings.target_class,
        "adversarial_class": settings.adversarial_class,
        "known_views": settings.known_views,
        "held_out_views": int((~trial.known).sum()),
        "train_size": len(dataset.train.labels),
        "poisons": len(poisons),
        "largest_change": int(np.abs(poisons.astype(int) - trial.bases).max()),
        "crafting": crafting.arithmetic,
        "rows": rows,
    }
    with run.stopwatch.phase("report"):
        files.write_arrays(run.path / "logits.npz", views=target.names, known=trial.known, **logits)
        html = page.poisoning(
            results,
            settings.record(incidental=False),
            run.metrics(),
            page.Views(target.images, target.names, trial.known, logits),
            page.Poisons(trial.indices, trial.bases, poisons),
        )
        files.write_bytes(run.path / "report.html", html)
    run.finish(results)
    return results


def _row(
    trial: Trial, model: str, victims: scores.Verdicts, controls: scores.Verdicts
) -> dict[str, Any]:
    target, held_out = trial.target, np.flatnonzero(~trial.known)
    distances = target.distance_to(trial.known)

    def by(groups: Iterable[str], among: np.ndarray) -> list[dict[str, Any]]:
        return scores.breakdown(victims, controls, list(groups), among, trial.adversarial_class)

    return {
        "victim": model,
        "defense": trial.settings.defense,
        "target": target.name,
        **scores.rates(
            victims,
            controls,
            trial.known,
            trial.dataset.test.labels,
            trial.target_class,
            trial.adversarial_class,
        ),
        "by_view": by(target.names, np.arange(len(target.names))),
        "distance_unit": target.unit,
        "by_distance": by((f"{d:g}" for d in distances), held_out[np.argsort(distances[held_out])]),
        "by_condition": {name: by(values, held_out) for name, values in target.conditions.items()},
    }


def _estimate(trial: Trial, classifiers: Classifiers) -> float:
    """Seconds for the whole run, from timed training steps, with nothing cached or resumed."""
    s = trial.settings
    epoch = functools.cache(classifiers.seconds_per_epoch)

    def training(plan: Plan) -> float:
        return epoch(plan.trainer) * plan.trainer.recipe.epochs

    per_image = epoch(trial.surrogate.trainer) / len(trial.dataset.train.labels)
    surrogates = s.ensemble * (1 + s.restarts * s.retrains) * training(trial.surrogate)
    # A chunked crafting step makes nine passes over an image where a training step makes three.
    crafting = 3 * per_image * len(trial.indices) * s.steps * s.restarts * s.ensemble
    return surrogates + crafting + 2 * s.victim_runs * sum(map(training, trial.victims))
