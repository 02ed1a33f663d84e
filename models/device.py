"""Which kind of device the layers arrange their arithmetic for."""

import contextlib
from typing import Any

import jax

# JAX knows of this setting, so it never reuses what it traced under the other value.
_portable = jax.make_user_context(False)


def platform() -> str:
    """JAX's backend, such as "cpu" or "gpu", or within `portable`, "any"."""
    return "any" if _portable.value else jax.default_backend()


def portable() -> contextlib.AbstractContextManager[Any]:
    """A block in which layers take their plain form, so that they trace alike on every device."""
    return _portable(True)
