"""The places where a defence can enter training, and how pieces combine."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from gtdp_jax import inference, loop
from gtdp_jax.data_pipelines.streams import Images, Stream
from gtdp_jax.errors import RunError
from gtdp_jax.training import Mix, PyTree, Trainer

# The fractions of training at which `prune` runs by default: epochs 5, 10, ..., 35 of 40.
PRUNE_AT = tuple(eighth / 8 for eighth in range(1, 8))


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a rule may judge the training images by. The model is consulted only on demand."""

    images: np.ndarray
    labels: np.ndarray
    rng: np.random.Generator
    model: nn.Module
    variables: Callable[[], PyTree]

    @functools.cached_property
    def logits(self) -> np.ndarray:
        """`[n, classes]`, in evaluation mode and without augmentation."""
        return inference.predict(self.model, self.variables(), self.images)

    @functools.cached_property
    def features(self) -> np.ndarray:
        """`[n, features]`: likewise, the input of the model's last dense layer."""
        return inference.outputs(*inference.as_features(self.model, self.variables()), self.images)


Rule = Callable[[Evidence], np.ndarray]  # A mask of the images to keep.
Schedule = Callable[[int], Sequence[float]]  # From the epochs, to fractions of training.


@dataclass(frozen=True)
class Pruning:
    """A rule for `Defense.prune` with times of its own. A plain rule gets the defaults.

    Attributes:
        sees_dropped: show it every training image, and not only those kept so far. An image that
            was dropped never returns.
    """

    rule: Rule
    schedule: Schedule = lambda epochs: PRUNE_AT
    sees_dropped: bool = False

    def __call__(self, evidence: Evidence) -> np.ndarray:
        return self.rule(evidence)

    def epochs(self, total: int) -> set[int]:
        """Those before which it runs."""
        return {round(fraction * total) for fraction in self.schedule(total)} - {0, total}


@dataclass(frozen=True)
class _Rules:
    """Several rules as one, which keeps the images that all of them keep."""

    rules: tuple[Rule, ...]

    def __call__(self, evidence: Evidence) -> np.ndarray:
        return functools.reduce(operator.and_, (rule(evidence) for rule in self.rules))


@dataclass(frozen=True)
class _Mixes:
    """Several mixes in turn, each with a key of its own."""

    mixes: tuple[Mix, ...]

    def __call__(self, key: jax.Array, images: jax.Array, labels: jax.Array) -> Any:
        for number, mix in enumerate(self.mixes):
            images, labels = mix(jax.random.fold_in(key, number) if number else key, images, labels)
        return images, labels


