"""Figures as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

Results = Mapping[str, Any]


def percent(fraction: float) -> str:
    return f"{fraction:.1%}"


def aligned(lines: Sequence[Sequence[str]]) -> str:
    """Columns for a terminal. The first line is their headings."""
    grid = Table(*lines[0], box=None, pad_edge=False)
    for line in lines[1:]:
        grid.add_row(*map(Text, line))
    console = Console(width=1000, color_system=None)
    with console.capture() as capture:
        console.print(grid)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
