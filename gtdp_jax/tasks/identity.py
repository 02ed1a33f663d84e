"""Fingerprints of the stages of a run, from what each computes and not from how it was asked for.

So an edit anywhere in a model, a defence or a recipe gives a new fingerprint, and a comment or a
default that is spelled out does not.
"""

import dataclasses
import functools
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from gtdp_jax import inference
from gtdp_jax.data_pipelines import labelled
from gtdp_jax.data_pipelines.dataset import digest
from gtdp_jax.data_pipelines.streams import Images, Stream
from gtdp_jax.defenses.defense import Rule
from gtdp_jax.evasion.training import GeneratorTrainer, Goal
from gtdp_jax.poisoning.crafting import Surrogate
from gtdp_jax.poisoning.search import Search
from gtdp_jax.runs import files, programs
from gtdp_jax.training import Trainer

_PROBE_IMAGES = 600


@functools.cache
def of_training(trainer: Trainer) -> str:
    """How the weights are drawn, a step of training, the number of steps, and prediction."""
    key, batch = jax.random.key(0), _batch(trainer.shape, trainer.recipe.batch_size)
    start, state = programs.traced(trainer.init, key)

    def predict(variables: Any, images: jax.Array) -> Any:
        return trainer.model.apply(variables, inference.to_float(images), train=False)

    parts = [start, programs.traced(predict, state.variables, batch[0])[0]]
    if trainer.steps:
        parts.append(programs.traced(trainer.step, key, state, *batch)[0])
    return files.fingerprint([*parts, trainer.steps])


@functools.cache
def of_search(search: Search, shape: tuple[int, ...]) -> str:
    """The start and a step of crafting, against a stand-in: a surrogate has its own fingerprint."""
    whole = dataclasses.replace(search.crafter, chunk_size=None)  # Chunks change only rounding.
    search = dataclasses.replace(search, crafter=whole)
    key, (bases, labels) = jax.random.key(0), _batch(shape, shape[0])
    start, state = programs.traced(search.init, key, bases)

    def step(key: jax.Array, state: Any, weights: jax.Array, bases: Any, labels: Any) -> Any:
        target = whole.statistic(_linear, weights, inference.to_float(bases), labels)
        ensemble = [Surrogate(Partial(_linear), weights, target)] * 2
        return search.step(key, state, ensemble, bases, labels)

    stepping, _ = programs.traced(step, key, state, _weights(shape, 2), bases, labels)
    return files.fingerprint([start, stepping])


@functools.cache
def of_generator(trainer: GeneratorTrainer) -> str:
    """As `of_training`, against a stand-in for the classifiers."""
    key, batch = jax.random.key(0), _batch(trainer.shape, trainer.recipe.batch_size)
    start, state = programs.traced(trainer.init, key, Goal(np.float32(0), np.float32(0)))
    opponents = [(Partial(_linear), _weights(trainer.shape, trainer.num_classes))]
    step, _ = programs.traced(trainer.step, key, state, *batch, opponents)
    return files.fingerprint([start, step, trainer.recipe.steps(trainer.shape[0])])


def of_images(images: Images, labels: np.ndarray) -> str:
    """A training set as a model gets it. What a transform makes of a stream is seen in a sample."""
    sample = [images[labelled.sample(len(images))]] if isinstance(images, Stream) else []
    return digest(images, labels, *sample)


def of_rule(rule: Rule) -> str:
    """What one of our own filters drops from a made-up set. `rulings` checks a user's filter."""
    rng, labels = np.random.default_rng(0), np.arange(_PROBE_IMAGES) % 3
    outputs = rng.normal(size=(_PROBE_IMAGES, 3)) + 2 * np.eye(3)[labels]
    evidence: Any = types.SimpleNamespace(labels=labels, rng=rng, logits=outputs, features=outputs)
    return digest(np.asarray(rule(evidence)))


def of_variables(variables: Any) -> str:
    return digest(*map(np.atleast_1d, jax.tree.leaves(variables)))


def _batch(shape: tuple[int, ...], size: int) -> tuple[Any, Any]:
    size = min(size, shape[0])
    return jax.ShapeDtypeStruct((size, *shape[1:]), jnp.uint8), jax.ShapeDtypeStruct(
        (size,), jnp.int32
    )


def _weights(shape: tuple[int, ...], classes: int) -> Any:
    return jax.ShapeDtypeStruct((int(np.prod(shape[1:])), classes), jnp.float32)


def _linear(weights: jax.Array, images: jax.Array) -> jax.Array:
    return images.reshape(len(images), -1) @ weights
