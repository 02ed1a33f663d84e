"""A folder of images for each class, as torchvision's `ImageFolder` reads them."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from . import folder_layouts, labelled, photos
from .dataset import DataError, Dataset, Split
from .framing import Fit, Frame, cropping_notes
from .streams import RESIDENT_BYTES, Images


def load(
    root: Path,
    train_size: int | None = None,
    test_size: int | None = None,
    image_size: int | None = None,
    *,
    margin: int = 0,
    fit: Fit = "auto",
    profiles: bool = True,
    choose: Callable[[list[str]], list[str]] = list,
    resident_bytes: float = RESIDENT_BYTES,
) -> Dataset:
    """Reads `root/CLASS/`, or `root/train/CLASS/` beside `root/test/CLASS/` or `root/val/CLASS/`.

    It also reads images with a table of their labels. docs/data.md lists the layouts.

    Classes are numbered as `sorted` orders their names, and take turns in each split, so that its
    first images cover them all. The set has one channel if every image is grey.

    Args:
        margin, fit, profiles: as in `framing.Frame`.
        choose: from all the classes' names, those to read.
        resident_bytes: a set of more pixels is a `Stream`, and is judged grey by a sample.
    """
    layout = folder_layouts.read(root, choose)
    (files, labels), classes, notes = layout.train, layout.classes, layout.notes
    if layout.test is not None:
        train, test = np.split(np.arange(len(files) + len(layout.test.paths)), [len(files)])
        files, labels = map(np.concatenate, zip(layout.train, layout.test, strict=True))
    elif margin and layout.unlabelled:  # As ImageNet's own archive unpacks.
        raise DataError(f"{layout.unlabelled} holds no class folders. Sort its images into them.")
    else:
        train, test = labelled.hold_out(root, labels)
        if layout.unlabelled:
            notes.append(
                f"The images in {layout.unlabelled.name}/ have no labels, so the test set is the "
                "last fifth of each training class."
            )

    def path(record: int) -> Path:
        return root / os.fsdecode(files[record])

    sample = [path(train[place]) for place in labelled.sample(len(train))]
    sizes = photos.readable_sizes(sample) or [photos.upright_size(sample[0])]
    height, width = (image_size, image_size) if image_size else labelled.common_size(sizes)
    train = labelled.front(_in_turns(train, labels), train_size, "training")
    test = labelled.front(_in_turns(test, labels), test_size, "test")
    records, frame = np.concatenate([train, test]), Frame(height, width, 3, margin, fit, profiles)
    notes += () if margin else cropping_notes("training images", sizes, frame)

    def decode(records: np.ndarray) -> np.ndarray:
        return photos.decode([(path(record), None) for record in records], frame)

    images: Images
    if labelled.too_large(root, (len(records), *frame[:3]), resident_bytes):
        if _grey(decode(train[labelled.sample(len(train))])):
            frame = frame._replace(channels=1)
        lengths = np.fromiter((path(record).stat().st_size for record in records), int)
        images = labelled.stream(decode, records, frame[:3], files, lengths)
    else:
        images = photos.read_all(list(map(path, records)), frame)
        images = images[..., :1].copy() if _grey(images) else images
    splits = Split(images[: len(train)], labels[train]), Split(images[len(train) :], labels[test])
    return labelled.assemble(root.resolve().name, root, classes, *splits, notes)


def _grey(images: np.ndarray) -> bool:
    return all((image == image[..., :1]).all() for image in images)


def _in_turns(indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each class's first image, then each one's second, and so on."""
    indices = indices[np.argsort(labels[indices], kind="stable")]
    ranks = np.arange(len(indices)) - np.searchsorted(labels[indices], labels[indices])
    return indices[np.argsort(ranks, kind="stable")]
