"""The views of one object, and which of them the poisoner knows."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from . import copies, framing, photos
from .dataset import DataError, Dataset, digest

SCENE = "scene"


@dataclass(frozen=True, eq=False)
class Target:
    """Views in viewing order.

    Attributes:
        names: each view's file name or description.
        angles: each view's bearing in degrees, where that is known.
        conditions: what was controlled, such as "lighting", with each view's value. With `SCENE`
            among them, each scene is a sequence of its own.
        copies: files left out because they repeat an earlier view, with that view's name.
        near_copies: how many of those differ from it in their pixels.
        label: the true class, by name or number, if the source states it.
        known: a mask of the known views, if the source fixes them.
        notes: sentences for whoever reads the results, on how the photos were framed.
    """

    name: str
    images: np.ndarray
    names: tuple[str, ...]
    angles: np.ndarray | None = None
    conditions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)
    label: str | None = None
    known: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    near_copies: int = 0

    def only(self, kept: np.ndarray) -> "Target":
        """The views in the mask `kept`."""
        return dataclasses.replace(
            self,
            images=self.images[kept],
            names=tuple(compress(self.names, kept)),
            angles=None if self.angles is None else self.angles[kept],
            conditions={k: tuple(compress(values, kept)) for k, values in self.conditions.items()},
            known=None if self.known is None else self.known[kept],
        )

    @property
    def digest(self) -> str:
        return digest(self.images, np.array(self.names))

    @property
    def unit(self) -> str:
        return "frames" if self.angles is None else "degrees"

    @property
    def scenes(self) -> np.ndarray:
        return np.array(self.conditions.get(SCENE, ("",) * len(self.images)))

    def distance_to(self, known: np.ndarray) -> np.ndarray:
        """Each view's distance, in `unit`, to the nearest view of its scene in the mask `known`."""
        places = np.arange(len(self.images)) if self.angles is None else self.angles
        gaps = np.abs(places[:, None] - places[known][None])
        gaps = gaps if self.angles is None else np.minimum(gaps, 360 - gaps)
        return np.where(
            self.scenes[:, None] == self.scenes[known][None], gaps.astype(float), np.inf
        ).min(1, initial=np.inf)


def from_folder(path: Path, size: tuple[Any, ...]) -> Target:
    """One object's photos in name order. `size` is as for `photos.read_all`."""
    files = photos.find(path)
    return distinct(from_files(path.resolve().name, files, [file.name for file in files], size))


def from_files(
    name: str, files: Sequence[Path], names: Sequence[str], size: tuple[Any, ...]
) -> Target:
    notes = framing.cropping_notes("views", photos.readable_sizes(files), framing.Frame(*size))
    return Target(name, photos.read_all(files, size), tuple(names), notes=notes)


def from_test_set(dataset: Dataset, index: int) -> Target:
    """The earlier threat model's target: one test image, which is known and is what is scored."""
    images, labels = dataset.test
    if not 0 <= index < len(labels):
        raise DataError(
            f"there is no test image {index}: they run from 0 to {len(labels) - 1}. "
            "Give another, or raise --test-size."
        )
    name, label = f"test image {index}", dataset.classes[labels[index]]
    return Target(name, images[index][None], (name,), label=label, known=np.array([True]))


def distinct(target: Target) -> Target:
    """Keeps the first of views that show the same picture, however each was saved or scaled.

    Otherwise one picture could be both known and held out. It is known if any copy of it was.
    """
    originals, names = copies.firsts(target.images), target.names
    kept = originals == np.arange(len(originals))
    known = None if target.known is None else np.isin(originals, originals[target.known])
    if known is not None and known.all() and not np.all(target.known):
        raise DataError(f"{target.name}'s held-out views are all copies of known ones. Add others.")
    found = {names[number]: names[originals[number]] for number in np.flatnonzero(~kept)}
    near = target.near_copies + int(
        (target.images != target.images[originals]).any((1, 2, 3)).sum()
    )
    whole = dataclasses.replace(target, known=known, copies=target.copies | found, near_copies=near)
    return whole.only(kept)


def evenly_spaced(target: Target, count: int) -> np.ndarray:
    """A mask of `count` known views per scene, each in the middle of its share of the sequence."""
    return _per_scene(
        target, count, lambda views: (2 * np.arange(count) + 1) * views // (2 * count)
    )


def arc(target: Target, count: int, at: float = 0.5) -> np.ndarray:
    """A mask of `count` consecutive known views per scene.

    `at` is 0 for the first ones and 1 for the last. Distances to the middle ones hold whether or
    not the sequence's ends meet.
    """
    return _per_scene(target, count, lambda views: np.arange(count) + int((views - count) * at))


def named(target: Target, names: Sequence[str]) -> np.ndarray:
    """A mask of the views with these names, or at paths that end in them."""
    numbers = {name: number for number, name in enumerate(target.names)}
    numbers |= {copy: numbers[original] for copy, original in target.copies.items()}
    numbers = {normalize("NFC", name): number for name, number in numbers.items()}
    known = np.zeros(len(target.images), bool)
    for name in names:
        parts = Path(normalize("NFC", name)).parts
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        view = next((numbers[ending] for ending in endings if ending in numbers), None)
        if view is None:
            raise DataError(
                f"{target.name} has no view {name!r}. Its views are named like {target.names[0]!r}."
            )
        known[view] = True
    _check_count(target.name, len(known), int(known.sum()))
    return known


def _per_scene(target: Target, count: int, choose: Callable[[int], np.ndarray]) -> np.ndarray:
    scenes, known = target.scenes, np.zeros(len(target.images), bool)
    for scene in np.unique(scenes):
        views = np.flatnonzero(scenes == scene)
        _check_count(target.name + (f"/{scene}" if scene else ""), len(views), count)
        known[views[choose(len(views))]] = True
    return known


def _check_count(name: str, views: int, count: int) -> None:
    if count >= views:
        raise DataError(
            f"{name} has {views} distinct views, so {count} known views leave none to "
            "hold out. Add photos, or know fewer."
        )
