"""The crafting phase of a run: Algorithm 1 with surrogates from disk, checkpoints and a bar."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gtdp_jax import backend, sharding, training
from gtdp_jax.errors import RunError
from gtdp_jax.gradients import mean_gradient
from gtdp_jax.poisoning import baselines
from gtdp_jax.poisoning.bases import aligned_bases, substitute
from gtdp_jax.poisoning.crafting import Crafter, Surrogate, strong
from gtdp_jax.poisoning.search import Search, SearchState
from gtdp_jax.runs import checkpoints, files
from gtdp_jax.runs.folder import Run
from gtdp_jax.runs.pace import Pace
from gtdp_jax.tasks import catalog, plans, seeds
from gtdp_jax.tasks.classifiers import Classifiers
from gtdp_jax.tasks.progress import Bars, say
from gtdp_jax.tasks.surrogates import Surrogates
from gtdp_jax.tasks.trial import Trial

# Crafting uses only the pixel gradient's signs. bfloat16 must get this share of them right.
MIN_SIGN_AGREEMENT = 0.9
_STEPS_BETWEEN_LOOKS = 10  # A look at the state makes the host wait for an accelerator.


class Crafting:
    def __init__(self, trial: Trial, run: Run, classifiers: Classifiers, bars: Bars):
        self._trial, self._run, self._bars = trial, run, bars
        self._surrogates = Surrogates(trial, run, classifiers)
        self._case, settings = trial.case, trial.settings
        dataset = self._case.dataset
        rate = 0.025 if settings.imagenet else 0.1  # In normalised units, as the authors have it.
        crafter = Crafter(
            epsilon=settings.epsilon / 255,
            learning_rate=tuple(rate * std for std in dataset.std),
            steps=settings.steps,
            distance=catalog.LOSSES[settings.loss],
            augment=None if settings.augment_poisoner == "off" else plans.augmentation(dataset),
            chunk_size=settings.chunk_size,
        )
        if settings.recipe in catalog.FEATURE_RECIPES:
            crafter = catalog.FEATURE_RECIPES[settings.recipe](crafter)
        elif settings.recipe == "strong":
            crafter = strong(crafter)
        self._search = Search(crafter, settings.retrains, settings.restarts)
        self._key = seeds.key(settings.seed, seeds.CRAFTING)
        self.indices = self._aligned() if settings.bases == "aligned" else trial.indices
        self._bases, self._labels = (array[self.indices] for array in dataset.train)

    def _aligned(self) -> np.ndarray:
        """Chosen once for a run, since another device would round the scores otherwise."""
        path, case = self._run.scratch / "bases.json", self._case
        if not files.is_whole(path):
            with self._run.stopwatch.phase("crafting"):
                surrogates = self._surrogates.aimed(
                    self._surrogates.clean, "float32", mean_gradient
                )
                wanted = case.adversarial_class, len(self._trial.indices)
                files.write_json(
                    path, aligned_bases(surrogates, *case.dataset.train, *wanted).tolist()
                )
        return np.array(files.read_json(path))

    def poisons(self) -> np.ndarray:
        """The poisons as `poisons.npz` holds them, or if it is not there, newly crafted."""
        settings, path = self._trial.settings, self._run.path / "poisons.npz"
        if files.is_whole(path):
            return files.read_arrays(path)["images"]
        if settings.recipe == "random-noise":
            rng = seeds.rng(settings.seed, seeds.CRAFTING)
            return baselines.random_noise(rng, self._bases, int(settings.epsilon))
        with self._run.stopwatch.phase("crafting"):
            return self._craft()

    @functools.cached_property
    def arithmetic(self) -> dict[str, Any]:
        """The precision to craft in, and the evidence for it. Decided once for a run."""
        if (
            self._trial.settings.precision == "float32"
            or self._trial.settings.recipe == "random-noise"
        ):
            return {"precision": "float32", "sign_agreement": None}
        path = self._run.scratch / "arithmetic.json"
        if not files.is_whole(path):
            agreement = self._sign_agreement()
            precision = "bfloat16" if agreement >= MIN_SIGN_AGREEMENT else "float32"
            say(f"crafting in {precision}: bfloat16 gives {agreement:.1%} of float32's signs")
            files.write_json(path, {"precision": precision, "sign_agreement": agreement})
        return files.read_json(path)

    def _craft(self) -> np.ndarray:
        """Restarts run side by side, one to a team, and join the first of them as it ends."""
        search, steps = self._search, self._search.crafter.steps
        state = self._resumed("crafting") or search.begin(self._key, self._bases)
        if state.done == 0:
            _ = self._surrogates.clean, self.arithmetic  # Before the bar's clock starts.
        with self._bars.bar("crafting", search.steps, int(state.done)) as update:
            while state.done < search.steps:
                restart, step = divmod(int(state.done), steps)
                ahead = self._resumed(f"crafting-{restart}") if step == 0 else None
                if ahead:
                    state = search.join(state, ahead)
                    continue
                level = {"crafting": state}
                for other in range(restart + 1, search.restarts)[: sharding.device_count() - 1]:
                    name = f"crafting-{other}"
                    begun = self._resumed(name) or search.begin(self._key, self._bases, other)
                    if begun.done == other * steps + step:
                        level[name] = begun
                state = self._advance(level, update)
        self._run.log({"crafting": self._curve(state)})
        return np.asarray(state.best)

    def _resumed(self, name: str) -> SearchState | None:
        series = checkpoints.Series(self._run.scratch / name)
        return series.latest(lambda: jax.eval_shape(self._search.init, self._key, self._bases))

    def _advance(self, level: dict[str, SearchState], update: Callable[[int], None]) -> SearchState:
        """Takes these restarts to their ends, and returns the first."""
        search, steps = self._search, self._search.crafter.steps
        inputs = self._key, self._ensemble, self._bases, self._labels, list(level.values())
        before = int(level["crafting"].done) // steps * steps

        def check(values: Any) -> None:
            if not all(np.isfinite(value).all() for value in values):
                raise RunError(
                    f"the matching loss stopped being finite at step {dones[0]}. The last good "
                    "checkpoint is kept; try another --seed, or --precision float32."
                )

        with Pace(self._trial.settings.checkpoint_seconds) as pace:
            for dones, states in search.run_restarts(*inputs):
                # Saved before a retraining, whose model must match the state it resumes with.
                turning = search.stage(dones[0]) != search.stage(dones[0] - 1)
                if not turning and dones[0] % _STEPS_BETWEEN_LOOKS and not backend.on_cpu():
                    continue
                check(states.pick(lambda state: state.curves))
                update(before + (dones[0] - before) * len(level))
                if pace.due() or turning:
                    check(state.craft.delta for state in states)
                    for name, done, state in zip(level, dones, states, strict=True):
                        checkpoints.Series(self._run.scratch / name).save(done, state)
                    self._run.log({"crafting": self._curve(states[0])})
                    pace.saved()
        return states[0]

    def _curve(self, state: SearchState) -> list[dict[str, float]]:
        curves = {name: np.asarray(x).tolist() for name, x in state.curves._asdict().items()}
        places = (divmod(done, self._search.crafter.steps) for done in range(int(state.done)))
        return [
            {"restart": restart, "step": step, "retraining": self._search.stage(step)[1]}
            | {name: values[restart][step] for name, values in curves.items()}
            for restart, step in places
        ]

    def _ensemble(self, restart: int, retraining: int, poisons: jax.Array) -> list[Surrogate]:
        clean = self._case.dataset.train.images
        images = functools.partial(substitute, clean, self.indices, np.asarray(poisons))
        members = (
            self._surrogates.retrained(restart, retraining, images)
            if retraining
            else self._surrogates.clean
        )
        statistic = self._search.crafter.statistic
        return self._surrogates.aimed(members, self.arithmetic["precision"], statistic)

    def _sign_agreement(self) -> float:
        crafter, bases = self._search.crafter, self._bases
        poisons = training.to_float(bases) + jax.jit(crafter.init)(self._key, bases).delta
        gradient = backend.jit(crafter.pixel_gradient)

        def signs(precision: str) -> np.ndarray:
            ensemble = self._surrogates.aimed(self._surrogates.clean, precision, crafter.statistic)
            return np.sign(gradient(self._key, ensemble, poisons, self._labels)[0])

        narrow, wide = signs("bfloat16"), signs("float32")
        return float(np.mean(narrow[wide != 0] == wide[wide != 0])) if wide.any() else 0.0
