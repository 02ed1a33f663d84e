"""Zip and tar archives as temporary folders."""

import contextlib
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath

from . import photos
from .dataset import DataError

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
MAX_BYTES = 4 * 10**9


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Path]:
    """An archive's contents, or the one folder that it wraps them in. Other paths pass through."""
    suffix = next((s for s in SUFFIXES if path.name.lower().endswith(s)), None)
    if suffix is None or path.is_dir():
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, path.name[: -len(suffix)].strip(".") or "archive")
        folder.mkdir()
        try:
            _extract(path, suffix, folder)
        except (
            OSError,
            EOFError,
            RuntimeError,
            tarfile.TarError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            cause = str(error).partition("\n")[0]
            raise DataError(f"cannot unpack {path} ({cause}). Replace it.") from error
        inner = photos.subfolders(folder)
        try:
            yield inner[0] if len(inner) == 1 and not photos.listed(folder) else folder
        except DataError as error:
            raise DataError(str(error).replace(str(folder), str(path))) from error


def _extract(path: Path, suffix: str, folder: Path) -> None:
    if suffix == ".zip":
        with zipfile.ZipFile(path) as zipped:
            _check(path, ((member.filename, member.file_size) for member in zipped.infolist()))
            zipped.extractall(folder)
    else:
        with tarfile.open(path) as tar:
            _check(path, ((member.name, member.size) for member in tar))
            tar.extractall(folder, filter="data")  # The filter refuses links that lead outside.


def _check(path: Path, members: Iterable[tuple[str, int]]) -> None:
    total = 0
    for name, size in members:
        place = PureWindowsPath(name)  # It knows both kinds of separator.
        if place.anchor or ".." in place.parts:
            raise DataError(f"{path} holds {name!r}, which lies outside it. Do not trust it.")
        total += size
        if total > MAX_BYTES:
            raise DataError(
                f"{path} unpacks to over {MAX_BYTES / 1e9:.0f} GB. Unpack it yourself, and give "
                "the folder."
            )
