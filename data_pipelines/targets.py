"""The views of one object, and which of them the poisoner knows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from unicodedata import normalize

import numpy as np

from . import photos
from .dataset import DataError, digest


@dataclass(frozen=True, eq=False)
class Target:
    """Views in viewing order.

    Attributes:
        names: each view's file name or description.
        angles: each view's bearing in degrees, where that is known.
        conditions: what was controlled, such as "lighting", with each view's value.
        copies: files left out because they repeat an earlier view, with that view's name.
    """

    name: str
    images: np.ndarray
    names: tuple[str, ...]
    angles: np.ndarray | None = None
    conditions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        return digest(self.images, np.array(self.names))

    @property
    def unit(self) -> str:
        return "frames" if self.angles is None else "degrees"

    def distance_to(self, known: np.ndarray) -> np.ndarray:
        """Each view's distance, in `unit`, to the nearest view in the mask `known`."""
        places = np.arange(len(self.images)) if self.angles is None else self.angles
        gaps = np.abs(places[:, None] - places[known][None])
        return (gaps if self.angles is None else np.minimum(gaps, 360 - gaps)).min(1)


def from_folder(path: Path, size: tuple[int, int]) -> Target:
    """One object's photos in name order. A copy counts once, or it could be known and held out."""
    files = photos.find(path)
    images = photos.read_all(files, size)
    first: dict[bytes, int] = {}
    originals = [first.setdefault(image.tobytes(), i) for i, image in enumerate(images)]
    kept = list(first.values())
    return Target(
        name=path.resolve().name,
        images=images[kept],
        names=tuple(files[i].name for i in kept),
        copies={files[i].name: files[j].name for i, j in enumerate(originals) if i != j},
    )


def evenly_spaced(target: Target, count: int) -> np.ndarray:
    """A mask of `count` known views, each in the middle of its share of the sequence."""
    _check_count(target, count)
    return _mask(target, (2 * np.arange(count) + 1) * len(target.images) // (2 * count))


def arc(target: Target, count: int) -> np.ndarray:
    """A mask of `count` consecutive known views.

    They are the middle ones, so that distances to them hold whether or not the ends meet.
    """
    _check_count(target, count)
    return _mask(target, np.arange(count) + (len(target.images) - count) // 2)


def named(target: Target, names: Sequence[str]) -> np.ndarray:
    """A mask of the views with these file names."""
    numbers = {name: number for number, name in enumerate(target.names)}
    numbers |= {copy: numbers[original] for copy, original in target.copies.items()}
    numbers = {normalize("NFC", name): number for name, number in numbers.items()}
    try:
        chosen = {numbers[normalize("NFC", Path(name).name)] for name in names}
    except KeyError as error:
        raise DataError(
            f"{target.name} has no view {error}. Its views are named like {target.names[0]!r}."
        ) from None
    _check_count(target, len(chosen))
    return _mask(target, np.array(sorted(chosen)))


def _mask(target: Target, numbers: np.ndarray) -> np.ndarray:
    return np.isin(np.arange(len(target.images)), numbers)


def _check_count(target: Target, count: int) -> None:
    views = len(target.images)
    if count >= views:
        raise DataError(
            f"{target.name} has {views} distinct views, so {count} known views leave none to "
            "hold out. Add photos, or know fewer."
        )
