"""--task=upset and --task=angri: train generators, score them beside yardsticks, and report."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from gtdp_jax import backend, inference
from gtdp_jax.errors import RunError
from gtdp_jax.evasion import direct, scores
from gtdp_jax.evasion.pgd import targeted_pgd
from gtdp_jax.evasion.training import Goal, Network
from gtdp_jax.report import evasion as report
from gtdp_jax.report.evasion import Sample
from gtdp_jax.runs import files
from gtdp_jax.runs.folder import Run
from gtdp_jax.tasks import fitting, generators, identity, old_runs, seeds, setup
from gtdp_jax.tasks.classifiers import Classifiers, Request
from gtdp_jax.tasks.evasion_setup import Campaign, prepare
from gtdp_jax.tasks.fitting import Fitter, Job
from gtdp_jax.tasks.progress import Bars
from gtdp_jax.tasks.settings import EvasionSettings

Rows = list[dict[str, Any]]


def run(settings: EvasionSettings) -> None:
    campaign = prepare(settings)
    settings, plans = campaign.settings, campaign.classifiers
    programs = {
        "the classifiers to train against": [plans[name].fingerprint for name in settings.train_on],
        "the victims": [plans[name].fingerprint for name in settings.victims],
        "the generator's training": identity.of_generator(campaign.trainer),
    }
    inputs = {
        "the generator's goals": list(campaign.goals.values()),
        "the yardsticks": settings.yardsticks == "on" and settings.pgd_size,
    }
    old = old_runs.Parts(list(plans.values()))
    claim = setup.claim(settings, campaign.dataset, inputs, programs, old)
    try:
        path, results = setup.carry_out(settings, claim, functools.partial(_Evasion, campaign))
    except FloatingPointError as error:
        raise RunError(f"{error}. The generators trained so far are kept.") from error
    print(report.text(results))
    print(f"\nReport: {path / 'report.html'}")


class _Evasion:
    outputs: Sequence[str] = ("metrics.jsonl", "pictures.npz")

    def __init__(self, campaign: Campaign, run: Run):
        self._campaign, self._run, self._bars = campaign, run, Bars()
        self._settings, self._data = campaign.settings, campaign.dataset
        self._fitter = Fitter(self._settings, run, self._bars)
        self._classifiers = Classifiers(self._settings, self._data, run, self._bars)
        self._network = functools.cache(self._obtain)
        self._generator = functools.cache(self._obtain_generator)

    def check(self) -> None:
        """The run's identity covers all of it."""

    def compute(self) -> dict[str, Any]:
        settings, run = self._settings, self._run
        rows: Rows = []
        for name in self._campaign.goals:
            generator, scored = self._generator(name), run.scratch / f"{name}.json"
            if not files.is_sound(scored):
                files.write_json(scored, self._rows(name, generator))
            rows += files.read_json(scored)
        files.write_arrays(run.path / "pictures.npz", **report.sheets(self._samples))
        return {
            "method": settings.task,
            "recipe": settings.recipe,
            "generator": settings.generator,
            "dataset": self._data.name,
            "synthetic": self._data.synthetic,
            "classes": self._data.classes,
            "train_on": settings.train_on,
            "test_size": len(self._data.scored.labels),
            "notes": self._data.notes,
            "rows": rows,
        }

    def report(self, results: Mapping[str, Any]) -> bytes:
        settings, samples = self._settings.record(incidental=False), self._samples
        return report.page(results, settings, self._run.metrics(), samples)

    @functools.cached_property
    def _samples(self) -> dict[str, Sample]:
        return {name: self._sample(self._generator(name)) for name in self._campaign.goals}

    def _obtain(self, name: str) -> Network:
        plan = self._campaign.classifiers[name]
        home = self._run.path / "victims" / f"{plan.slug}-0"
        with self._run.stopwatch.phase("classifiers"):
            request = Request(plan.slug, seeds.classifier(name), home)
            [trained] = self._classifiers.obtain(plan, [request], clean=True)
        return jax.device_put(inference.as_function(plan.trainer.model, trained.variables))

    def _attack(self, victim: str) -> str:
        """A self attack is on weights that the generator was trained against, under any name."""

        def weights(name: str) -> str:
            return identity.of_variables(self._network(name)[1])

        return "self" if weights(victim) in map(weights, self._settings.train_on) else "cross"

    @property
    def _opponents(self) -> list[Network]:
        return list(map(self._network, self._settings.train_on))

    def _obtain_generator(self, name: str) -> generators.Generator:
        home, context = self._run.path / "generators" / name, (self._opponents,)
        if not generators.is_sound(home):
            goal, trainer = self._campaign.goals[name], self._campaign.trainer
            job = self._job(name)
            files.remove(self._run.scratch / f"{name}.json")
            with (
                self._run.stopwatch.phase("generators"),
                self._fitter.fit(trainer, [job], *self._data.train, goal, context) as [state],
            ):
                weight = float(state.goal.weight if goal.fidelity else goal.weight)  # type: ignore[arg-type]
                trained = state.variables, weight, fitting.curve(state)
                generators.save(home, generators.Generator(self._campaign.blueprint, *trained))
        generator = generators.load_generator(home)
        self._run.log({name: generator.curve})
        return generator

    def _job(self, name: str) -> Job:
        """Its checkpoints hold for as long as the classifiers stay the same."""
        return Job(name, seeds.GENERATOR, identity.of_variables(self._opponents))

    def _rows(self, name: str, generator: generators.Generator) -> Rows:
        attack, settings = self._campaign.trainer.attack, self._settings
        measured = self._score(name, Partial(_perturb(attack), generator.params))
        yardsticks = {}
        if settings.yardsticks == "on":
            fidelity = measured[0]["fidelity_score"]
            with self._run.stopwatch.phase("yardsticks"):
                table = self._direct(f"{name}-direct", Goal(generator.weight, fidelity))
                epsilon = (attack.scale or 2.0) / 2
                search = Partial(targeted_pgd, self._opponents, fidelity, epsilon)
                yardsticks["direct"] = self._score(f"{name}-direct", table)
                yardsticks["pgd"] = self._score(f"{name}-pgd", search, settings.pgd_size)
        return [
            {
                "victim": victim,
                "weight": generator.weight,
                "generator": name,
                "attack": self._attack(victim),
                **measured[number],
                **self._controls[number],
                "yardsticks": {kind: rows[number] for kind, rows in yardsticks.items()},
            }
            for number, victim in enumerate(settings.victims)
        ]

    def _score(self, name: str, perturb: Partial, count: int | None = None) -> Rows:
        victims = list(map(self._network, self._settings.victims))
        images, labels = (array[:count] for array in self._data.scored)
        classes = len(self._data.classes)
        with (
            self._run.stopwatch.phase("scoring" if count is None else "yardsticks"),
            self._bars.bar(f"scoring {name}", len(labels) * (classes - 1), 0) as update,
        ):
            return scores.score(perturb, victims, images, labels, classes, update)

    @functools.cached_property
    def _controls(self) -> Rows:
        """Unperturbed, an image that is misread counts as fooled for one of its wrong classes."""
        (images, labels), rows = self._data.scored, []
        for network in map(self._network, self._settings.victims):
            wrong = float(np.mean(inference.outputs(*network, images).argmax(-1) != labels))
            tfr = wrong / (len(self._data.classes) - 1)
            rows.append({"clean_accuracy": 1 - wrong, "clean_tfr": tfr, "clean_mr": wrong})
        return rows

    def _direct(self, name: str, goal: Goal) -> Partial:
        trainer, (images, labels) = direct.counterpart(self._campaign.trainer), self._data.train
        job, context = self._job(name), (self._opponents,)
        with self._fitter.fit(trainer, [job], images, labels, goal, context) as [state]:
            self._run.log({name: fitting.curve(state)})
        count, classes = min(len(labels), 2 * 10**6 // images[0].size + 1), trainer.num_classes
        targets = (labels[:count] + 1 + np.arange(count) // classes % (classes - 1)) % classes
        fit = backend.jit(direct.rescaled, static_argnums=0)
        params = fit(
            trainer.attack, state.variables, np.asarray(images[:count]), targets, goal.fidelity
        )
        return Partial(_perturb(trainer.attack), params)

    def _sample(self, generator: generators.Generator) -> Sample:
        """The first test image of each of the first classes, steered to each of them."""
        images, labels = self._data.scored
        classes, firsts = (
            x[: 10 if images[0].size < 10**4 else 4] for x in np.unique(labels, return_index=True)
        )
        sources, count = images[firsts], len(classes)
        grey = np.full_like(sources[:1], 128)
        targets = np.repeat(classes, count + 1)
        both = generator.perturb(
            np.tile(np.concatenate([sources, grey]), (count, 1, 1, 1)), targets
        )
        verdicts = inference.outputs(*self._network(self._settings.victims[0]), both).argmax(-1)
        both, verdicts = (
            both.reshape(count, count + 1, *grey.shape[1:]),
            verdicts.reshape(count, -1),
        )
        changes = both.astype(int) - np.concatenate([sources, grey])[None]
        # UPSET's residual is the same for every image, and a grey one clips the least of it.
        shown = changes[:, -1:] if self._settings.task == "upset" else changes[:, : min(3, count)]
        return Sample(classes, sources, both[:, :-1], verdicts[:, :-1], shown.swapaxes(0, 1))


@functools.cache
def _perturb(attack: Any) -> Any:
    """One object for each attack, so that a sweep's generators share their compilations."""
    return attack.perturb
