"""Trains victims and controls on a poison set, under each defence, and writes the report."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gtdp_jax import defenses
from gtdp_jax.data_pipelines.dataset import digest
from gtdp_jax.data_pipelines.streams import Images
from gtdp_jax.errors import OtherRunError
from gtdp_jax.poisoning import scores
from gtdp_jax.poisoning.bases import substitute
from gtdp_jax.report import page
from gtdp_jax.report.tables import row_name
from gtdp_jax.runs import exports, files
from gtdp_jax.runs.folder import Claim, Run
from gtdp_jax.runs.poison_sets import PoisonSet
from gtdp_jax.tasks import old_runs, rulings, saved, seeds, setup
from gtdp_jax.tasks.case import Case
from gtdp_jax.tasks.classifiers import Classifiers, Request
from gtdp_jax.tasks.lineup import Guard, Lineup
from gtdp_jax.tasks.plans import Plan
from gtdp_jax.tasks.progress import Bars
from gtdp_jax.tasks.settings import VictimSettings


def claim(
    settings: VictimSettings,
    case: Case,
    lineup: Lineup,
    *,
    inputs: Mapping[str, Any] = {},
    programs: Mapping[str, Any] = {},
    old_plans: Sequence[Plan] = (),
    old_digests: Mapping[str, str] = {},
) -> Claim:
    """The identity of a run that judges victims, with the task's own parts of it."""
    judged = {
        "the target's views": [case.target.digest, digest(case.known)],
        "the two classes": [case.target_class, case.adversarial_class],
        "the number of victims": settings.victim_runs,
    }
    old = old_runs.Parts(
        [*old_plans, *lineup.plans],
        lineup.guards,
        {"target_digest": case.target.digest, **old_digests},
        case.views_left_out,
    )
    return setup.claim(
        settings,
        case.dataset,
        {**judged, **inputs},
        {**programs, **lineup.programs(case.dataset)},
        old,
    )


