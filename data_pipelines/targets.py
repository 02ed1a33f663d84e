"""The views of one object, and which of them the poisoner knows."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from unicodedata import normalize

import numpy as np

from . import photos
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
        label: the true class, by name or number, if the source states it.
        known: a mask of the known views, if the source fixes them.
    """

    name: str
    images: np.ndarray
    names: tuple[str, ...]
    angles: np.ndarray | None = None
    conditions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)
    label: str | None = None
    known: np.ndarray | None = None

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
        return np.where(self.scenes[:, None] == self.scenes[known][None], gaps, np.inf).min(1)


def from_folder(path: Path, size: tuple[int, ...]) -> Target:
    """One object's photos in name order. `size` is as for `photos.read_all`."""
    files = photos.find(path)
    names = tuple(file.name for file in files)
    return distinct(Target(path.resolve().name, photos.read_all(files, size), names))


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
    """Keeps the first of views with the same pixels, or one could be both known and held out."""
    first: dict[bytes, int] = {}
    originals = [first.setdefault(image.tobytes(), i) for i, image in enumerate(target.images)]
    kept, names = list(first.values()), target.names
    known = None if target.known is None else target.known[kept]
    if known is not None and known.all():
        raise DataError(f"{target.name}'s held-out views are all copies of known ones. Add others.")
    return dataclasses.replace(
        target,
        images=target.images[kept],
        names=tuple(names[i] for i in kept),
        angles=None if target.angles is None else target.angles[kept],
        conditions={k: tuple(values[i] for i in kept) for k, values in target.conditions.items()},
        copies={names[i]: names[j] for i, j in enumerate(originals) if i != j},
        known=known,
    )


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
