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
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.hashsalt": "gtdp", "svg.fonttype": "none"}):
        figure = Figure(figsize=(4.8, 2.8))
        axes = figure.add_axes((0.14, 0.17, 0.83, 0.78), xlabel=x, ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params(axis="x", integer=True)
        for _, group in itertools.groupby(points, lambda point: point.get("restart")):
            line = list(group)
            axes.plot([p[x] for p in line], [p[y] for p in line], ".-" if len(line) < 20 else "-")
        for before, after in itertools.pairwise(points):
            if after.get("retraining", 0) > before.get("retraining", 0):
                axes.axvline(after[x] - 0.5, color="grey", linestyle=":")
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return _data_url("image/svg+xml", buffer)


def _data_url(media_type: str, buffer: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
