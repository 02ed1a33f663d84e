"""Trains victims and controls on a poison set, under each defence, and writes the report."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gtdp_jax import defenses, loop
from gtdp_jax.data_pipelines.streams import Images
from gtdp_jax.poisoning import scores
from gtdp_jax.poisoning.bases import substitute
from gtdp_jax.report import page, summary
from gtdp_jax.runs import exports, files
from gtdp_jax.runs.folder import Run
from gtdp_jax.runs.poison_sets import PoisonSet
from gtdp_jax.tasks import saved, seeds
from gtdp_jax.tasks.case import Case
from gtdp_jax.tasks.classifiers import Classifiers
from gtdp_jax.tasks.fitting import Job
from gtdp_jax.tasks.lineup import Guard, Lineup
from gtdp_jax.tasks.plans import Plan
from gtdp_jax.tasks.settings import VictimSettings


class Judging:
    def __init__(
        self,
        settings: VictimSettings,
        case: Case,
        lineup: Lineup,
        poisons: PoisonSet,
        run: Run,
        classifiers: Classifiers,
    ):
        self._settings, self._case, self._lineup = settings, case, lineup
        self._poisons = poisons.aimed_at(case.target, case.known, str(settings.target_class))
        self._run, self._classifiers = run, classifiers

    def finish(self, **extras: Any) -> dict[str, Any]:
        """Saves the poisons, trains and scores everything, and writes the results with `extras`."""
        settings, case, poisons, run = self._settings, self._case, self._poisons, self._run
        dataset, target = case.dataset, case.target
        exports.to_run(run.path, poisons, dataset)
        rows = []
        logits: dict[str, np.ndarray] = {}
        for plan in self._lineup.plans:
            for guard in self._lineup.guards:
                victims, controls = (
                    self._judge(plan, guard, poisoned) for poisoned in (True, False)
                )
                rows.append(self._row(plan, guard, victims, controls))
                name = summary.row_name(rows[-1])
                logits |= {name: victims.view_logits, f"clean_{name}": controls.view_logits}
        results = {
            "dataset": dataset.name,
            "synthetic": dataset.synthetic,
            "classes": dataset.classes,
            "target_class": settings.target_class,
            "adversarial_class": settings.adversarial_class,
            "known_views": settings.known_views,
            "held_out_views": int((~case.known).sum()),
            "train_size": len(dataset.train.labels),
            "poisons": len(poisons.indices),
            "share_of_class": len(poisons.indices)
            / np.isin(dataset.train.labels, poisons.labels).sum(),
            "largest_change": poisons.largest_change(dataset),
            "stated_epsilon": poisons.settings.get("epsilon"),
            "chosen_bases": poisons.settings.get("bases") == "aligned",
            **extras,
            "rows": rows,
        }
        with run.stopwatch.phase("report"):
            files.write_arrays(
                run.path / "logits.npz", views=target.names, known=case.known, **logits
            )
            html = page.poisoning(
                results,
                settings.record(incidental=False),
                run.metrics(),
                page.Views(target.images, target.names, case.known, logits),
                page.Poisons(
                    poisons.indices, dataset.train.images[poisons.indices], poisons.images
                ),
            )
            files.write_bytes(run.path / "report.html", html)
        run.finish(results)
        return results

    def _judge(self, plan: Plan, guard: Guard, poisoned: bool) -> scores.Verdicts:
        views, test = self._case.target.images, self._case.dataset.test.images
        verdicts = []
        with self._run.stopwatch.phase("victims" if poisoned else "controls"):
            for trained in self._trained(plan, guard, poisoned, range(self._settings.victim_runs)):
                on_views, on_test = (self._classifiers.predict(trained, x) for x in (views, test))
                dropped = np.isin(np.arange(plan.trainer.shape[0]), trained.dropped)
                verdicts.append((on_views, on_test.argmax(-1), dropped))
        return scores.Verdicts(*map(np.stack, zip(*verdicts, strict=True)))

    def _trained(
        self, plain: Plan, guard: Guard, poisoned: bool, numbers: Sequence[int]
    ) -> Iterator[saved.Trained]:
        plan, (clean, labels), poisons = guard.plan(plain), self._case.dataset.train, self._poisons

        @functools.cache
        def images() -> Images:
            given = substitute(clean, poisons.indices, poisons.images) if poisoned else clean
            return guard.defense.images(given)

        def twin(other: Guard, number: int) -> saved.Trained:
            [trained] = self._trained(plain, other, poisoned, [number])
            return trained

        def revise(number: int, epoch: int, state: Any) -> Any:
            def first() -> Any:
                return twin(guard.unfiltered, number).variables

            defense = guard.defense
            if guard.matches is not None and epoch == 0:
                defense = defenses.random_removal(
                    len(twin(guard.matches, number).dropped) / len(labels)
                )
            key = seeds.key(self._settings.seed, seeds.victim(number))
            with self._run.stopwatch.phase("filtering"):
                return defense.revise(plan.trainer, key, images(), labels, first, epoch, state)

        def job(number: int) -> Job:
            name = f"{'' if poisoned else 'control-'}{plan.slug}-{number}"
            reviser: loop.Revise = functools.partial(revise, number)
            return Job(name, seeds.victim(number), reviser if guard.defense.drops else None)

        jobs = list(map(job, numbers))
        if poisoned:
            return self._classifiers.poisoned(plan, jobs, images, self._run.path / "victims")
        return self._classifiers.clean(plan, jobs, images)

    def _row(
        self, plan: Plan, guard: Guard, victims: scores.Verdicts, controls: scores.Verdicts
    ) -> dict[str, Any]:
        case = self._case
        target, held_out = case.target, np.flatnonzero(~case.known)
        distances = target.distance_to(case.known)
        classes = case.target_class, case.adversarial_class

        def by(groups: Iterable[str], among: np.ndarray) -> list[dict[str, Any]]:
            return scores.breakdown(victims, controls, list(groups), among, case.adversarial_class)

        return {
            "victim": plan.name,
            "defense": guard.name,
            "target": target.name,
            **scores.rates(victims, controls, case.known, case.dataset.test.labels, *classes),
            **(
                scores.removals(victims, controls, self._poisons.indices)
                if guard.defense.drops
                else {}
            ),
            "by_view": by(target.names, np.arange(len(target.names))),
            "distance_unit": target.unit,
            "by_distance": by(
                (f"{d:g}" for d in distances), held_out[np.argsort(distances[held_out])]
            ),
            "by_condition": {
                name: by(values, held_out) for name, values in target.conditions.items()
            },
        }
