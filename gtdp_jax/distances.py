"""Distances between a poison gradient and a target gradient: equations 5 and 7 to 9 of G-TDP.

Each takes two pytrees of the same structure, treats each as one long vector, and returns a scalar.
Sums are taken in float32 or wider, whatever the leaves hold.

>>> poison, target = {"w": jnp.array([0.0, 3.0])}, {"w": jnp.array([4.0, 0.0])}
>>> [float(d(poison, target)) for d in (d_cos, d_ed, d_add, d_mul)]
[1.0, 25.0, 2.25, 25.0]
"""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

PyTree = Any
Distance = Callable[[PyTree, PyTree], jax.Array]


def d_cos(poison_gradient: PyTree, target_gradient: PyTree) -> jax.Array:
    """One minus the cosine of the angle between the gradients (equation 5); 1 if either is zero."""
    lengths = _length(poison_gradient) * _length(target_gradient)
    inner = _sum(jnp.multiply, poison_gradient, target_gradient)
    return 1 - inner / jnp.where(lengths == 0, 1, lengths)


def d_ed(poison_gradient: PyTree, target_gradient: PyTree) -> jax.Array:
    """The squared Euclidean distance (equation 7)."""
    return _sum(lambda p, t: jnp.square(p - t), poison_gradient, target_gradient)


def d_add(poison_gradient: PyTree, target_gradient: PyTree) -> jax.Array:
    """`relative_distance` plus `d_cos` (equation 8)."""
    distance = relative_distance(poison_gradient, target_gradient)
    return distance + d_cos(poison_gradient, target_gradient)


def d_mul(poison_gradient: PyTree, target_gradient: PyTree) -> jax.Array:
    """`d_ed` times `d_cos` (equation 9), the loss that the paper recommends."""
    return d_ed(poison_gradient, target_gradient) * d_cos(poison_gradient, target_gradient)


def relative_distance(poison_gradient: PyTree, target_gradient: PyTree) -> jax.Array:
    """The Euclidean distance over the target gradient's length, as plotted in Figure 3."""
    return _root(d_ed(poison_gradient, target_gradient)) / _length(target_gradient)


def _sum(term: Callable[..., jax.Array], *trees: PyTree) -> jax.Array:
    def leaf_sum(*leaves: jax.Array) -> jax.Array:
        chex.assert_equal_shape(leaves)
        dtype = jnp.result_type(jnp.float32, *leaves)
        return term(*(jnp.asarray(leaf, dtype) for leaf in leaves)).sum()

    # The barrier keeps this one reduction. XLA would copy a chain of additions into every leaf's
    # derivative, and take minutes to compile a model of many layers.
    sums = jnp.stack(jax.tree.leaves(jax.tree.map(leaf_sum, *trees)))
    return jax.lax.optimization_barrier(sums).sum()


def _length(tree: PyTree) -> jax.Array:
    return _root(_sum(jnp.square, tree))


def _root(square: jax.Array) -> jax.Array:
    """A square root whose derivative at zero is zero rather than infinite."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))
