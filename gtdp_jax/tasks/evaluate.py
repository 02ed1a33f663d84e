"""--task=evaluate: train victims on a saved poison set, under each defence, and report."""

import dataclasses

import numpy as np

from gtdp_jax.data_pipelines.dataset import Dataset, digest
from gtdp_jax.errors import InputError
from gtdp_jax.report import summary
from gtdp_jax.runs import imports
from gtdp_jax.runs.poison_sets import PoisonSet
from gtdp_jax.tasks import case, lineup, setup, sources, victims
from gtdp_jax.tasks.classifiers import Classifiers
from gtdp_jax.tasks.progress import Bars, say
from gtdp_jax.tasks.settings import EvaluateSettings, ExportSettings, GtdpSettings


def run(settings: EvaluateSettings) -> None:
    dataset, poisons = read_poisons(settings)
    found = read_case(settings, dataset, poisons)
    settings = lineup.resolve(found.resolve(settings), dataset)
    models = lineup.make(settings, dataset, len(poisons.indices))
    digests = {
        "target_digest": found.target.digest,
        "poisons_digest": digest(poisons.indices, poisons.images),
    }
    with setup.open_run(settings, dataset, models.plans, **digests, **models.digests) as folder:
        say(f"Run folder: {folder.path}")
        classifiers = Classifiers(settings, dataset, folder, Bars())
        judging = victims.Judging(settings, found, models, poisons, folder, classifiers)
        results = folder.results() or judging.finish()
    print(summary.poisoning_text(results))
    print(f"\nReport: {folder.path / 'report.html'}")


def read_poisons(settings: EvaluateSettings | ExportSettings) -> tuple[Dataset, PoisonSet]:
    if settings.poisons is None or not settings.poisons.exists():
        problem = (
            f"--poisons {settings.poisons} does not exist"
            if settings.poisons
            else f"--task={settings.task} needs --poisons"
        )
        raise InputError(f"{problem}. Give a run folder or an export.")
    dataset = sources.dataset(settings)
    poisons = imports.load(settings.poisons, dataset)
    say(
        f"{len(poisons.indices):,} poisons, at most {poisons.largest_change(dataset)} grey levels "
        "from their bases."
    )
    paths = GtdpSettings().record(incidental=True)  # They are nobody else's business.
    how = {name: value for name, value in poisons.settings.items() if name not in paths}
    return dataset, dataclasses.replace(poisons, settings=how)


def read_case(
    settings: EvaluateSettings | ExportSettings, dataset: Dataset, poisons: PoisonSet
) -> case.Case:
    """--target, or the set's own views. Whichever the poisoner had count as known."""
    if isinstance(settings, ExportSettings) or not settings.adversarial_class:
        labels = np.unique(poisons.labels)
        if len(labels) > 1 and isinstance(settings, EvaluateSettings):
            raise InputError("the poisons are of several classes. Give --adversarial-class.")
        settings = dataclasses.replace(settings, adversarial_class=dataset.classes[labels[0]])
    target = poisons.target if settings.target is None else None
    seed = poisons.settings.get("seed", settings.seed)
    target = target or case.read_target(settings, dataset, seed)
    return case.make(settings, dataset, target, set(poisons.known_digests))
