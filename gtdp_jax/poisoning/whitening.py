"""Coordinates for gradients in which every direction is as easy for training to move in.

Most of a gradient's length lies along a few directions that all training images share. The clean
images hold the weights still there, so poisons that match that part gain nothing. Dividing by the
root of the curvature leaves the part that is particular to the target, which nothing resists.

The curvature is the Fisher matrix, taken as diagonal once each parameter is rotated along each of
its axes, after George et al. (2018). That needs only gradients, so it suits any model.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from gtdp_jax import backend
from gtdp_jax.gradients import PyTree, gradients_at_once, reduce_per_sample_gradients
from gtdp_jax.inference import outputs, to_float

Rotation = dict[int, jax.Array]  # An orthogonal matrix for each axis that has one.

DAMPING = 0.003
_LONGEST_AXIS = 1024  # A longer one is not rotated: the cost grows as its cube.
_IMAGES_AT_ONCE = 32


class Whitening(NamedTuple):
    """A linear map of gradients. A pytree, with an entry in each list for each parameter."""

    rotations: list[Rotation]
    scales: list[jax.Array]

    def __call__(self, gradient: PyTree) -> list[jax.Array]:
        return list(map(jnp.multiply, self.scales, _rotated(self.rotations, gradient)))


def measure(
    key: jax.Array, apply_fn: Partial, params: PyTree, images: ArrayLike, damping: float = DAMPING
) -> Whitening:
    """A trained model's whitening. It jits its own work, so call it outside `jit`.

    Args:
        key: draws each image's label from the model's own prediction, as the Fisher matrix asks.
        apply_fn, params: as `training.as_function` gives them.
        images: a few hundred training images, augmented as in training.
        damping: directions of less curvature keep their length. Training is too short to settle
            along them: the default is about one over the sum of `small`'s effective step sizes.
    """
    labels = jax.random.categorical(key, outputs(apply_fn, params, jax.device_get(images)))
    sample = apply_fn, params, images, labels
    covariances = _compiled_mean(_covariances)(*sample)
    rotations = _eigenvectors(covariances)
    curvatures = _compiled_mean(_squares)(*sample, rotations)
    return Whitening(rotations, _scales(curvatures, damping))


@functools.cache
def _compiled_mean(fn: Callable[..., PyTree]) -> Any:
    """The mean over images of `fn(*fixed, gradient)`."""

    def mean(apply_fn: Partial, params: PyTree, images: Any, labels: Any, *fixed: Any) -> PyTree:
        return reduce_per_sample_gradients(
            functools.partial(fn, *fixed),
            apply_fn,
            params,
            to_float(images),
            labels,
            chunk_size=min(_IMAGES_AT_ONCE, gradients_at_once(params)),
        )

    return backend.jit(mean)


@jax.jit
def _eigenvectors(covariances: list[Rotation]) -> list[Rotation]:
    return jax.tree.map(lambda covariance: jnp.linalg.eigh(covariance)[1], covariances)


@jax.jit
def _scales(curvatures: list[jax.Array], damping: float) -> list[jax.Array]:
    return [jax.lax.rsqrt(1 + curvature / damping) for curvature in curvatures]


def _covariances(gradient: PyTree) -> list[Rotation]:
    def along(block: jax.Array, axis: int) -> jax.Array:
        rows = jnp.moveaxis(block, axis, 0).reshape(block.shape[axis], -1)
        return rows @ rows.T

    return [
        {axis: along(x, axis) for axis, size in enumerate(x.shape) if 1 < size <= _LONGEST_AXIS}
        for x in _blocks(gradient)
    ]


def _squares(rotations: list[Rotation], gradient: PyTree) -> list[jax.Array]:
    return list(map(jnp.square, _rotated(rotations, gradient)))


def _blocks(gradient: PyTree) -> list[jax.Array]:
    """Each parameter with three axes at most: a kernel's window, its inputs and its outputs."""
    return [x.reshape(-1, *x.shape[-2:]) for x in jax.tree.leaves(gradient)]


def _rotated(rotations: list[Rotation], gradient: PyTree) -> list[jax.Array]:
    def rotate(rotation: Rotation, block: jax.Array) -> jax.Array:
        for axis, matrix in rotation.items():
            turned = jnp.tensordot(block, matrix, (axis, 0), precision="highest")
            block = jnp.moveaxis(turned, -1, axis)
        return block

    return list(map(rotate, rotations, _blocks(gradient)))
