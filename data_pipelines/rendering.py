"""A small ray marcher: one solid, given by its signed distance, in front of a painted backdrop."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SIZE = 32

# (x, y, z) -> the distance to the surface, negative inside. y is up; solids fit in the unit ball.
Solid = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Scenes(NamedTuple):
    """One row per picture."""

    azimuth: np.ndarray  # Of the camera, in radians.
    elevation: np.ndarray
    zoom: np.ndarray
    offset: np.ndarray  # [n, 2]: the solid's place in the frame, which spans -1 to 1.
    stretch: np.ndarray  # [n, 3]: its proportions, each at most 1.
    colour: np.ndarray  # [n, 3]
    marking: np.ndarray  # [n, 3]: the colour added to it in bands.
    bands: np.ndarray  # [n, 3]: their wave vector on the solid.
    light: np.ndarray  # [n, 3]: towards the lamp, in the camera's frame; its length is its power.
    backdrop: np.ndarray  # [n, SIZE, SIZE, 3]


def render(solid: Solid, scenes: Scenes) -> np.ndarray:
    """`[n, SIZE, SIZE, 3]` floats, through an orthographic camera."""
    s = Scenes(*(np.asarray(field, np.float32) for field in scenes))
    camera = _camera(s.azimuth, s.elevation)
    line = np.linspace(-1, 1, SIZE, dtype=np.float32)
    frame = np.stack(np.meshgrid(line, -line), axis=-1)
    plane = (frame - s.offset[:, None, None]) / s.zoom[:, None, None, None]

    # Only the rays that enter the unit ball are followed, from where they enter it.
    depth = 1 - np.square(plane).sum(-1)
    rays = np.nonzero(depth > 0)
    picture = rays[0]
    start = np.column_stack([plane[rays], np.sqrt(depth[rays])])
    stretch = s.stretch[picture].T.copy()
    point = np.einsum("ni,nij->jn", start, camera[picture], order="C") / stretch
    stride = -camera[picture, 2].T.copy() / stretch * stretch.min(0)
    nearest = np.full(len(picture), np.inf, np.float32)
    for _ in range(20):
        distance = solid(*point)
        nearest = np.minimum(nearest, distance)
        point += np.minimum(distance, 1) * stride

    nudges = 0.01 * np.eye(3, dtype=np.float32)[..., None]
    normal = np.stack([solid(*(point + nudge)) for nudge in nudges]) - solid(*point)
    normal /= np.linalg.norm(normal, axis=0) + 1e-9
    lamp = np.einsum("ni,nij->nj", s.light, camera)[picture].T
    shade = 0.45 + np.maximum((normal * lamp).sum(0), 0)
    wave = np.sin((point * s.bands[picture].T).sum(0))
    paint = (s.colour[picture] + wave[:, None] * s.marking[picture]) * shade[:, None]
    cover = np.clip(1.5 - nearest / 0.03, 0, 1)[:, None]  # Near misses soften the outline.
    images = s.backdrop.copy()
    images[rays] += cover * (paint - images[rays])
    return images


def _camera(azimuth: np.ndarray, elevation: np.ndarray) -> np.ndarray:
    """`[n, 3, 3]`: the camera's right, up and backward directions in the solid's frame."""
    right = np.stack([np.cos(azimuth), np.zeros_like(azimuth), -np.sin(azimuth)], axis=-1)
    level = np.cos(elevation)
    back = np.stack([np.sin(azimuth) * level, np.sin(elevation), np.cos(azimuth) * level], axis=-1)
    return np.stack([right, np.cross(back, right), back], axis=1)
