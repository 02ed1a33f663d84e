"""A labelled image set."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .streams import Images, Stream

MAX_BYTES = 16 * 10**9  # Of pixels, for a set that is held in memory whole.


class DataError(ValueError):
    """Data that cannot be used. The message names the cause and the remedy."""


class Split(NamedTuple):
    images: Any  # An array, or for a large set a `Stream`.
    labels: np.ndarray


@dataclass(frozen=True, eq=False)
class Dataset:
    """Images in their published order, with the constants that classifiers normalise them by.

    Attributes:
        mirror: whether a mirror image keeps its class, as a car does and a digit does not.
        margin: as in `photos.Frame`, for photos that are to look like these images.
    """

    name: str
    classes: tuple[str, ...]
    train: Split
    test: Split
    mean: tuple[float, ...]
    std: tuple[float, ...]
    synthetic: bool = False
    mirror: bool = True
    margin: int = 0

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.train.images.shape[1:]

    @property
    def streamed(self) -> bool:
        return isinstance(self.train.images, Stream)

    @cached_property
    def train_digest(self) -> str:
        return digest(*self.train)

    @cached_property
    def test_digest(self) -> str:
        return digest(*self.test)


def digest(*arrays: Images) -> str:
    """A fingerprint of the arrays' types, shapes and values."""
    hasher = hashlib.sha256()
    for array in arrays:
        if isinstance(array, Stream):
            hasher.update(f"{array.source}{array.shape}".encode())
            array = array.records
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(np.ascontiguousarray(array).view(np.uint8).data)
    return hasher.hexdigest()


def checked_size(size: int | None, available: int, split: str) -> int:
    """How many images to take from the front of a split. None is all of them."""
    if size is not None and not 0 < size <= available:
        raise DataError(f"the {split} size must be from 1 to {available}, not {size}.")
    return size or available


def check_memory(name: object, shape: tuple[int, ...]) -> None:
    """Refuses pixels of this shape before any are read, if there would be too many."""
    if math.prod(shape) > MAX_BYTES:
        raise DataError(
            f"{name} would take {math.prod(shape) / 1e9:,.0f} GB as {shape[0]:,} images of "
            f"{shape[1]}x{shape[2]}, and the limit is {MAX_BYTES / 1e9:.0f}. "
            "Lower --image-size or --train-size."
        )
