"""How one kind of classifier will be trained, settled and checked before any training."""

import dataclasses
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from gtdp_jax.augment import RandomShift
from gtdp_jax.data_pipelines.benchmark import STD as BENCHMARK_STD
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.errors import InputError
from gtdp_jax.models import ResNet18
from gtdp_jax.runs import files
from gtdp_jax.tasks import catalog, identity, plugins, saved, weights
from gtdp_jax.tasks.progress import say
from gtdp_jax.tasks.settings import NO_WEIGHTS, Settings
from gtdp_jax.training import Trainer, as_features

# Trained weights would not survive the rate that trains new ones.
_FINE_TUNING_RATE = 0.1


@dataclass(frozen=True, eq=False)
class Plan:
    """All that shapes a classifier, apart from its seed and its training images.

    Attributes:
        name: as the flag gave it.
        start: the variables that replace new ones, when it fine-tunes.
    """

    name: str
    blueprint: saved.Blueprint
    trainer: Trainer
    start: Any = None

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of what the plan computes, whatever the flags and the source files that led to it."""
        start = None if self.start is None else identity.of_variables(self.start)
        training = identity.of_training(self.trainer)
        return files.fingerprint([dataclasses.asdict(self.blueprint), training, start])

    @property
    def slug(self) -> str:
        """The name, fit for a folder."""
        return re.sub(r"[^\w.]", "-", self.name)


def make(
    settings: Settings,
    dataset: Dataset,
    name: str,
    start_from: Path | None = None,
    epochs: int | None = None,
    *,
    augment: bool = True,
    benchmark: bool = False,
) -> Plan:
    """`settings` are resolved. With `epochs` 0, the weights at `start_from` stay as they are.

    With `benchmark`, it trains as the poisoning benchmark's victims do.
    """
    if plugins.is_plugin(name):
        plugins.load(name)
        plugins.trust(name, settings.cache_dir)
    layout = catalog.layout(name, dataset.image_shape)
    blueprint = saved.Blueprint(
        layout, dataset.classes, dataset.image_shape, dataset.mean, dataset.std, dataset.margin
    )
    recipe, start = catalog.recipe(name, settings.epochs), None
    usual = augmentation(dataset)
    if benchmark:
        recipe = catalog.BENCHMARK_RECIPE
        usual = dataclasses.replace(usual, fill=(0.0,), whole_pixels=True)
        blueprint = dataclasses.replace(
            blueprint, std=BENCHMARK_STD if dataset.name == "cifar10" else dataset.std
        )
    if start_from is not None:
        blueprint, start = _borrow(start_from, settings, name, blueprint, as_is=epochs == 0)
        recipe = dataclasses.replace(recipe, learning_rate=recipe.learning_rate * _FINE_TUNING_RATE)
    recipe = dataclasses.replace(
        recipe,
        learning_rate=settings.learning_rate or recipe.learning_rate,
        batch_size=settings.batch_size or recipe.batch_size,
        epochs=recipe.epochs if epochs is None else epochs,
    )
    model = blueprint.build(settings.precision)
    if benchmark and isinstance(body := getattr(model, "body", None), ResNet18):
        model = model.clone(body=body.clone(he_init=False))
    augmenter = catalog.architecture(name).augment(usual) if augment else None
    trainer = Trainer(model, recipe, dataset.train.images.shape, augmenter)
    _shapes(name, blueprint)
    if plugins.is_plugin(name):
        rehearse(f"{name} cannot be trained", trainer)
    return Plan(name, blueprint, trainer, start)


def check_mirror(settings: Settings, plans: Iterable[Plan]) -> None:
    """Refuses to be asked for mirror images where nothing would make any."""
    trainers = [plan.trainer for plan in plans if plan.trainer.steps]
    mirrored = any(isinstance(trainer.augment, RandomShift) for trainer in trainers)
    if "mirror" in settings.chosen and settings.mirror == "on" and not mirrored:
        raise InputError(
            "--mirror on would change nothing: no model here trains with shifts and mirrors."
        )


def augmentation(dataset: Dataset) -> RandomShift:
    """The paper's: 4 pixels of 32, and 28 of 224."""
    return RandomShift(dataset.mean, min(dataset.image_shape[:2]) / 8, dataset.mirror)


def rehearse(complaint: str, trainer: Trainer, *, features: bool = False) -> None:
    """Traces a step, and if asked the model's features, so that what would fail later fails now."""
    key, images = jax.random.key(0), jnp.zeros((2, *trainer.shape[1:]))

    def step() -> Any:
        state = trainer.init(key)
        state = trainer.step(key, state, images, jnp.zeros(2, int)) if trainer.steps else state
        apply_fn, params = as_features(trainer.model, state.variables)
        return apply_fn(params, images) if features else None

    try:
        jax.eval_shape(step)
    except Exception as error:  # The model and the defence may be anyone's.
        raise InputError(
            f"{complaint} ({plugins.cause(error)}). Choose another, or mend it."
        ) from error


def _borrow(
    path: Path, settings: Settings, name: str, blueprint: saved.Blueprint, *, as_is: bool
) -> tuple[saved.Blueprint, Any]:
    """The weights bring their layout and normalisation, and their last layer if it fits."""
    source, variables, *_ = weights.load(path, settings)
    if source.model not in (name, f"{name}_224"):
        raise InputError(
            f"{path} holds weights of {source.model.removesuffix('_224')}, not of {name}. "
            "Name that model in --model or --victims, or give other weights. For victims that "
            f"train from scratch, give --victim-weights {NO_WEIGHTS}."
        )
    blueprint = dataclasses.replace(blueprint, model=source.model, mean=source.mean, std=source.std)
    ours = _shapes(name, blueprint)
    one_more = _shapes(name, dataclasses.replace(blueprint, classes=(*blueprint.classes, "")))
    head = {key for key in ours if one_more.get(key) != ours[key]}
    theirs = traverse_util.flatten_dict(variables)
    misfits = {key for key in ours if key not in theirs or theirs[key].shape != ours[key]}
    if misfits - head:
        raise InputError(
            f"{path} was trained on images of shape {source.image_shape}, and does not fit these, "
            f"of {blueprint.image_shape}. Give other weights, or another --image-size."
        )
    numbered = tuple(map(str, range(len(blueprint.classes))))
    if misfits or source.classes not in (blueprint.classes, numbered):
        if as_is:
            raise InputError(
                f"{path} has other classes or another image size than this data set, so its last "
                "layer does not fit. Fine-tune it: give it as --weights, with some epochs."
            )
        say(f"The last layer of {path} does not fit this data set, so it starts anew.")
        theirs = {key: value for key, value in theirs.items() if key not in head}
    return blueprint, traverse_util.unflatten_dict(theirs)


def _shapes(name: str, blueprint: saved.Blueprint) -> dict[tuple[str, ...], tuple[int, ...]]:
    try:
        leaves = traverse_util.flatten_dict(saved.shapes(blueprint))
    except Exception as error:  # The model may be anyone's.
        raise InputError(
            f"{name} cannot classify images of shape {blueprint.image_shape} into "
            f"{len(blueprint.classes)} classes ({plugins.cause(error)}). Choose another model, "
            "or another --image-size."
        ) from error
    return {key: leaf.shape for key, leaf in leaves.items()}
