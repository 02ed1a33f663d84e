"""Pictures and plots as data URLs, so that a page needs no other file."""

import base64
import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

Points = Sequence[Mapping[str, Any]]


def picture(image: np.ndarray) -> str:
    """The first three channels as colour, or if there are fewer, the first as grey."""
    buffer = io.BytesIO()
    Image.fromarray(image[..., :3] if image.shape[2] >= 3 else image[..., 0]).save(buffer, "PNG")
    return _data_url("image/png", buffer)


def curve(points: Points, x: str, y: str, label: str) -> str:
    """One line per restart, with a dotted rule wherever the surrogate was retrained."""
    axes = _axes(x, label)
    for _, group in itertools.groupby(points, lambda point: point.get("restart")):
        _line(axes, list(group), x, y)
    for before, after in itertools.pairwise(points):
        if after.get("retraining", 0) > before.get("retraining", 0):
            axes.axvline(after[x] - 0.5, color="grey", linestyle=":")
    return _svg(axes)


def lines(named: Mapping[str, Points], x: str, y: str, label: str) -> str:
    """A line for each name, through its points in the order of `x`."""
    axes = _axes(x, label)
    drawn = [_line(axes, sorted(points, key=lambda p: p[x]), x, y) for points in named.values()]
    _legend(axes, drawn, list(named))
    return _svg(axes)


def scatter(points: Sequence[tuple[str, str, float, float]], x: str, y: str) -> str:
    """Points of (group, name, x, y): a shape for each group, and a colour for each name."""
    from matplotlib import colormaps

    axes, drawn = _axes(x, y), []
    axes.figure.set_size_inches(6, 4)
    groups, names = (list(dict.fromkeys(point[part] for point in points)) for part in (0, 1))
    for group, name, *place in points:
        shape, colour = (
            "osD^vP*X"[groups.index(group) % 8],
            colormaps["tab20"](names.index(name) % 20),
        )
        drawn += axes.plot(*place, shape, color=colour, markeredgecolor="black", markersize=8)
    _legend(
        axes, drawn, [f"{group}, {name}" if len(groups) > 1 else name for group, name, *_ in points]
    )
    return _svg(axes)


def bands(named: Mapping[str, Sequence[tuple[Any, float, Any]]], x: str, y: str) -> str:
    """A line for each name, through points of (x, y, y's interval or None). x may be words."""
    axes, drawn = _axes(x, y), []
    for points in named.values():
        places, values, intervals = zip(*points, strict=True)
        ends = np.array([i or (v, v) for v, i in zip(values, intervals, strict=True)])
        spread = np.abs(ends.T - np.array(values)[None])
        drawn.append(axes.errorbar(places, values, spread, marker=".", elinewidth=0.6))
    _legend(axes, drawn, list(named))
    return _svg(axes)


def heatmap(cells: Mapping[tuple[str, str], float], x: str, y: str, label: str) -> str:
    columns, rows = (list(dict.fromkeys(place[part] for place in cells)) for part in (0, 1))
    values = [[cells.get((column, row), np.nan) for column in columns] for row in rows]
    axes = _axes(x, y)
    axes.figure.colorbar(axes.imshow(values, origin="lower", aspect="auto"), label=label)
    axes.set_xticks(range(len(columns)), columns, fontsize="x-small")
    axes.set_yticks(range(len(rows)), rows, fontsize="x-small")
    return _svg(axes)


def _legend(axes: Any, drawn: Sequence[Any], names: Sequence[str]) -> None:
    axes.legend(drawn, names, fontsize="x-small", frameon=False, loc=(1.02, 0))


def _axes(x: str, label: str) -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(4.8, 2.8)).add_subplot(xlabel=x.replace("_", " "), ylabel=label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(axis="x", integer=x in ("epoch", "step"))
    return axes


def _line(axes: Any, points: Points, x: str, y: str) -> Any:
    style = ".-" if len(points) < 20 else "-"
    return axes.plot([p[x] for p in points], [p[y] for p in points], style)[0]


def _svg(axes: Any) -> str:
    from matplotlib import rc_context
    from matplotlib.text import Text

    for text in axes.figure.findobj(Text):
        text.set_parse_math(False)
    buffer, metadata = io.BytesIO(), {"Date": None, "Creator": None}
    with rc_context({"svg.hashsalt": "gtdp", "svg.fonttype": "none"}):
        axes.figure.savefig(buffer, format="svg", bbox_inches="tight", metadata=metadata)
    return _data_url("image/svg+xml", buffer)


def _data_url(media_type: str, buffer: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
