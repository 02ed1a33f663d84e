"""A labelled image set."""

import hashlib
import math
from dataclasses import dataclass, replace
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

    def take(self, indices: np.ndarray) -> "Split":
        """The images at `indices`. A stream stays a stream."""
        if isinstance(self.images, Stream):
            return Split(
                replace(self.images, records=self.images.records[indices]), self.labels[indices]
            )
        return Split(self.images[indices], self.labels[indices])


@dataclass(frozen=True, eq=False)
class Dataset:
    """Images in their published order, with the constants that classifiers normalise them by.

    Attributes:
        mirror: whether a mirror image keeps its class, as a car does and a digit does not.
        margin: as in `photos.Frame`, for photos that are to look like these images.
        notes: sentences for whoever reads the results, on what was left out or changed.
        repeated: a mask of the test images that are copies of training images, if they were sought.
        sizes_read: how many training and test images were read, if they were then split anew.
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
    notes: tuple[str, ...] = ()
    repeated: np.ndarray | None = None
    sizes_read: tuple[int, int] | None = None

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.train.images.shape[1:]

    @property
    def streamed(self) -> bool:
        return isinstance(self.train.images, Stream)

    @cached_property
    def scored(self) -> Split:
        """The test images that count towards a score: those that no model was trained on."""
        if self.repeated is None or not self.repeated.any():
            return self.test
        return self.test.take(np.flatnonzero(~self.repeated))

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
