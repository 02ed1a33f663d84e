"""A labelled image set in memory."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class DataError(ValueError):
    """Data that cannot be used. The message names the cause and the remedy."""


class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True, eq=False)
class Dataset:
    """Images in their published order, with the constants that classifiers normalise them by."""

    name: str
    classes: tuple[str, ...]
    train: Split
    test: Split
    mean: tuple[float, ...]
    std: tuple[float, ...]
    synthetic: bool = False

    @cached_property
    def train_digest(self) -> str:
        return digest(*self.train)

    @cached_property
    def test_digest(self) -> str:
        return digest(*self.test)


def digest(*arrays: np.ndarray) -> str:
    """A fingerprint of the arrays' types, shapes and values."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()


def checked_size(size: int | None, available: int, split: str) -> int:
    """How many images to take from the front of a split. None is all of them."""
    if size is not None and not 0 < size <= available:
        raise DataError(f"the {split} size must be from 1 to {available}, not {size}.")
    return size or available
