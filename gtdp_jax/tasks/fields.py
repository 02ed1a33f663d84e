"""How a field of the settings becomes a flag."""

import dataclasses
import math
from typing import Any


def flag(default: Any, text: str, *, least: float = -math.inf, incidental: bool = False) -> Any:
    """An incidental flag does not shape the results, so it may change when a run resumes."""
    metadata = {"help": text, "least": least, "incidental": incidental, "optional": False}
    return dataclasses.field(default=default, metadata=metadata)


def option(text: str, *, least: float = -math.inf) -> Any:
    """A flag that joins a run's identity only when given, so that adding one renames no folder."""
    metadata = {"help": text, "least": least, "incidental": False, "optional": True}
    return dataclasses.field(default=None, metadata=metadata)


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")
