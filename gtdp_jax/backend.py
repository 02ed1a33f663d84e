"""What to ask of XLA on the device at hand. Nothing here runs on import."""

import functools
from collections.abc import Callable
from typing import Any

import jax

_OPTIONS: dict[str, dict[str, Any]] = {
    # By default XLA hands convolutions to YNNPACK, whose weight gradients run at a third of the
    # speed on wide images. This keeps it to matrix products.
    "cpu": {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_ELTWISE"},
}


def compiler_options() -> dict[str, Any]:
    """The XLA options that the command line compiles with, for your own outermost `jax.jit`.

    Options that the installed XLA does not know are left out. Calling this starts JAX's backend.

    >>> double = jax.jit(lambda x: 2 * x, compiler_options=compiler_options())
    """
    options = _OPTIONS.get(jax.default_backend(), {})
    return {name: value for name, value in options.items() if _accepted(name, value)}


def jit(fn: Callable[..., Any], **kwargs: Any) -> Any:
    """`jax.jit` with `compiler_options`. JAX refuses to nest the result in another `jit`."""
    return jax.jit(fn, compiler_options=compiler_options(), **kwargs)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@functools.cache
def _accepted(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
