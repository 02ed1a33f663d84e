"""--task=train: one clean classifier. It is the first control of a `gtdp` run with its settings."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from gtdp_jax import backend
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.poisoning import scores
from gtdp_jax.report import page, summary
from gtdp_jax.runs.folder import Run
from gtdp_jax.tasks import catalog, old_runs, plans, seeds, setup, sources
from gtdp_jax.tasks.classifiers import Classifiers, Request
from gtdp_jax.tasks.progress import Bars, duration, say
from gtdp_jax.tasks.settings import Settings


def run(settings: Settings) -> None:
    dataset = sources.dataset(settings)
    epochs = catalog.recipe(settings.model, settings.epochs).epochs
    settings = setup.resolve(settings, dataset, [epochs], [settings.model])
    plan = plans.make(settings, dataset, settings.model, settings.weights)
    plans.check_mirror(settings, [plan])
    programs = {f"the training of {plan.name}": plan.fingerprint}
    claim = setup.claim(settings, dataset, {}, programs, old_runs.Parts([plan]))
    work = functools.partial(_Training, settings, dataset, plan)
    path, results = setup.carry_out(settings, claim, work)
    print(summary.training_text(results))
    print(f"\nReport: {path / 'report.html'}")
    print(f"To use it: --task=predict --checkpoint {path} --images PHOTOS")


class _Training:
    outputs: Sequence[str] = ("metrics.jsonl", "classifier/classifier.json")

    def __init__(self, settings: Settings, dataset: Dataset, plan: plans.Plan, run: Run):
        self._settings, self._dataset, self._plan, self._run = settings, dataset, plan, run

    def check(self) -> None:
        """The run's identity covers all of it."""

    def compute(self) -> dict[str, Any]:
        dataset, plan, run = self._dataset, self._plan, self._run
        classifiers = Classifiers(self._settings, dataset, run, Bars())
        if backend.on_cpu():
            seconds = classifiers.seconds_per_epoch(plan.trainer) * plan.trainer.recipe.epochs
            say(f"Estimated time on this CPU: {duration(seconds)}")
        request = Request(plan.slug, seeds.victim(0), run.path / "classifier")
        with run.stopwatch.phase("training"):
            [trained] = classifiers.obtain(plan, [request], clean=True)

        images, labels = dataset.scored
        correct = classifiers.predict(trained, images).argmax(-1) == labels
        return {
            "dataset": dataset.name,
            "synthetic": dataset.synthetic,
            "train_size": len(dataset.train.labels),
            "test_size": len(labels),
            "notes": dataset.notes,
            "rows": [
                {"model": plan.name, "validation_accuracy": scores.estimate(correct[None].mean(1))}
            ],
        }

    def report(self, results: Mapping[str, Any]) -> bytes:
        return page.training(results, self._settings.record(incidental=False), self._run.metrics())
