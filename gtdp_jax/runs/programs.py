"""Fingerprints of what a JAX function computes.

A digest of source files would miss a shared helper, a lazy import, a settings file or a notebook
cell, and would change with a comment. The traced program has exactly what reaches the result.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from gtdp_jax.data_pipelines.dataset import digest
from gtdp_jax.models import device


def traced(fn: Callable[..., Any], *inputs: Any) -> tuple[str, Any]:
    """A digest of `fn`'s program with its constants, and the shapes of its outputs.

    Only the shapes of `inputs` count. The digest is the same on every kind of device, but another
    version of JAX or Flax may give another.
    """

    def program(*arguments: Any) -> Any:  # A new function, with one name whatever `fn` is called.
        return fn(*arguments)

    with device.portable(), jax.default_matmul_precision("default"):
        trace = jax.jit(program).trace(*inputs)
        text = trace.lower(lowering_platforms=("cpu",)).as_text()
    # From JAX 0.12 on, large constants are left out of the text.
    text += digest(*map(_array, _constants(trace.jaxpr)))
    if "python_cpu_callback" in text or "python_callback" in text:
        # The program hands part of its work back to Python, which only its output can show.
        outputs = jax.jit(program)(*jax.tree.map(_example, inputs))
        text += digest(*map(_array, jax.tree.leaves(outputs)))
    return hashlib.sha256(text.encode()).hexdigest(), trace.out_info


def _constants(program: Any) -> Iterator[Any]:
    """The arrays that are written into a jaxpr, or into any jaxpr inside it."""
    yield from getattr(program, "consts", ())
    program = getattr(program, "jaxpr", program)
    atoms = [*program.outvars, *(atom for equation in program.eqns for atom in equation.invars)]
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal) and np.ndim(atom.val))
    for value in (value for equation in program.eqns for value in equation.params.values()):
        for inner in value if isinstance(value, tuple) else [value]:
            if hasattr(inner, "eqns"):
                yield from _constants(inner)


def _array(value: Any) -> np.ndarray:
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )
    return np.atleast_1d(np.asarray(jax.random.key_data(value) if is_key else value))


def _example(leaf: Any) -> Any:
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    most = 256 if leaf.dtype == np.uint8 else 1
    return (most * np.random.default_rng(0).random(leaf.shape)).astype(leaf.dtype)
