"""MNIST (LeCun, Cortes and Burges), from its four files, compressed or not."""

import gzip
import zlib
from pathlib import Path

import numpy as np

from . import downloads
from .dataset import DataError, Dataset, Split, checked_size

URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
# Each file's MD5 as it is served, and its SHA-1 once unpacked.
CHECKSUMS = {
    "train-images-idx3-ubyte": (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873", "c3557c10f29b266e19b3eeee1553c85e0ef4a8ea",
    ),
    "train-labels-idx1-ubyte": (
        "d53e105ee54ea40749a09fcbcd1e9432", "adbf52269f5d842899f287c269e2883e40b4f6e2",
    ),
    "t10k-images-idx3-ubyte": (
        "9fb629c4189551a2d022fa330f9573f3", "65e11ec1fd220343092a5070b58418b5c2644e26",
    ),
    "t10k-labels-idx1-ubyte": (
        "ec29112dd5afa0611ce80d1b7f02629c", "a6d52cc628797e845885543326e9f10abb8a6f89",
    ),
}  # fmt: skip
CLASSES = tuple("0123456789")
MEAN, STD = (0.1307,), (0.3081,)

_MAX_FILE_BYTES = 10**8


def load(data_dir: Path, train_size: int | None = None, test_size: int | None = None) -> Dataset:
    """The first images of each split, from `data_dir` or from torchvision's `MNIST/raw` in it."""
    train_images, train_labels, test_images, test_labels = (_read(data_dir, n) for n in CHECKSUMS)
    train = _parse(train_images, train_labels, train_size, "training")
    test = _parse(test_images, test_labels, test_size, "test")
    return Dataset("mnist", CLASSES, train, test, MEAN, STD, mirror=False)


def find(data_dir: Path) -> list[Path] | None:
    """The four files, if they are all there."""
    files = [file for name in CHECKSUMS if (file := _locate(data_dir, name))]
    return files if len(files) == len(CHECKSUMS) else None


def download(data_dir: Path, progress: downloads.Progress = downloads.no_progress) -> None:
    for name, (md5, _) in CHECKSUMS.items():
        downloads.fetch(f"{URL}{name}.gz", f"md5:{md5}", data_dir, progress)


def _locate(data_dir: Path, name: str) -> Path | None:
    places = (
        data_dir / folder / spelling
        for folder in ("", "MNIST/raw", "raw", "mnist", "MNIST")
        for spelling in (name, name.replace("-idx", ".idx"), f"{name}.gz")
    )
    return next((file for file in places if file.is_file()), None)


def _read(data_dir: Path, name: str) -> bytes:
    file, url = _locate(data_dir, name), f"{URL}{name}.gz"
    if file is None:
        raise DataError(
            f"{data_dir} lacks {name}. Put {url} there, or leave out --data-dir to download it."
        )
    try:
        with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {file} ({error}). Replace it from {url}.") from error
    downloads.verify(content, CHECKSUMS[name][1], str(file), url)
    return content


def _parse(images: bytes, labels: bytes, size: int | None, split: str) -> Split:
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1)
    size = checked_size(size, len(pixels), split)
    return Split(pixels[:size], np.frombuffer(labels, np.uint8, size, offset=8).astype(np.int32))