@dataclass(frozen=True)
class Defense:
    """Any of six pieces. `a + b` is both defences.

    Attributes:
        transform: `uint8 images -> uint8 images`, once, of every training image.
        mix: `(key, images, one-hot labels) -> (images, soft labels)`, in JAX, of each batch.
        per_sample: applied to each image's own gradient, before the mean.
        gradient: an optax transform of the batch's gradient, before the optimiser. If it takes
            extra arguments, it gets a fresh `key` and the `batch_size`.
        keep: a rule that judges by a model trained on everything. Training then starts anew.
        prune: a rule that judges by the model in training, at each of `PRUNE_AT`. It sees only the
            images kept so far. `Pruning` changes both.
    """

    transform: Callable[[np.ndarray], np.ndarray] | None = None
    mix: Mix | None = None
    per_sample: Callable[[PyTree], PyTree] | None = None
    gradient: optax.GradientTransformation | None = None
    keep: Rule | None = None
    prune: Rule | None = None

    def __add__(self, other: Self) -> "Defense":
        def both(name: str) -> Any:
            first, second = getattr(self, name), getattr(other, name)
            if first is None or second is None:
                return second if first is None else first
            if name == "gradient":
                return optax.chain(_with_own_key(first, 0), _with_own_key(second, 1))
            if name == "mix":
                return _Mixes(tuple(m for x in (first, second) for m in getattr(x, "mixes", [x])))
            if name in ("keep", "prune"):
                return _Rules(tuple(r for x in (first, second) for r in _members(x)))
            return lambda x: second(first(x))

        return Defense(*(both(field.name) for field in dataclasses.fields(self)))

    @property
    def drops(self) -> bool:
        return self.keep is not None or self.prune is not None

    @property
    def unfiltered(self) -> "Defense":
        """What the model that `keep` judges by is trained with."""
        return dataclasses.replace(self, keep=None, prune=None)

    def pruning_epochs(self, total: int) -> set[int]:
        """Of `total` epochs, those before which `prune` runs."""
        return {epoch for pruning in self._prunings for epoch in pruning.epochs(total)}

    @property
    def _prunings(self) -> list[Pruning]:
        return [r if isinstance(r, Pruning) else Pruning(r) for r in _members(self.prune)]

    def trainer(self, plain: Trainer) -> Trainer:
        pieces = {"mix": self.mix, "per_sample": self.per_sample, "gradient": self.gradient}
        return dataclasses.replace(plain, **pieces, filtered=self.drops)  # type: ignore[arg-type]

    def images(self, images: Any) -> Any:
        """Applies `transform`: to an array now, or to each image of a `Stream` as it is read."""
        if self.transform is None:
            return images
        if isinstance(images, Stream):
            return images.mapped(self.images)
        result = np.asarray(self.transform(images.copy()))
        if (result.shape, result.dtype) != (images.shape, images.dtype):
            raise ValueError(
                f"a transform must keep {images.dtype} of shape {images.shape}, and this one gave "
                f"{result.dtype} of {result.shape}"
            )
        return result

    def revise(
        self,
        trainer: Trainer,
        key: jax.Array,
        images: Images,
        labels: np.ndarray,
        first: Callable[[], PyTree],
        epoch: int,
        state: Any,
    ) -> Any:
        """Applies the rules that are due before an epoch. `first` gives the model for `keep`."""
        due = [p for p in self._prunings if epoch in p.epochs(trainer.recipe.epochs)]
        due = list(map(Pruning, _members(self.keep))) if epoch == 0 else due
        if not due or not state.keep.any():
            return state
        before = np.array(state.keep)
        rng = np.random.default_rng([epoch, *jax.random.key_data(key).tolist()])
        variables = functools.cache(first) if epoch == 0 else lambda: state.variables

        @functools.cache
        def shown(sees_dropped: bool) -> tuple[np.ndarray, Evidence]:
            mask = before | sees_dropped
            return mask, Evidence(images[mask], labels[mask], rng, trainer.model, variables)

        keep = before.copy()
        for pruning in due:
            mask, evidence = shown(pruning.sees_dropped)
            verdict = np.asarray(pruning(evidence))
            if (verdict.shape, verdict.dtype) != (evidence.labels.shape, bool):
                raise RunError("a defence's rule must give a mask, with a bool for each image.")
            keep[mask] &= verdict
        return state._replace(keep=jnp.asarray(keep))

    def fit(
        self, plain: Trainer, key: jax.Array, images: Images, labels: np.ndarray
    ) -> tuple[PyTree, np.ndarray]:
        """As `plain.fit`, but defended. Returns the variables and a mask of the images kept."""

        def first() -> PyTree:
            return self.unfiltered.fit(plain, key, images, labels)[0]

        trainer, seen = self.trainer(plain), self.images(images)
        revise = functools.partial(self.revise, trainer, key, seen, labels, first)
        steps = loop.run(trainer, [key], seen, labels, revisers=[revise])
        [(_, [state])] = collections.deque(steps, maxlen=1)
        return state.variables, np.asarray(getattr(state, "keep", np.ones(len(labels), bool)))


def _members(rule: Rule | None) -> tuple[Rule, ...]:
    return () if rule is None else rule.rules if isinstance(rule, _Rules) else (rule,)


def _with_own_key(transform: optax.GradientTransformation, number: int) -> Any:
    """`optax.chain` gives every transform the same key, so two noises would be one."""
    init, update = optax.with_extra_args_support(transform)

    def rekeyed(updates: PyTree, state: Any, params: Any = None, **extra: Any) -> Any:
        own = {"key": jax.random.fold_in(extra["key"], number)} if "key" in extra else {}
        return update(updates, state, params, **extra | own)

    return optax.GradientTransformationExtraArgs(init, rekeyed)


def by_class(
    choose: Callable[[np.ndarray], np.ndarray], values: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """A mask over all images, from `choose`'s mask of each class's rows of `values`."""
    keep = np.ones(len(labels), bool)
    for label in np.unique(labels):
        keep[labels == label] = choose(values[labels == label])
    return keep


def check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value:g}")
