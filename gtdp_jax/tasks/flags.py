"""From the words of a command to frozen settings. Nothing here imports JAX."""

import argparse
import dataclasses
import os
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

from gtdp_jax import __version__
from gtdp_jax.errors import InputError
from gtdp_jax.tasks import presets, provenance, relevance
from gtdp_jax.tasks.fields import flag_name
from gtdp_jax.tasks.settings import (
    NO_WEIGHTS,
    SWITCH_DEFAULTS,
    TASKS,
    EvaluateSettings,
    GtdpSettings,
    ReproduceSettings,
    Settings,
)


def parse(argv: Sequence[str]) -> Settings:
    """The settings that these arguments ask for. Prints help and exits if they ask for that."""
    settings, ignored = parse_leniently(argv)
    for name, reason in ignored.items():
        raise InputError(f"{flag_name(name)} would change nothing: {reason}. Leave it out.")
    return settings


def parse_leniently(argv: Sequence[str]) -> tuple[Settings, dict[str, str]]:
    """As `parse`, but it returns the given flags that have no effect, each with the reason."""
    # argparse would stop reading `--victims=a b` at the first value.
    words = [part for arg in argv for part in (arg.split("=", 1) if arg[:2] == "--" else [arg])]
    task = _given(Settings, words, "task").get("task", "gtdp")
    kind = TASKS[task]
    given = _given(kind, words)
    inherited: dict[str, Any] = {}
    if "poisons" in given:
        inheritance = provenance.inherited(kind, given)
        inherited = _given(kind, inheritance.words)
        inherited |= {"victim_epochs": inheritance.victim_epochs} if task == "evaluate" else {}
    defaults = _defaults(task, inherited | given) | inherited
    unknown = _parser(task, defaults).parse_known_args(words)[1]
    if unknown and kind is not ReproduceSettings:
        raise InputError(
            f"--task={task} does not take {unknown[0]}. See --task={task} --help for its flags."
        )

    values: dict[str, Any] = defaults | given
    values |= {"words": tuple(words)} if kind is ReproduceSettings else {}
    if str(values.get("victim_weights")) == NO_WEIGHTS:
        values["victim_weights"] = None
    # A poison set passes on its epochs as a flag only if its maker chose them.
    settings = kind(**values, chosen=tuple(sorted({*given, *inherited.keys() & {"epochs"}})))
    usual = defaults | SWITCH_DEFAULTS | ({"preset": "demo"} if "poisons" not in given else {})
    return settings, {
        name: reason
        for name, reason in sorted(relevance.unused(settings).items())
        if name in given and (given[name] != usual.get(name) or name == "known_layout")
    }


def lists(task: str) -> set[str]:
    """The flags that take several values, and may be repeated to add more."""
    return {f.name for f in _fields(TASKS[task]) if typing.get_origin(f.type) is tuple}


def _defaults(task: str, given: Mapping[str, Any]) -> dict[str, Any]:
    kind, preset = TASKS[task], given.get("preset", "demo")
    values = {field.name: field.default for field in _fields(kind)}
    supplied = presets.defaults(preset, given.get("dataset"), task)
    if kind is GtdpSettings:
        supplied |= presets.recipe(given.get("recipe", "paper"), preset, given)
    elif kind is EvaluateSettings:
        supplied.pop("adversarial_class", None)
    values |= {name: value for name, value in supplied.items() if name in values}
    return values | {"task": task, "preset": preset}


def _parser(task: str, defaults: Mapping[str, Any]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="gtdp",
        usage="%(prog)s [--task TASK] [--preset PRESET] [--FLAG VALUE ...]",
        description=TASKS[task].__doc__,
        epilog="Add --task or --preset to --help to see their flags and defaults.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    hidden = relevance.never_used(task)
    for field in _fields(TASKS[task]):
        _add(parser, field, defaults[field.name], hidden=field.name in hidden)
    return parser


def _given(kind: type[Settings], words: Sequence[str], *names: str) -> dict[str, Any]:
    """The values of the flags among the words: of these flags, or of all that the task has."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for field in _fields(kind):
        if field.name in names or not names:
            _add(parser, field, None)
    values = vars(parser.parse_known_args(words)[0])
    return {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}


def _fields(kind: type[Settings]) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if field.metadata["help"]]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message.removeprefix("argument "))


def _add(
    parser: argparse.ArgumentParser,
    field: dataclasses.Field[Any],
    default: Any,
    *,
    hidden: bool = False,
) -> None:
    kind: Any = field.type
    options: dict[str, Any] = {}
    if typing.get_origin(kind) is tuple:
        options |= {"nargs": "+", "action": "extend"}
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
    text = argparse.SUPPRESS if hidden else field.metadata["help"] + shown
    parser.add_argument(flag_name(field.name), default=argparse.SUPPRESS, help=text, **options)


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
