"""What G-TDP is measured against, apart from Witches' Brew, which is `d_cos` with restarts."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gtdp_jax.distances import d_ed, relative_distance
from gtdp_jax.gradients import ApplyFn, PyTree, shares
from gtdp_jax.poisoning.crafting import BULLSEYE_RATE, PAPER_RATE, Crafter


def mean_features(
    features_fn: ApplyFn,
    params: PyTree,
    images: ArrayLike,
    labels: Any = None,
    *,
    chunk_size: int | None = None,
    where: ArrayLike | None = None,
) -> jax.Array:
    """What Bullseye Polytope matches in place of `mean_gradient`. See `training.as_features`."""
    images, total = jnp.asarray(images), functools.partial(_summed, features_fn, params)
    weights = shares(jnp.ones(len(images)) if where is None else where)
    if chunk_size is None or len(images) <= chunk_size:
        return total(images, weights)
    chunks = (jnp.array_split(x, -(-len(images) // chunk_size)) for x in (images, weights))
    return jnp.stack(list(map(jax.checkpoint(total), *chunks))).sum(0)


def bullseye(crafter: Crafter) -> Crafter:
    """Bullseye Polytope (Aghakhani et al., 2021), with the epsilon and the steps of `crafter`.

    From the clean images, plain Adam at a constant 0.4 of the crafter's rate, without augmentation.
    In place of the crafter's default rate, it takes the poisoning benchmark's.
    """
    scaled = tuple((0.4 * np.atleast_1d(crafter.learning_rate)).tolist())
    return dataclasses.replace(
        crafter,
        learning_rate=BULLSEYE_RATE if crafter.learning_rate == PAPER_RATE else scaled,
        statistic=mean_features,
        distance=relative_distance,
        augment=None,
        plain=True,
    )


def bullseye_for_views(crafter: Crafter) -> Crafter:
    """The G-TDP authors' form of it: the features' mean squared difference, in their own loop."""
    return dataclasses.replace(crafter, statistic=mean_features, distance=_mean_squared)


def random_noise(rng: np.random.Generator, bases: np.ndarray, levels: int) -> np.ndarray:
    """uint8 bases with every value moved up or down by the whole bound, as crafting moves most."""
    signs = 2 * rng.integers(2, size=bases.shape, dtype=np.int16) - 1
    return np.clip(bases + levels * signs, 0, 255).astype(np.uint8)


def _summed(
    features_fn: ApplyFn, params: PyTree, images: jax.Array, weights: jax.Array
) -> jax.Array:
    return (weights[:, None] * features_fn(params, images)).sum(0)


def _mean_squared(poisons: jax.Array, target: jax.Array) -> jax.Array:
    return d_ed(poisons, target) / target.size
