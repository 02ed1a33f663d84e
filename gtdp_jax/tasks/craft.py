"""The crafting phase of a run: Algorithm 1 with surrogates from disk, checkpoints and a bar."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from gtdp_jax import backend, sharding, training
from gtdp_jax.data_pipelines.dataset import digest
from gtdp_jax.errors import DamagedError, RunError
from gtdp_jax.gradients import mean_gradient
from gtdp_jax.poisoning import baselines
from gtdp_jax.poisoning.bases import aligned_bases, substitute
from gtdp_jax.poisoning.crafting import Crafter, Surrogate, strong
from gtdp_jax.poisoning.search import Search, SearchState
from gtdp_jax.runs import checkpoints, files
from gtdp_jax.runs.folder import Run
from gtdp_jax.runs.pace import Pace
from gtdp_jax.tasks import catalog, identity, plans, seeds, surrogates
from gtdp_jax.tasks.classifiers import Classifiers
from gtdp_jax.tasks.progress import Bars, say
from gtdp_jax.tasks.trial import Trial

# Crafting uses only the pixel gradient's signs. bfloat16 must get this share of them right.
MIN_SIGN_AGREEMENT = 0.9
_FLOAT32 = {"precision": "float32", "sign_agreement": None}
_RECORD = "crafting.json"  # Beside poisons.npz: their fingerprint, and how crafting went.
_STEPS_BETWEEN_LOOKS = 10  # A look at the state makes the host wait for an accelerator.


class Crafted(NamedTuple):
    indices: np.ndarray
    images: np.ndarray
    arithmetic: dict[str, Any]  # The precision that crafting used, and the evidence for it.


def make_search(trial: Trial) -> Search:
    settings, dataset = trial.settings, trial.case.dataset
    # A rate is in normalised units, so each method's depends on its authors' divisors.
    divisors = catalog.CRAFTING_DIVISORS.get((settings.recipe, dataset.name), dataset.std)
    rate = 0.025 if settings.imagenet else 0.1
    crafter = Crafter(
        epsilon=settings.epsilon / 255,
        learning_rate=tuple(rate * divisor for divisor in divisors),
        steps=settings.steps,
        distance=catalog.LOSSES[settings.loss],
        augment=None if settings.augment_poisoner == "off" else plans.augmentation(dataset),
        chunk_size=settings.chunk_size,
    )
    if settings.recipe in catalog.FEATURE_RECIPES:
        crafter = catalog.FEATURE_RECIPES[settings.recipe](crafter)
    elif settings.recipe == "strong":
        crafter = strong(crafter)
    return Search(crafter, settings.retrains, settings.restarts)


def fingerprint(trial: Trial) -> str:
    """Of all that shapes the poisons. The victims and their defences do not."""
    settings, case = trial.settings, trial.case
    shape = len(trial.indices), *case.dataset.image_shape
    noise, aligned = settings.recipe == "random-noise", settings.bases == "aligned"
    return files.fingerprint(
        {
            "data": [case.dataset.train_digest, digest(case.target.images[case.known])],
            "draws": [settings.seed, case.adversarial_class, digest(trial.indices), aligned],
            "surrogates": surrogates.recipe(trial) if aligned or not noise else None,
            "search": int(settings.epsilon)
            if noise
            else identity.of_search(make_search(trial), shape),
        }
    )


class Crafting:
    def __init__(self, trial: Trial, run: Run, classifiers: Classifiers, bars: Bars):
        self._trial, self._run, self._bars = trial, run, bars
        self._surrogates = surrogates.Surrogates(trial, run, classifiers)
        self._case, self._whereabouts = trial.case, classifiers.whereabouts
        self._search, self._fingerprint = make_search(trial), fingerprint(trial)
        self._key = seeds.key(trial.settings.seed, seeds.CRAFTING)

    def stored(self) -> Crafted | None:
        """The poisons in this run's folder, if they are there and sound."""
        return self._read(self._run.path)

    def poisons(self) -> Crafted:
        """From this run's folder, from that of another with the same fingerprint, or crafted."""
        run, crafted = self._run, self.stored()
        source = self._whereabouts.find(self._fingerprint) if crafted is None else None
        if source is not None and (crafted := self._read(source)):
            say("poisons: already crafted")
            files.copy(source / _RECORD, run.path / _RECORD)
        if crafted is None:
            with run.stopwatch.phase("crafting"):
                crafted = self._anew()
        record = files.sound_json(run.path / _RECORD)
        run.log(record["curves"] if record else {})
        return crafted

    def _read(self, folder: epath.Path) -> Crafted | None:
        record = files.sound_json(folder / _RECORD)
        with contextlib.suppress(DamagedError, KeyError, TypeError):
            arrays = files.read_arrays(folder / "poisons.npz")
            indices, images = arrays["indices"], arrays["images"]
            if record is None and folder == self._run.path:  # The run's identity vouches for them.
                earlier = (self._run.results() or {}).get("crafting")
                return Crafted(indices, images, earlier or self._known_arithmetic() or _FLOAT32)
            if (record["key"], record["digest"]) == (self._fingerprint, digest(indices, images)):
                return Crafted(indices, images, record["arithmetic"])
        return None

    def _anew(self) -> Crafted:
        settings = self._trial.settings
        curves: dict[str, list[dict[str, Any]]] = {}
        if settings.recipe == "random-noise":
            rng = seeds.rng(settings.seed, seeds.CRAFTING)
            images = baselines.random_noise(rng, self._bases, int(settings.epsilon))
        else:
            state = self._craft()
            images, curves["crafting"] = np.asarray(state.best), self._curve(state)
        for point in self._run.metrics():
            if (name := point.pop("curve")).startswith(("surrogate-", "retraining-")):
                curves.setdefault(name, []).append(point)
        crafted = Crafted(self._indices, images, self._arithmetic)
        record = {"key": self._fingerprint, "digest": digest(self._indices, images)}
        record |= {"arithmetic": crafted.arithmetic, "curves": curves}  # type: ignore[dict-item]
        files.write_json(self._run.path / _RECORD, record)
        if not self._run.migrated:  # Older code may have taken some of the steps.
            self._whereabouts.note(self._fingerprint, self._run.path)
        return crafted

    @functools.cached_property
    def _indices(self) -> np.ndarray:
        """Aligned bases are chosen once for a run, since another device would round otherwise."""
        path, case = self._run.scratch / "bases.json", self._case
        if self._trial.settings.bases != "aligned":
            return self._trial.indices
        if not files.is_sound(path):
            ensemble = self._surrogates.aimed(self._surrogates.clean, "float32", mean_gradient)
            wanted = case.adversarial_class, len(self._trial.indices)
            files.write_json(path, aligned_bases(ensemble, *case.dataset.train, *wanted).tolist())
        return np.array(files.read_json(path))

    @functools.cached_property
    def _bases(self) -> np.ndarray:
        return self._case.dataset.train.images[self._indices]

    @property
    def _labels(self) -> np.ndarray:
        return self._case.dataset.train.labels[self._indices]

    def _known_arithmetic(self) -> dict[str, Any] | None:
        settings = self._trial.settings
        if settings.precision == "float32" or settings.recipe == "random-noise":
            return _FLOAT32
        return files.sound_json(self._run.scratch / "arithmetic.json")

    @functools.cached_property
    def _arithmetic(self) -> dict[str, Any]:
        """Decided once for a run."""
        if (found := self._known_arithmetic()) is None:
            agreement = self._sign_agreement()
            precision = "bfloat16" if agreement >= MIN_SIGN_AGREEMENT else "float32"
            say(f"crafting in {precision}: bfloat16 gives {agreement:.1%} of float32's signs")
            found = {"precision": precision, "sign_agreement": agreement}
            files.write_json(self._run.scratch / "arithmetic.json", found)
        return found

    def _craft(self) -> SearchState:
        """Restarts run side by side, one to a team, and join the first of them as it ends."""
        search, steps = self._search, self._search.crafter.steps
        state = self._resumed("crafting") or search.begin(self._key, self._bases)
        if state.done == 0:
            _ = self._surrogates.clean, self._arithmetic  # Before the bar's clock starts.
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
        return state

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
        if retraining:
            images = substitute(clean, self._indices, np.asarray(poisons))
            members = self._surrogates.retrained(restart, retraining, images)
        else:
            members = self._surrogates.clean
        statistic = self._search.crafter.statistic
        return self._surrogates.aimed(members, self._arithmetic["precision"], statistic)

    def _sign_agreement(self) -> float:
        crafter, bases = self._search.crafter, self._bases
        poisons = training.to_float(bases) + jax.jit(crafter.init)(self._key, bases).delta
        gradient = backend.jit(crafter.pixel_gradient)

        def signs(precision: str) -> np.ndarray:
            ensemble = self._surrogates.aimed(self._surrogates.clean, precision, crafter.statistic)
            return np.sign(gradient(self._key, ensemble, poisons, self._labels)[0])

        narrow, wide = signs("bfloat16"), signs("float32")
        return float(np.mean(narrow[wide != 0] == wide[wide != 0])) if wide.any() else 0.0
