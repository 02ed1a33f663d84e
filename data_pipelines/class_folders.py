"""A folder of images for each class, as torchvision's `ImageFolder` reads them."""

import os
from collections.abc import Callable
from pathlib import Path
from unicodedata import normalize

import numpy as np

from . import labelled, photos
from .dataset import DataError, Dataset, Split
from .streams import RESIDENT_BYTES, Images

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")


def load(
    root: Path,
    train_size: int | None = None,
    test_size: int | None = None,
    image_size: int | None = None,
    *,
    margin: int = 0,
    choose: Callable[[list[str]], list[str]] = list,
    resident_bytes: float = RESIDENT_BYTES,
) -> Dataset:
    """Reads `root/CLASS/`, or `root/train/CLASS/` beside `root/test/CLASS/` or `root/val/CLASS/`.

    Classes are numbered as `sorted` orders their names, and take turns in each split, so that its
    first images cover them all. The set has one channel if every image is grey.

    Args:
        margin: as in `photos.Frame`.
        choose: from all the classes' names, those to read.
        resident_bytes: a set of more pixels is a `Stream`, and is judged grey by a sample.
    """
    parts = {folder.name.lower(): folder for folder in photos.subfolders(root)}
    train_root = next((parts[name] for name in _TRAIN if name in parts), root)
    # A class may be called "train": its folder then holds photos, and no class folders.
    if photos.listed(train_root) and not photos.subfolders(train_root):
        train_root = root
    every = sorted(_class_folders(train_root))
    if not every:
        raise DataError(f"{train_root} holds no class folders. Put each class's images in its own.")
    classes = choose(every)
    files, labels = _index(root, train_root, every, classes)
    test_roots = [parts[name] for name in _TEST if name in parts and train_root != root]
    if test_root := next(filter(photos.subfolders, test_roots), None):
        test_files, test_labels = _index(root, test_root, every, classes)
        train, test = np.split(np.arange(len(files) + len(test_files)), [len(files)])
        files, labels = np.concatenate([files, test_files]), np.concatenate([labels, test_labels])
    elif margin and test_roots:  # As ImageNet's own archive unpacks.
        raise DataError(f"{test_roots[0]} holds no class folders. Sort its images into them.")
    else:
        train, test = labelled.hold_out(root, labels)

    def path(record: int) -> Path:
        return root / os.fsdecode(files[record])

    sizes = (photos.upright_size(path(train[place])) for place in labelled.sample(len(train)))
    size = (image_size, image_size) if image_size else labelled.common_size(list(sizes))
    train = labelled.front(_in_turns(train, labels), train_size, "training")
    test = labelled.front(_in_turns(test, labels), test_size, "test")
    records, frame = np.concatenate([train, test]), photos.Frame(*size[:2], 3, margin)  # type: ignore[call-arg]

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
    return labelled.assemble(root.resolve().name, root, classes, *splits)


def _class_folders(root: Path) -> dict[str, Path]:
    """macOS spells accents in another way than keyboards do."""
    return {normalize("NFC", folder.name): folder for folder in photos.subfolders(root)}


def _index(
    root: Path, split: Path, every: list[str], classes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Paths under `root`, and labels. The paths are bytes, since `Path`s take ten times as much."""
    files, labels = [np.array([], bytes)], [np.array([], int)]
    for name, folder in _class_folders(split).items():
        if name not in every:
            raise DataError(f"{folder} is not a class of the training set. Rename or remove it.")
        if name in classes:
            found = photos.listed(folder, recursive=True)
            if not found:
                raise DataError(
                    f"the class folder {folder} is empty. Give it images, or remove it."
                )
            files.append(np.array([os.fsencode(file.relative_to(root)) for file in found]))
            labels.append(np.full(len(found), classes.index(name)))
    return np.concatenate(files), np.concatenate(labels)


def _grey(images: np.ndarray) -> bool:
    return all((image == image[..., :1]).all() for image in images)


def _in_turns(indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each class's first image, then each one's second, and so on."""
    indices = indices[np.argsort(labels[indices], kind="stable")]
    ranks = np.arange(len(indices)) - np.searchsorted(labels[indices], labels[indices])
    return indices[np.argsort(ranks, kind="stable")]
