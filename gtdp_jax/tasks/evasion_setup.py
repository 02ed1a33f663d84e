"""One UPSET or ANGRI run's inputs: the classifiers, the generator, and what to train it for."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.errors import InputError
from gtdp_jax.evasion import objective
from gtdp_jax.evasion.training import PAPER_RECIPE, GeneratorTrainer, Goal
from gtdp_jax.tasks import generators, plans, setup, sources, weights
from gtdp_jax.tasks.settings import EvasionSettings, is_model

_PAPER_WEIGHTS = {"upset": 0.06, "angri": 0.1}
_STRONG_WEIGHT = 0.02
_PRINTED: dict[tuple[str, tuple[int, ...]], str] = {
    ("mnist", (28, 28, 1)): "dense",
    ("cifar10", (32, 32, 3)): "conv",
}


@dataclass(frozen=True, eq=False)
class Campaign:
    settings: EvasionSettings  # Resolved.
    dataset: Dataset
    classifiers: dict[str, plans.Plan]  # Those to train on and the victims, by name.
    blueprint: generators.Blueprint
    trainer: GeneratorTrainer
    goals: dict[str, Goal]  # By the name of the generator's folder.


def prepare(settings: EvasionSettings) -> Campaign:
    """Loads and checks everything, so that nothing is refused after training has begun."""
    dataset = sources.dataset(settings)
    train_on = tuple(dict.fromkeys(settings.train_on or [settings.model]))
    victims = tuple(dict.fromkeys(settings.victims or train_on))
    printed = _PRINTED.get((settings.dataset, dataset.image_shape), "small")
    usual = _STRONG_WEIGHT if settings.recipe == "strong" else _PAPER_WEIGHTS[settings.task]
    settings = dataclasses.replace(
        setup.resolve(settings, dataset, [], []),
        model=train_on[0] if is_model(train_on[0]) else settings.model,
        train_on=train_on,
        victims=victims,
        epochs=settings.epochs or PAPER_RECIPE.epochs,
        generator=printed if settings.generator == "auto" else settings.generator,  # type: ignore[arg-type]
        weight=tuple(sorted(set(settings.weight))) or (usual,),
        fidelity=tuple(sorted(set(settings.fidelity))),
        pgd_size=min(settings.pgd_size, len(dataset.scored.labels)),
    )
    classifiers = {name: _plan(settings, dataset, name) for name in (*train_on, *victims)}
    plans.check_mirror(settings, classifiers.values())
    # Two paths to one saved classifier would give it twice the say in training.
    distinct: dict[str, str] = {}
    for name in train_on:
        distinct.setdefault(classifiers[name].fingerprint, name)
    settings = dataclasses.replace(settings, train_on=tuple(distinct.values()))
    blueprint = _blueprint(settings, dataset)
    goals = {f"fidelity-{f!r}": Goal(settings.weight[0], f) for f in settings.fidelity}
    goals = goals or {f"weight-{weight!r}": Goal(weight) for weight in settings.weight}
    return Campaign(
        settings, dataset, classifiers, blueprint, _trainer(settings, dataset, blueprint), goals
    )


def _plan(settings: EvasionSettings, dataset: Dataset, name: str) -> plans.Plan:
    """A model to train, or a saved classifier to take as it is."""
    # These three flags are the generator's.
    own = dataclasses.replace(settings, epochs=None, learning_rate=None, batch_size=None)
    if is_model(name):
        start = settings.weights if name in settings.train_on else None
        return plans.make(own, dataset, name, start, settings.classifier_epochs)
    path = Path(name).expanduser()
    plan = plans.make(own, dataset, weights.load(path, settings).blueprint.model, path, epochs=0)
    return dataclasses.replace(plan, name=name)


def _blueprint(settings: EvasionSettings, dataset: Dataset) -> generators.Blueprint:
    scale = settings.scale
    if settings.epsilon is not None:
        scale = min(scale, 2 * int(settings.epsilon) / 255)
    as_printed = settings.recipe == "paper" and settings.generator != "small"
    whole_image = settings.task == "angri" and as_printed and settings.epsilon is None
    if whole_image and settings.scale != 2:
        raise InputError(
            "ANGRI as printed gives the whole image, so it has no --scale. Bound it with "
            "--epsilon, or give --recipe strong."
        )
    blueprint = generators.Blueprint(
        settings.task,
        settings.generator,
        None if whole_image else scale,
        dataset.classes,
        dataset.image_shape,
    )
    try:
        blueprint.shapes()
    except ValueError as error:
        raise InputError(
            f"--generator {settings.generator} cannot take images of shape {dataset.image_shape}: "
            f"{error}. Give --generator small."
        ) from error
    return blueprint


def _trainer(
    settings: EvasionSettings, dataset: Dataset, blueprint: generators.Blueprint
) -> GeneratorTrainer:
    strong = settings.recipe == "strong"
    recipe = dataclasses.replace(
        PAPER_RECIPE,
        epochs=settings.epochs or PAPER_RECIPE.epochs,
        learning_rate=settings.learning_rate or PAPER_RECIPE.learning_rate,
        batch_size=settings.batch_size or PAPER_RECIPE.batch_size,
    )
    return GeneratorTrainer(
        blueprint.build(settings.precision),
        dataset.train.images.shape,
        len(dataset.classes),
        recipe,
        price_output=settings.task == "upset" and not strong,
        loss=objective.bounded_loss if strong else objective.fooling_loss,
    )
