"""CIFAR-10 (Krizhevsky, Nair and Hinton, 2009), from its binary or its Python edition."""

import tarfile
import zlib
from pathlib import Path

import numpy as np

from . import downloads, pickles
from .dataset import DataError, Dataset, Split, checked_size

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
ARCHIVE_HASH = "md5:c32a1d4ab5d03f1284b67883e8d87530"
BATCH_SHA1 = {
    "data_batch_1.bin": "aadd24acce27caa71bf4b10992e9e7b2d74c2540",
    "data_batch_2.bin": "c0ba65cce70568cd57b4e03e9ac8d2a5367c1795",
    "data_batch_3.bin": "1dd00a74ab1d17a6e7d73e185b69dbf31242f295",
    "data_batch_4.bin": "aab85764eb3584312d3c7f65fd2fd016e36a258e",
    "data_batch_5.bin": "26e2849e66a845b7f1e4614ae70f4889ae604628",
    "test_batch.bin": "67eb016db431130d61cd03c7ad570b013799c88c",
}
CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip
MEAN = (0.4914, 0.4822, 0.4465)
# The deviation of the per-image means, as in the G-TDP authors' code: about half the usual one.
STD = (0.1284, 0.1258, 0.1533)

_ARCHIVES = ("cifar-10-binary.tar.gz", "cifar-10-python.tar.gz")
_MAX_BATCH_BYTES = 10**8
_FOLDERS = ("cifar-10-batches-bin", "cifar-10-batches-py")


def load(data_dir: Path, train_size: int | None = None, test_size: int | None = None) -> Dataset:
    """The first images of each split, from `data_dir`, which holds the batches or their archive."""
    source = find(data_dir)
    if source is None:
        raise DataError(
            f"{data_dir} holds neither CIFAR-10's batches nor its archive. Put {URL} there, "
            "or leave out --data-dir to download it."
        )
    files = _read(source)
    for name, sha1 in BATCH_SHA1.items():
        if name not in files and (pickled := name.removesuffix(".bin")) in files:
            files[name] = _records(files.pop(pickled), f"{pickled} in {source}")
        downloads.verify(files.get(name), sha1, f"{name} in {source}", URL)
    *train, test = (files[name] for name in BATCH_SHA1)
    splits = _parse(b"".join(train), train_size, "training"), _parse(test, test_size, "test")
    return Dataset("cifar10", CLASSES, *splits, MEAN, STD)


def find(data_dir: Path) -> Path | None:
    """The folder of batches, or else the archive, at or in `data_dir`."""
    for folder in *(data_dir / name for name in _FOLDERS), data_dir:
        if folder.is_dir() and any(_is_batch(file.name) for file in folder.iterdir()):
            return folder
    archives = [data_dir / n for name in _ARCHIVES for n in (name, name.removesuffix(".gz"))]
    return next((file for file in (*archives, data_dir) if file.is_file()), None)


def download(data_dir: Path, progress: downloads.Progress = downloads.no_progress) -> None:
    downloads.fetch(URL, ARCHIVE_HASH, data_dir, progress)


def _is_batch(name: str) -> bool:
    return name in BATCH_SHA1 or f"{name}.bin" in BATCH_SHA1


def _read(source: Path) -> dict[str, bytes]:
    """The batches by name. An archive is read in memory, so it writes nothing."""
    try:
        if source.is_dir():
            return {f.name: f.read_bytes() for f in source.iterdir() if _is_batch(f.name)}
        with tarfile.open(source) as archive:
            return {
                name: file.read(_MAX_BATCH_BYTES)
                for member in archive
                if _is_batch(name := Path(member.name).name)
                and member.isfile()
                and (file := archive.extractfile(member))
            }
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"cannot read {source} ({cause}). Replace it from {URL}.") from error


def _records(pickled: bytes, name: str) -> bytes:
    """A batch of the Python edition as the binary edition has it, so one checksum serves both."""
    batch = pickles.loads(pickled, name)
    try:
        fields = {key if isinstance(key, bytes) else key.encode(): batch[key] for key in batch}
        return np.column_stack([np.uint8(fields[b"labels"]), fields[b"data"]]).tobytes()
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise DataError(f"{name} is not a batch of CIFAR-10. Replace it from {URL}.") from error


def _parse(records: bytes, size: int | None, split: str) -> Split:
    table = np.frombuffer(records, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
    table = table[: checked_size(size, len(table), split)]
    images = np.stack(np.split(table[:, 1:], 3, axis=1), axis=-1).reshape(-1, 32, 32, 3)
    return Split(images, table[:, 0].astype(np.int32))
