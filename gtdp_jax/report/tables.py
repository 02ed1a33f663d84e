"""Figures as text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text

Results = Mapping[str, Any]

_NAMED = {
    "\\": "backslash",
    "^": "asciicircum",
    "~": "asciitilde",
    "<": "less",
    ">": "greater",
    "|": "bar",
}
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {sign: f"{{{sign}}}" for sign in "[*"}  # At a row's start, they would join the \\ before.
    | {sign: f"\\text{name}{{}}" for sign, name in _NAMED.items()}
)


def percent(fraction: float) -> str:
    return f"{fraction:.1%}"


def row_name(row: Results) -> str:
    return row["victim"] + ("" if row["defense"] == "none" else f"/{row['defense']}")


def aligned(lines: Sequence[Sequence[str]]) -> str:
    """Columns for a terminal. The first line is their headings."""
    grid = Table(*map(escape, lines[0]), box=None, pad_edge=False)
    for line in lines[1:]:
        grid.add_row(*map(Text, line))
    console = Console(width=1000, color_system=None)
    with console.capture() as capture:
        console.print(grid)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def inert(cell: str, guard: str = "'") -> str:
    """Keeps a spreadsheet from running a cell of CSV as a formula."""
    return guard + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def markdown(title: str, lines: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    def text(words: str) -> str:
        special = r"[\\`*<>\[\]|&~$]|(?<![^\W_])_|_(?![^\W_])"
        return re.sub(special, r"\\\g<0>", " ".join(words.split()))

    rows = [f"| {' | '.join(map(text, line))} |" for line in lines]
    rows.insert(1, "|" + " --- |" * len(lines[0]))
    return "\n\n".join([f"# {text(title)}", "\n".join(rows), *map(text, notes)]) + "\n"


def latex(title: str, lines: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """A `table` that needs no package."""

    def text(words: str) -> str:
        return " ".join(words.split()).translate(_LATEX)

    head, *body = (" & ".join(map(text, line)) + r" \\" for line in lines)
    caption = text(" ".join([f"{title}.", *notes]))
    opening = rf"\begin{{table}}\small\centering\caption{{{caption}}}"
    columns = rf"\begin{{tabular}}{{{'l' * len(lines[0])}}}"
    parts = (
        opening,
        columns,
        r"\hline",
        head,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}\end{table}",
    )
    return "\n".join(parts) + "\n"
