"""Images and labels in a NumPy `.npz` file."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from . import dataset, labelled
from .dataset import DataError, Dataset, Split

# The names of the images and of the labels: Keras's, then MedMNIST's.
_SPLIT_NAMES = (("x_{}", "y_{}"), ("{}_images", "{}_labels"))
_UNSPLIT_NAMES = (("images", "labels"), ("x", "y"))
_CLASS_NAMES = ("classes", "class_names")


def load(path: Path, train_size: int | None = None, test_size: int | None = None) -> Dataset:
    """The arrays in their own order. Without a test split, each class's last fifth is held out."""
    arrays = read(path)
    train = _pair(path, arrays, ["train"]) or _pair(path, arrays, [])
    if train is None:
        raise DataError(
            f"{path} holds {', '.join(arrays) or 'nothing'}. Name the arrays x_train, y_train, "
            "x_test and y_test, or images and labels."
        )
    test = _pair(path, arrays, ["test", "val", "valid"])
    if test is not None and test.images.shape[1:] != train.images.shape[1:]:
        raise DataError(
            f"{path} has training images of shape {train.images.shape[1:]} and test images of "
            f"{test.images.shape[1:]}. Make them alike."
        )
    everything = np.concatenate([split.labels for split in (train, test) if split is not None])
    classes, labels = _numbered(path, arrays, everything)
    count = len(train.labels)
    if test is None:
        kept, held = labelled.hold_out(path, labels)
        train, test = (Split(train.images[part], labels[part]) for part in (kept, held))
    else:
        train, test = Split(train.images, labels[:count]), Split(test.images, labels[count:])
    splits = _front(train, train_size, "training"), _front(test, test_size, "test")
    return labelled.assemble(path.stem, path, classes, *splits)


def images(path: Path) -> np.ndarray:
    """Unlabelled images, from the array of that name."""
    arrays = read(path)
    if "images" not in arrays:
        raise DataError(f"{path} has no array called images. Save them under that name.")
    return pixels(f"images in {path}", arrays["images"])


def views(path: Path) -> np.ndarray:
    """An object's views: the array of that name, or else `images`, unless those are poisons."""
    arrays = read(path)
    if "views" in arrays:
        return pixels(f"views in {path}", arrays["views"])
    if "indices" in arrays and "labels" in arrays:
        raise DataError(
            f"{path} holds poisons, and no views of an object. Give the photos, or an export."
        )
    return images(path)


def read(path: Path) -> dict[str, np.ndarray]:
    """Every array, by its name in lower case. Pickled ones are refused."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= dataset.MAX_BYTES:
            with np.load(path, allow_pickle=False) as arrays:
                return {name.lower(): np.asarray(array) for name, array in arrays.items()}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds Python objects" if "pickle" in str(error) else error
        raise DataError(
            f"cannot read {path} ({cause}). Save plain arrays with numpy.savez."
        ) from error
    raise DataError(
        f"{path} holds {size / 1e9:,.0f} GB, and the limit is {dataset.MAX_BYTES / 1e9:.0f}. "
        "Save fewer images, as uint8."
    )


def pixels(source: object, images: np.ndarray) -> np.ndarray:
    """uint8 `[n, height, width, channels]`, from grey levels or from values in [0, 1]."""
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim != 4 or images.size == 0 or images.dtype.kind not in "biuf":
        raise DataError(
            f"{source} is {images.dtype} of shape {images.shape}. Give numbers of shape "
            "[images, height, width, channels]."
        )
    _, height, width, channels = images.shape
    if height < channels and (height <= 4 or width == channels):
        raise DataError(
            f"{source} has shape {images.shape}, with the channels first. "
            "Save `images.transpose(0, 2, 3, 1)` instead."
        )
    low, high = float(images.min()), float(images.max())
    if low >= 0 and high <= 1:
        return np.round(images * np.float32(255)).astype(np.uint8)
    if low >= 0 and high <= 255 and (images == (levels := images.astype(np.uint8))).all():
        return levels
    raise DataError(
        f"{source} runs from {low:.4g} to {high:.4g}, so its range is unclear. Save whole numbers "
        "from 0 to 255, or floats from 0 to 1, without normalisation."
    )


def _pair(path: Path, arrays: dict[str, np.ndarray], splits: list[str]) -> Split | None:
    names = [(x.format(split), y.format(split)) for split in splits for x, y in _SPLIT_NAMES]
    for x, y in names or _UNSPLIT_NAMES:
        if x not in arrays:
            continue
        images, labels = pixels(f"{x} in {path}", arrays[x]), arrays.get(y, np.zeros(0))
        if labels.ndim == 2 and labels.shape[1] == 1:
            labels = labels[:, 0]
        elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            labels = labels.argmax(1)
        if labels.shape != images.shape[:1]:
            raise DataError(
                f"{path} has {len(images):,} images in {x}, so {y} must hold as many labels, "
                f"one each, not shape {labels.shape}."
            )
        return Split(images, labels)
    return None


def _numbered(
    path: Path, arrays: dict[str, np.ndarray], labels: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """The class names, and the labels as numbers. Labels may be names themselves."""
    given = next((arrays[name] for name in _CLASS_NAMES if name in arrays), None)
    classes = [] if given is None else given.astype(str).ravel().tolist()
    if labels.dtype.kind in "SU":
        names, places = np.unique(labels.astype(str), return_inverse=True)
        classes = classes or names.tolist()
        if strangers := sorted(set(names.tolist()) - set(classes)):
            raise DataError(f"{path} has the label {strangers[0]!r}, which is not in its classes.")
        return classes, np.array([classes.index(name) for name in names])[places]
    if labels.dtype.kind not in "biuf" or not (
        np.isfinite(labels).all() and (labels % 1 == 0).all()
    ):
        raise DataError(f"{path} has labels that are not whole numbers. Number the classes from 0.")
    labels = labels.astype(np.int64)
    classes = classes or list(map(str, range(min(labels.max() + 1, len(labels)))))
    labelled.check_labels(path, labels, classes)
    return classes, labels


def _front(split: Split, size: int | None, name: str) -> Split:
    size = dataset.checked_size(size, len(split.labels), name)
    return Split(split.images[:size], split.labels[:size])
