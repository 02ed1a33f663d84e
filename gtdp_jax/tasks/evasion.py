"""--task=upset and --task=angri: train generators, score them beside yardsticks, and report."""

import functools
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
from gtdp_jax.runs import files
from gtdp_jax.runs.folder import Run
from gtdp_jax.tasks import fitting, generators, saved, seeds, setup
from gtdp_jax.tasks.classifiers import Classifiers
from gtdp_jax.tasks.evasion_setup import Campaign, prepare
from gtdp_jax.tasks.fitting import Fitter, Job
from gtdp_jax.tasks.progress import Bars, say
from gtdp_jax.tasks.settings import EvasionSettings

Rows = list[dict[str, Any]]


def run(settings: EvasionSettings) -> None:
    campaign = prepare(settings)
    plans = list(campaign.classifiers.values())
    with setup.open_run(campaign.settings, campaign.dataset, plans) as folder:
        say(f"Run folder: {folder.path}")
        try:
            results = folder.results() or _Evasion(campaign, folder).results()
        except FloatingPointError as error:
            raise RunError(f"{error}. The generators trained so far are kept.") from error
    print(report.text(results))
    print(f"\nReport: {folder.path / 'report.html'}")


class _Evasion:
    def __init__(self, campaign: Campaign, run: Run):
        self._campaign, self._run, self._bars = campaign, run, Bars()
        self._settings, self._data = campaign.settings, campaign.dataset
        self._fitter = Fitter(self._settings, run, self._bars)
        self._classifiers = Classifiers(self._settings, self._data, run, self._bars)
        self._network = functools.cache(self._obtain)

    def results(self) -> dict[str, Any]:
        settings, run = self._settings, self._run
        rows: Rows = []
        samples = {}
        for name, goal in self._campaign.goals.items():
            generator = self._generator(name, goal)
            scored = run.scratch / f"{name}.json"
            if not files.is_whole(scored):
                files.write_json(scored, self._rows(name, generator))
            rows += files.read_json(scored)
            with run.stopwatch.phase("report"):
                samples[name] = self._sample(generator)
        results = {
            "method": settings.task,
            "recipe": settings.recipe,
            "generator": settings.generator,
            "dataset": self._data.name,
            "synthetic": self._data.synthetic,
            "classes": self._data.classes,
            "train_on": settings.train_on,
            "test_size": settings.test_size,
            "rows": rows,
        }
        with run.stopwatch.phase("report"):
            html = report.page(results, settings.record(incidental=False), run.metrics(), samples)
            files.write_bytes(run.path / "report.html", html)
            files.write_arrays(run.path / "pictures.npz", **report.sheets(samples))
        run.finish(results)
        return results

    def _obtain(self, name: str) -> Network:
        plan = self._campaign.classifiers[name]
        with self._run.stopwatch.phase("classifiers"):
            [trained] = self._classifiers.clean(plan, [Job(plan.slug, seeds.classifier(name))])
            home = self._run.path / "victims" / f"{plan.slug}-0"
            if files.is_whole(home):  # The generators so far were trained against that one.
                trained = saved.load(home)
            elif plan.trainer.steps:
                saved.save(home, trained)
        return jax.device_put(inference.as_function(plan.trainer.model, trained.variables))

    @property
    def _opponents(self) -> list[Network]:
        return list(map(self._network, self._settings.train_on))

    def _generator(self, name: str, goal: Goal) -> generators.Generator:
        home, context = self._run.path / "generators" / name, (self._opponents,)
        if not files.is_whole(home):
            job, trainer = Job(name, seeds.GENERATOR), self._campaign.trainer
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
                "attack": "self" if victim in settings.train_on else "cross",
                **measured[number],
                **self._controls[number],
                "yardsticks": {kind: rows[number] for kind, rows in yardsticks.items()},
            }
            for number, victim in enumerate(settings.victims)
        ]

    def _score(self, name: str, perturb: Partial, count: int | None = None) -> Rows:
        victims = list(map(self._network, self._settings.victims))
        images, labels = (array[:count] for array in self._data.test)
        classes = len(self._data.classes)
        with (
            self._run.stopwatch.phase("scoring" if count is None else "yardsticks"),
            self._bars.bar(f"scoring {name}", len(labels) * (classes - 1), 0) as update,
        ):
            return scores.score(perturb, victims, images, labels, classes, update)

    @functools.cached_property
    def _controls(self) -> Rows:
        """Unperturbed, an image that is misread counts as fooled for one of its wrong classes."""
        (images, labels), rows = self._data.test, []
        for network in map(self._network, self._settings.victims):
            wrong = float(np.mean(inference.outputs(*network, images).argmax(-1) != labels))
            tfr = wrong / (len(self._data.classes) - 1)
            rows.append({"clean_accuracy": 1 - wrong, "clean_tfr": tfr, "clean_mr": wrong})
        return rows

    def _direct(self, name: str, goal: Goal) -> Partial:
        trainer, (images, labels) = direct.counterpart(self._campaign.trainer), self._data.train
        job, context = Job(name, seeds.GENERATOR), (self._opponents,)
        with self._fitter.fit(trainer, [job], images, labels, goal, context) as [state]:
            self._run.log({name: fitting.curve(state)})
        count, classes = min(len(labels), 2 * 10**6 // images[0].size + 1), trainer.num_classes
        targets = (labels[:count] + 1 + np.arange(count) // classes % (classes - 1)) % classes
        fit = backend.jit(direct.rescaled, static_argnums=0)
        params = fit(
            trainer.attack, state.variables, np.asarray(images[:count]), targets, goal.fidelity
        )
        return Partial(_perturb(trainer.attack), params)

    def _sample(self, generator: generators.Generator) -> report.Sample:
        """The first test image of each of the first classes, steered to each of them."""
        images, labels = self._data.test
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
        return report.Sample(classes, sources, both[:, :-1], verdicts[:, :-1], shown.swapaxes(0, 1))


@functools.cache
def _perturb(attack: Any) -> Any:
    """One object for each attack, so that a sweep's generators share their compilations."""
    return attack.perturb
