"""What the readers of users' own sets share: checks, the split, the size and the statistics."""

import contextlib
import math
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from .dataset import DataError, Dataset, Split, check_memory, checked_size, digest
from .streams import Stream

MAX_DEFAULT_SIDE = 224
_TEST_EVERY = 5


def check_labels(source: object, labels: np.ndarray, classes: Sequence[str]) -> None:
    wrong = labels[(labels < 0) | (labels >= len(classes))]
    if wrong.size:
        raise DataError(
            f"{source} has the label {wrong[0]}, but its {len(classes)} classes are numbered from "
            f"0 to {len(classes) - 1}. Correct the labels."
        )


def too_large(name: object, shape: tuple[int, ...], resident_bytes: float) -> bool:
    """Whether to stream a set of this shape. Even then, a sample of it must fit in memory."""
    streamed = math.prod(shape) > resident_bytes
    check_memory(name, (len(sample(shape[0])) if streamed else shape[0], *shape[1:]))
    return streamed


def stream(
    decode: Callable[[np.ndarray], np.ndarray],
    records: np.ndarray,
    shape: tuple[int, ...],
    *facts: np.ndarray,
) -> Stream:
    """Known by `facts` about every record and by the pixels of a few: all would take hours."""
    return Stream(decode, records, shape, digest(*facts, decode(records[sample(len(records))])))


def remembered(file: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """An array that takes a pass over a whole set, kept in `file`. A damaged one is made again."""
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(file)
    array = compute()
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
        np.save(partial, array)
    Path(partial.name).replace(file)
    return array


def hold_out(source: object, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Training and test indices for a set without a test split: each class's last fifth is test.

    The last, and not every fifth, since neighbouring files are often near-copies.
    """
    test = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        if len(members) > 1:
            test[members[-max(1, len(members) // _TEST_EVERY) :]] = True
    if not test.any():
        raise DataError(f"{source} has too few images to hold any out for testing. Add some.")
    return np.flatnonzero(~test), np.flatnonzero(test)


def front(indices: np.ndarray, size: int | None, split: str) -> np.ndarray:
    return indices[: checked_size(size, len(indices), split)]


def sample(count: int) -> list[int]:
    """Enough places in a set to judge its image size and its colours by."""
    return np.unique(np.linspace(0, count - 1, 200).astype(int)).tolist()


def common_size(sizes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """The images' own size if they share a modest one, else a square of the median short side."""
    if len(set(sizes)) == 1 and max(sizes[0]) <= MAX_DEFAULT_SIDE:
        return sizes[0]
    return (min(MAX_DEFAULT_SIDE, statistics.median_low(map(min, sizes))),) * 2


def assemble(
    name: str,
    source: object,
    classes: Sequence[str],
    train: Split,
    test: Split,
    notes: Sequence[str] = (),
) -> Dataset:
    """A data set normalised by its training pixels' mean and deviation.

    Nothing says whether a mirror image keeps its class, so the set is not to be mirrored.
    """
    if len(classes) < 2 or len(set(classes)) < len(classes):
        raise DataError(f"{source} needs two classes or more, each with a name of its own.")
    empty = np.flatnonzero(np.bincount(train.labels, minlength=len(classes)) == 0)
    if empty.size:
        raise DataError(
            f"the class {classes[empty[0]]!r} of {source} is empty among the {len(train.labels):,} "
            "training images. Give it images, raise --train-size, or number the labels from 0."
        )
    # From up to a million pixels, which fix both to the places kept.
    some = sample(len(train.labels)) if isinstance(train.images, Stream) else slice(None)
    pixels = train.images[some].reshape(-1, train.images.shape[-1])
    if len(pixels) > 10**6:
        pixels = pixels[np.random.default_rng(0).integers(len(pixels), size=10**6)]
    mean, std = (pixels / 255).mean(0), np.maximum((pixels / 255).std(0), 0.01)
    constants = (tuple(np.round(values, 3).tolist()) for values in (mean, std))
    splits = (Split(split.images, split.labels.astype(np.int32)) for split in (train, test))
    return Dataset(name, tuple(classes), *splits, *constants, mirror=False, notes=tuple(notes))  # type: ignore[arg-type,misc]
