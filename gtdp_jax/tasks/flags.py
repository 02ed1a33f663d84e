"""From the words of a command to frozen settings. Nothing here imports JAX."""

import argparse
import dataclasses
import os
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

from gtdp_jax import __version__
from gtdp_jax.errors import InputError
from gtdp_jax.tasks import presets, provenance
from gtdp_jax.tasks.fields import flag_name
from gtdp_jax.tasks.settings import (
    TASKS,
    EvaluateSettings,
    GtdpSettings,
    ReproduceSettings,
    Settings,
)


def parse(argv: Sequence[str]) -> Settings:
    """The settings that these arguments ask for. Prints help and exits if they ask for that."""
    # argparse would stop reading `--victims=a b` at the first value.
    words = [part for arg in argv for part in (arg.split("=", 1) if arg[:2] == "--" else [arg])]
    task = _given(Settings, words, "task").get("task", "gtdp")
    kind = TASKS[task]
    given = _given(kind, words, *(field.name for field in _fields(kind)))
    if "poisons" in given:
        words = provenance.inherited(kind, given) + words
        given = _given(kind, words, "preset", "dataset")
    preset = given.get("preset", "demo")
    defaults = presets.defaults(preset, given.get("dataset"), task) | {
        "task": task,
        "preset": preset,
    }
    if kind is GtdpSettings:
        defaults |= presets.recipe(given.get("recipe", ""), preset)
    elif kind is EvaluateSettings:
        defaults.pop("adversarial_class", None)
    parser = _Parser(
        prog="gtdp",
        usage="%(prog)s [--task TASK] [--preset PRESET] [--FLAG VALUE ...]",
        description=kind.__doc__,
        epilog="Add --task or --preset to --help to see their flags and defaults.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    for field in _fields(kind):
        _add(parser, field, defaults.get(field.name, field.default))
    values, unknown = parser.parse_known_args(words)
    if kind is ReproduceSettings:
        values.words = words
    elif unknown:
        raise InputError(
            f"--task={task} does not take {unknown[0]}. See --task={task} --help for its flags."
        )
    frozen: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in vars(values).items()
    }
    return kind(**frozen)


def _given(kind: type[Settings], words: Sequence[str], *names: str) -> dict[str, Any]:
    """The values of those of these flags that are among the words."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for field in dataclasses.fields(kind):
        if field.name in names:
            _add(parser, field, None)
    values = vars(parser.parse_known_args(words)[0])
    return {name: value for name, value in values.items() if value is not None}


def _fields(kind: type[Settings]) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if field.metadata["help"]]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message.removeprefix("argument "))


def _add(parser: argparse.ArgumentParser, field: dataclasses.Field[Any], default: Any) -> None:
    kind: Any = field.type
    options: dict[str, Any] = {}
    if typing.get_origin(kind) is tuple:
        options["nargs"] = "+"
    if typing.get_origin(kind) in (tuple, types.UnionType, typing.Union):
        kind = typing.get_args(kind)[0]
    if kind is bool:
        options["action"] = "store_true"
    elif typing.get_origin(kind) is Literal:
        options["choices"] = typing.get_args(kind)
    else:
        options["type"] = _place if field.name == "workdir" else _path if kind is Path else kind
        options["metavar"] = {Path: "PATH", str: "NAME", int: "N", float: "X"}[kind]
    listed = " ".join(default) if isinstance(default, tuple) else default
    shown = (
        "" if listed in (None, "") or kind is bool else f" (default: {listed})".replace("%", "%%")
    )
    parser.add_argument(
        flag_name(field.name), default=default, help=field.metadata["help"] + shown, **options
    )


def _place(text: str) -> Any:
    if not text.startswith("gs://"):
        return _path(text)
    # If TensorFlow is installed, etils would otherwise reach buckets through it and not through
    # gcsfs. It is slow to import, and looks for credentials in other places.
    os.environ["EPATH_USE_TF"] = "false"
    from etils import epath

    return epath.Path(text)


def _path(text: str) -> Path:
    if not text or "://" in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not a local path")
    return Path(text).expanduser()  # The shell leaves the ~ of --flag=~/x alone.
