"""--task=evaluate: train victims on a saved poison set, under each defence, and report."""

import dataclasses
import functools

import numpy as np

from gtdp_jax.data_pipelines import copies, targets
from gtdp_jax.data_pipelines.dataset import Dataset, digest
from gtdp_jax.errors import InputError
from gtdp_jax.report import summary
from gtdp_jax.runs import imports
from gtdp_jax.runs.poison_sets import PoisonSet
from gtdp_jax.tasks import case, lineup, plans, provenance, setup, sources, victims
from gtdp_jax.tasks.progress import say
from gtdp_jax.tasks.settings import EvaluateSettings, ExportSettings, GtdpSettings


def run(settings: EvaluateSettings) -> None:
    dataset, poisons = read_poisons(settings)
    found = read_case(settings, dataset, poisons)
    settings = lineup.resolve(found.resolve(settings), dataset)
    models = lineup.make(settings, dataset, len(poisons.indices), poisons.largest_change(dataset))
    plans.check_mirror(settings, models.plans)
    pixels = digest(poisons.indices, poisons.images)
    claim = victims.claim(
        settings,
        found,
        models,
        inputs={"the poisons": pixels},
        old_digests={"poisons_digest": pixels},
    )
    judging = functools.partial(victims.Judging, settings, found, models, poisons)
    path, results = setup.carry_out(settings, claim, judging)
    print(summary.poisoning_text(results))
    print(f"\nReport: {path / 'report.html'}")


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
    paths = set(GtdpSettings().record(incidental=True)) - {"chosen", "victim_epochs"}
    how = {name: value for name, value in poisons.settings.items() if name not in paths}
    if provenance.recorded(settings.poisons).get("fine_tuned_victims"):
        how["fine_tuned_victims"] = True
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
    if settings.target is None and poisons.target is not None:
        target = targets.distinct(poisons.target)
    else:
        target = case.read_target(settings, dataset, poisons.settings.get("seed", settings.seed))
    if not poisons.known_digests:
        found = case.make(settings, dataset, target)
        # A run of ours that has lost its views still has the names of the known ones.
        return dataclasses.replace(found, known_assumed=not poisons.settings.get("known_files"))

    known = np.array([digest(view) in poisons.known_digests for view in target.images])
    at_hand = poisons.target.images[poisons.target.known] if poisons.target else target.images[:0]
    if len(at_hand):
        known |= copies.originals(target.images, at_hand) >= 0
    found = case.make(settings, dataset, target, known)
    unseen = set(poisons.known_digests) - set(map(digest, [*at_hand, *target.images]))
    note = (
        f"The poison set has only checksums of {len(unseen)} more views that its poisoner knew. If "
        "--target has them in another encoding or size, they are counted as held out."
    )
    return dataclasses.replace(found, notes=(*found.notes, note)) if unseen else found
