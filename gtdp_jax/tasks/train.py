"""--task=train: one clean classifier. It is the first control of a `gtdp` run with its settings."""

from typing import Any

from gtdp_jax import backend
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.poisoning import scores
from gtdp_jax.report import page, summary
from gtdp_jax.runs import files
from gtdp_jax.runs.folder import Run
from gtdp_jax.tasks import plans, saved, seeds, setup, sources
from gtdp_jax.tasks.classifiers import Classifiers
from gtdp_jax.tasks.fitting import Job
from gtdp_jax.tasks.progress import Bars, duration, say
from gtdp_jax.tasks.settings import Settings


def run(settings: Settings) -> None:
    dataset = sources.dataset(settings)
    settings = setup.resolve(settings, dataset, [settings.model])
    plan = plans.make(settings, dataset, settings.model, settings.weights)
    with setup.open_run(settings, dataset, [plan]) as folder:
        say(f"Run folder: {folder.path}")
        results = folder.results() or _train(settings, dataset, plan, folder)
    print(summary.training_text(results))
    print(f"\nReport: {folder.path / 'report.html'}")
    print(f"To use it: --task=predict --checkpoint {folder.path} --images PHOTOS")


def _train(settings: Settings, dataset: Dataset, plan: plans.Plan, run: Run) -> dict[str, Any]:
    classifiers = Classifiers(settings, dataset, run, Bars())
    if backend.on_cpu():
        seconds = classifiers.seconds_per_epoch(plan.trainer) * plan.trainer.recipe.epochs
        say(f"Estimated time on this CPU: {duration(seconds)}")
    with run.stopwatch.phase("training"):
        [trained] = classifiers.clean(plan, [Job(plan.slug, seeds.victim(0))])
    files.remove(run.path / "classifier")
    saved.save(run.path / "classifier", trained)

    correct = classifiers.predict(trained, dataset.test.images).argmax(-1) == dataset.test.labels
    results = {
        "dataset": dataset.name,
        "synthetic": dataset.synthetic,
        "train_size": len(dataset.train.labels),
        "test_size": settings.test_size,
        "rows": [
            {"model": plan.name, "validation_accuracy": scores.estimate(correct[None].mean(1))}
        ],
    }
    with run.stopwatch.phase("report"):
        html = page.training(results, settings.record(incidental=False), run.metrics())
        files.write_bytes(run.path / "report.html", html)
    run.finish(results)
    return results
