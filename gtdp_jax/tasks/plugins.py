"""The user's own code, named on the command line as `package.module:factory`."""

import functools
import hashlib
import importlib
import site
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gtdp_jax.errors import InputError
from gtdp_jax.runs import files


class Plugin(NamedTuple):
    factory: Callable[..., Any]
    digest: str  # Of its package's source, and of the other local modules that it imports.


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

    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    hasher = hashlib.sha256()
    for key, loaded in sorted(sys.modules.items()):
        package, file = key.partition(".")[0], vars(loaded).get("__file__") if loaded else None
        if not file or not Path(file).is_file():
            continue
        local = package != "gtdp_jax" and not any(map(Path(file).is_relative_to, libraries))
        if package == module.partition(".")[0] or (local and key not in before):
            hasher.update(Path(file).read_bytes())
    return Plugin(factory, hasher.hexdigest())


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
