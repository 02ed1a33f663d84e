"""Keeps convolutions fast inside `jax.lax.scan` on a CPU.

XLA's fast CPU kernels want NHWC images and HWIO kernels. It transposes other convolutions, which
include every gradient's, into that form at the top level of a program only; in a loop they fall to
a scalar kernel, and a chunked ResNet-18 crafting step takes over ten times as long (jax#12868).
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core


def channels_last(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with each of its convolutions between explicit transposes."""

    def rewritten(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), _run(jaxpr, jax.tree.leaves(args)))

    return rewritten


def _run(closed: core.ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        primitive, params, inputs = equation.primitive, equation.params, read(equation.invars)
        if primitive is core.primitives.jit_p:
            result = _run(params["jaxpr"], inputs)
        elif primitive is jax.lax.conv_general_dilated_p:
            result = _convolve(*inputs, **params)
        else:
            with equation.ctx.manager:
                result = primitive.bind(*inputs, **primitive.get_bind_params(params))
        results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _convolve(*operands: jax.Array, dimension_numbers: Any, **params: Any) -> Any:
    # A spec lists the axes for (batch or output feature, input feature, *space).
    images, kernel = operands
    last = images.ndim - 1
    nhwc, hwio = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))

    result = jax.lax.conv_general_dilated_p.bind(
        jnp.moveaxis(images, dimension_numbers.lhs_spec, nhwc),
        jnp.moveaxis(kernel, dimension_numbers.rhs_spec, hwio),
        dimension_numbers=jax.lax.ConvDimensionNumbers(nhwc, hwio, nhwc),
        **params,
    )
    return jnp.moveaxis(result, nhwc, dimension_numbers.out_spec)
