"""The user's own code, named on the command line as `package.module:factory`."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gtdp_jax.errors import InputError
from gtdp_jax.runs import files


class Plugin(NamedTuple):
    factory: Callable[..., Any]
    imported: dict[str, bool]  # Each module that was loaded by then, and whether it was new.


def is_plugin(name: str) -> bool:
    return ":" in name


@functools.cache
def load(name: str) -> Plugin:
    """Looks in the working directory last, so that nothing there can shadow a library."""
    module, _, attribute = name.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    before = set(sys.modules)
    try:
        factory = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:
        raise InputError(
            f"cannot import {name} ({cause(error)}). Give package.module:factory, installed or in "
            "the working directory."
        ) from error
    if not callable(factory):
        raise InputError(f"{name} is not a function or a class. Name one.")

    return Plugin(_unique(factory), {key: key not in before for key in sys.modules})


def forget() -> None:
    """Makes the next `load` look again, as it must once a notebook cell has been run anew."""
    load.cache_clear()


def _unique(factory: Callable[..., Any]) -> Callable[..., Any]:
    """The factory as a new object. JAX would reuse its programs although a helper had changed."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return factory(*args, **kwargs)

    with contextlib.suppress(ValueError):  # Some built-in functions have none.
        target = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
        call.__signature__ = inspect.signature(target)  # type: ignore[attr-defined]
    return call


def cause(error: Exception) -> str:
    """Someone else's error, in one line."""
    return f"{type(error).__name__}: {error}".partition("\n")[0][:200]


def trust(name: str, cache_dir: Path) -> None:
    """Notes that the user named this code themselves, so that a checkpoint may name it too."""
    _token(name, cache_dir).parent.mkdir(mode=0o700, exist_ok=True)
    _token(name, cache_dir).touch()


def is_trusted(name: str, cache_dir: Path) -> bool:
    return _token(name, cache_dir).exists()


def _token(name: str, cache_dir: Path) -> Path:
    return cache_dir / "trusted" / files.fingerprint(name)
