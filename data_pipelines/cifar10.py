"""CIFAR-10 (Krizhevsky, Nair and Hinton, 2009), from its binary edition."""

import hashlib
import tarfile
import zlib
from pathlib import Path

import numpy as np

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

_ARCHIVE = "cifar-10-binary.tar.gz"
_FOLDER = "cifar-10-batches-bin"


def load(data_dir: Path, train_size: int | None = None, test_size: int | None = None) -> Dataset:
    """The first images of each split, from `data_dir`, which holds the batches or their archive."""
    source = find(data_dir)
    if source is None:
        raise DataError(
            f"{data_dir} holds neither {_FOLDER}/ nor {_ARCHIVE}. Put {URL} there, "
            "or leave out --data-dir to download it."
        )
    files = _read(source)
    for name, sha1 in BATCH_SHA1.items():
        if hashlib.sha1(files.get(name, b"")).hexdigest() != sha1:
            problem = "does not match its published checksum" if name in files else "is missing"
            raise DataError(f"{name} in {source} {problem}. Replace it from {URL}.")
    *train, test = (files[name] for name in BATCH_SHA1)
    splits = _parse(b"".join(train), train_size, "training"), _parse(test, test_size, "test")
    return Dataset("cifar10", CLASSES, *splits, MEAN, STD)


def find(data_dir: Path) -> Path | None:
    """The folder of batches, or else the archive, at or in `data_dir`."""
    for folder in (data_dir / _FOLDER, data_dir):
        if any((folder / name).is_file() for name in BATCH_SHA1):
            return folder
    return next((file for file in (data_dir / _ARCHIVE, data_dir) if file.is_file()), None)


def download(data_dir: Path) -> None:
    """Fetches the archive. It gets its name only once it is whole and its checksum matches."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(URL, ARCHIVE_HASH, _ARCHIVE, data_dir)
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if isinstance(error, ValueError) else type(error).__name__
        raise DataError(
            f"could not download CIFAR-10 ({cause}). Try again, or put {URL} in {data_dir}."
        ) from error


def _read(source: Path) -> dict[str, bytes]:
    """The batches by name. An archive is read in memory, so it writes nothing."""
    try:
        if source.is_dir():
            return {f.name: f.read_bytes() for f in source.iterdir() if f.name in BATCH_SHA1}
        with tarfile.open(source, "r|*") as archive:
            return {
                name: file.read()
                for member in archive
                if (name := Path(member.name).name) in BATCH_SHA1
                and member.isfile()
                and (file := archive.extractfile(member))
            }
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise DataError(f"cannot read {source} ({error}). Replace it from {URL}.") from error


def _parse(records: bytes, size: int | None, split: str) -> Split:
    table = np.frombuffer(records, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
    table = table[: checked_size(size, len(table), split)]
    images = np.stack(np.split(table[:, 1:], 3, axis=1), axis=-1).reshape(-1, 32, 32, 3)
    return Split(images, table[:, 0].astype(np.int32))
