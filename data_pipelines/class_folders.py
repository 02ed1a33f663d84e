"""A folder of images for each class, as torchvision's `ImageFolder` reads them."""

from pathlib import Path
from unicodedata import normalize

import numpy as np

from . import labelled, photos
from .dataset import DataError, Dataset, Split, check_memory

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")


def load(
    root: Path,
    train_size: int | None = None,
    test_size: int | None = None,
    image_size: int | None = None,
) -> Dataset:
    """Reads `root/CLASS/`, or `root/train/CLASS/` beside `root/test/CLASS/` or `root/val/CLASS/`.

    Classes are numbered as `sorted` orders their names, and take turns in each split, so that its
    first images cover them all. The set has one channel if every image is grey.
    """
    parts = {folder.name.lower(): folder for folder in photos.subfolders(root)}
    train_root = next((parts[name] for name in _TRAIN if name in parts), root)
    # A class may be called "train": its folder then holds photos, and no class folders.
    if photos.listed(train_root) and not photos.subfolders(train_root):
        train_root = root
    classes = sorted(_class_folders(train_root))
    if not classes:
        raise DataError(f"{train_root} holds no class folders. Put each class's images in its own.")
    files, labels = _index(train_root, classes)
    test_roots = [parts[name] for name in _TEST if name in parts and train_root != root]
    if test_root := next(filter(photos.subfolders, test_roots), None):
        test_files, test_labels = _index(test_root, classes)
        train, test = np.split(np.arange(len(files) + len(test_files)), [len(files)])
        files, labels = files + test_files, np.concatenate([labels, test_labels])
    else:
        train, test = labelled.hold_out(root, labels)

    sizes = (photos.upright_size(files[train[place]]) for place in labelled.sample(len(train)))
    size = (image_size, image_size) if image_size else labelled.common_size(list(sizes))
    train = labelled.front(_in_turns(train, labels), train_size, "training")
    test = labelled.front(_in_turns(test, labels), test_size, "test")
    check_memory(root, (len(train) + len(test), *size, 3))
    images = photos.read_all([files[index] for index in (*train, *test)], size)
    if all((image == image[..., :1]).all() for image in images):
        images = images[..., :1].copy()
    splits = Split(images[: len(train)], labels[train]), Split(images[len(train) :], labels[test])
    return labelled.assemble(root.resolve().name, root, classes, *splits)


def _class_folders(root: Path) -> dict[str, Path]:
    """macOS spells accents in another way than keyboards do."""
    return {normalize("NFC", folder.name): folder for folder in photos.subfolders(root)}


def _index(root: Path, classes: list[str]) -> tuple[list[Path], np.ndarray]:
    files: list[Path] = []
    labels: list[int] = []
    for name, folder in _class_folders(root).items():
        if name not in classes:
            raise DataError(f"{folder} is not a class of the training set. Rename or remove it.")
        found = photos.listed(folder, recursive=True)
        if not found:
            raise DataError(f"the class folder {folder} is empty. Give it images, or remove it.")
        files += found
        labels += [classes.index(name)] * len(found)
    return files, np.array(labels)


def _in_turns(indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each class's first image, then each one's second, and so on."""
    indices = indices[np.argsort(labels[indices], kind="stable")]
    ranks = np.arange(len(indices)) - np.searchsorted(labels[indices], labels[indices])
    return indices[np.argsort(ranks, kind="stable")]
