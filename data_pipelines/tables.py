"""The small text tables that come with photo sets: cells apart by spaces or tabs."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .dataset import DataError

MAX_BYTES = 10**8


class Line(NamedTuple):
    path: Path
    number: int
    text: str

    def cells(self, *kinds: Callable[[str], Any]) -> list[Any]:
        """One value of each kind. A last `str` takes the rest of the line, spaces and all."""
        cells = self.text.split(maxsplit=len(kinds) - 1 if kinds[-1] is str else -1)
        try:
            return [kind(cell) for kind, cell in zip(kinds, cells, strict=True)]
        except ValueError:
            expected = "a number and a name" if str in kinds else f"{len(kinds)} numbers"
            raise DataError(
                f"line {self.number} of {self.path} is {self.text[:60]!r}, where {expected} "
                "should stand, with spaces or tabs between. Correct it."
            ) from None


def text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DataError(f"{path} is over {MAX_BYTES / 1e6:.0f} MB. Check that it is a table.")
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8")
        raise DataError(f"cannot read {path} ({cause}). Restore it.") from error


def lines(path: Path) -> list[Line]:
    """Those that are not blank."""
    numbered = enumerate(text(path).splitlines(), 1)
    return [Line(path, number, line.strip()) for number, line in numbered if line.strip()]


def keyed(path: Path, *kinds: Callable[[str], Any]) -> dict[int, list[Any]]:
    """The rest of each line, by the number that begins it."""
    table: dict[int, list[Any]] = {}
    for line in lines(path):
        key, *rest = line.cells(int, *kinds)
        if table.setdefault(key, rest) != rest:
            raise DataError(f"line {line.number} of {path} gives {key} a second value. Remove one.")
    return table


def finite(cell: str) -> float:
    if not math.isfinite(value := float(cell)):
        raise ValueError(cell)
    return value
