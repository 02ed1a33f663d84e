"""A perturbation per class, optimised directly, to a given distortion. It is UPSET's yardstick."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from gtdp_jax.evasion import metrics
from gtdp_jax.evasion.attack import Attack
from gtdp_jax.evasion.training import GeneratorTrainer
from gtdp_jax.models.generators import Table
from gtdp_jax.training import PyTree

_STEPS = 2000  # Enough, with no network to train.
_RATE = 0.02


def counterpart(trainer: GeneratorTrainer) -> GeneratorTrainer:
    """The same training, of a bare table of residuals. It pays only for changes that it makes."""
    recipe, scale = trainer.recipe, trainer.attack.scale or 2.0
    epochs = min(recipe.epochs, -(-_STEPS // recipe.steps_per_epoch(trainer.shape[0])))
    return dataclasses.replace(
        trainer,
        attack=Attack(Table(trainer.num_classes), scale),
        recipe=dataclasses.replace(
            recipe, learning_rate=min(0.2, 2 * _RATE / scale), epochs=epochs
        ),
        price_output=False,
    )


def rescaled(
    attack: Attack, params: PyTree, images: jax.Array, targets: jax.Array, fidelity: jax.Array
) -> PyTree:
    """The table, times whichever factor gives these images this fidelity score."""

    def halve(_: jax.Array, bounds: jax.Array) -> jax.Array:
        middle = bounds.mean()
        perturbed = attack.perturb(optax.tree.scale(jnp.exp(middle), params), images, targets)
        return bounds.at[jnp.int32(metrics.fidelity_score(images, perturbed) > fidelity)].set(
            middle
        )

    logarithm = jax.lax.fori_loop(0, 16, halve, jnp.array([-8.0, 8.0])).mean()
    return optax.tree.scale(jnp.exp(logarithm), params)