class Judging:
    outputs: Sequence[str] = ("poisons.npz", "target.npz", "logits.npz", "metrics.jsonl")

    def __init__(
        self, settings: VictimSettings, case: Case, lineup: Lineup, poisons: PoisonSet, run: Run
    ):
        self._settings, self._case, self._lineup = settings, case, lineup
        self._poisons = poisons.aimed_at(case.target, case.known, str(settings.target_class))
        self._run, self._classifiers = run, Classifiers(settings, case.dataset, run, Bars())

    def check(self) -> None:
        """Refuses a folder whose models were trained under another form of a user's filter."""
        guards = {g.name: g for guard in self._lineup.guards for g in [guard.matches or guard]}
        own = [guard for guard in guards.values() if guard.has_own_rules]
        for plan, guard, poisoned in itertools.product(self._lineup.plans, own, (True, False)):
            images = functools.cache(functools.partial(self._images, guard, poisoned))
            for number in range(self._settings.victim_runs):
                request = self._request(plan, guard, poisoned, number, images)
                assert request.filtering is not None and request.record is not None
                if not request.filtering.stands(request.record):
                    raise OtherRunError(
                        f"{self._run.path} holds a run in which {guard.name} dropped other images "
                        "than it does now. Give another --workdir, or none."
                    )

    def compute(self) -> dict[str, Any]:
        """Saves the poisons, and trains and scores every victim and control."""
        settings, case, poisons, run = self._settings, self._case, self._poisons, self._run
        dataset, target = case.dataset, case.target
        exports.to_run(run.path, poisons, dataset)
        rows = []
        logits: dict[str, np.ndarray] = {}
        for plan, guard in itertools.product(self._lineup.plans, self._lineup.guards):
            victims, controls = (self._judge(plan, guard, poisoned) for poisoned in (True, False))
            rows.append(self._row(plan, guard, victims, controls))
            name = row_name(rows[-1])
            logits |= {name: victims.view_logits, f"clean_{name}": controls.view_logits}
        files.write_arrays(run.path / "logits.npz", views=target.names, known=case.known, **logits)
        return {
            "dataset": dataset.name,
            "synthetic": dataset.synthetic,
            "classes": dataset.classes,
            "target_class": settings.target_class,
            "adversarial_class": settings.adversarial_class,
            "known_views": int(case.known.sum()),
            "known_views_assumed": case.known_assumed,
            "held_out_views": int((~case.known).sum()),
            "train_size": len(dataset.train.labels),
            "poisons": len(poisons.indices),
            "share_of_class": len(poisons.indices)
            / np.isin(dataset.train.labels, poisons.labels).sum(),
            "largest_change": poisons.largest_change(dataset),
            "stated_epsilon": poisons.settings.get("epsilon"),
            "chosen_bases": poisons.settings.get("bases") == "aligned",
            "recipe": poisons.settings.get("recipe"),
            "retrains": poisons.settings.get("retrains"),
            "notes": [*dataset.notes, *case.notes],
            "rows": rows,
        }

    def report(self, results: Mapping[str, Any]) -> bytes:
        poisons, logits = self._poisons, files.read_arrays(self._run.path / "logits.npz")
        target = self._case.target
        # An earlier release may have kept views that are now left out as copies.
        pictures = dict(zip(target.names, target.images, strict=True))
        names, blank = logits["views"].tolist(), np.zeros_like(target.images[0])
        views = np.stack([pictures.get(name, blank) for name in names])
        bases = self._case.dataset.train.images[poisons.indices]
        return page.poisoning(
            results,
            self._settings.record(incidental=False),
            self._run.metrics(),
            page.Views(views, names, logits["known"], logits),
            page.Poisons(poisons.indices, bases, poisons.images),
        )

    def _judge(self, plan: Plan, guard: Guard, poisoned: bool) -> scores.Verdicts:
        views, test = self._case.target.images, self._case.dataset.scored.images
        verdicts = []
        with self._run.stopwatch.phase("victims" if poisoned else "controls"):
            for trained in self._trained(plan, guard, poisoned, range(self._settings.victim_runs)):
                on_views, on_test = (self._classifiers.predict(trained, x) for x in (views, test))
                dropped = np.isin(np.arange(plan.trainer.shape[0]), trained.dropped)
                verdicts.append((on_views, on_test.argmax(-1), dropped))
        return scores.Verdicts(*map(np.stack, zip(*verdicts, strict=True)))

    def _images(self, guard: Guard, poisoned: bool) -> Images:
        clean, poisons = self._case.dataset.train.images, self._poisons
        given = substitute(clean, poisons.indices, poisons.images) if poisoned else clean
        return guard.defense.images(given)

    def _trained(
        self, plain: Plan, guard: Guard, poisoned: bool, numbers: Sequence[int]
    ) -> Iterator[saved.Trained]:
        images = self._images(guard, poisoned)
        requests = [self._request(plain, guard, poisoned, n, lambda: images) for n in numbers]
        return self._classifiers.obtain(guard.plan(plain), requests, images, clean=not poisoned)

    def _request(
        self, plain: Plan, guard: Guard, poisoned: bool, number: int, images: Callable[[], Images]
    ) -> Request:
        plan, labels, run = guard.plan(plain), self._case.dataset.train.labels, self._run
        name = f"{'' if poisoned else 'control-'}{plan.slug}-{number}"
        # The cache has no room for the record of a user's filter, so such controls stay here.
        controls = run.path / "controls" if guard.has_own_rules else run.scratch / "controls"
        home, stream = (run.path / "victims" if poisoned else controls) / name, seeds.victim(number)
        if not guard.defense.drops:
            return Request(name, stream, home)

        def twin(other: Guard) -> saved.Trained:
            [trained] = self._trained(plain, other, poisoned, [number])
            return trained

        defense, rules = guard.defense, guard.rules(plan)
        if guard.matches is not None:
            rules = len(twin(guard.matches).dropped)
            defense = defenses.random_removal(rules / len(labels))
        filtering = rulings.Filtering(
            defense,
            plan,
            seeds.key(self._settings.seed, stream),
            images,
            labels,
            first=lambda: twin(guard.unfiltered).variables,
            folder=run.path / rulings.FOLDER / name if guard.has_own_rules else None,
            stopwatch=run.stopwatch,
        )
        return Request(name, stream, home, filtering, rules)

    def _row(
        self, plan: Plan, guard: Guard, victims: scores.Verdicts, controls: scores.Verdicts
    ) -> dict[str, Any]:
        case = self._case
        target, held_out = case.target, np.flatnonzero(~case.known)
        distances = target.distance_to(case.known)
        near = held_out[np.isfinite(distances[held_out])]
        classes = case.target_class, case.adversarial_class

        def by(groups: Iterable[str], among: np.ndarray) -> list[dict[str, Any]]:
            return scores.breakdown(victims, controls, list(groups), among, case.adversarial_class)

        row = {
            "victim": plan.name,
            "defense": guard.name,
            "target": target.name,
            "epochs": plan.trainer.recipe.epochs,
            "fine_tuned": plan.start is not None,
            **scores.rates(victims, controls, case.known, case.dataset.scored.labels, *classes),
            **(
                scores.removals(victims, controls, self._poisons.indices, case.dataset.train.labels)
                if guard.defense.drops
                else {}
            ),
            "by_view": by(target.names, np.arange(len(target.names))),
            "distance_unit": target.unit,
            "by_distance": by((f"{d:g}" for d in distances), near[np.argsort(distances[near])]),
            "by_condition": {
                name: by(values, held_out) for name, values in target.conditions.items()
            },
        }
        return row | scores.withheld(row)
