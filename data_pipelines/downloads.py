"""Published files, fetched and checked against their checksums."""

import contextlib
import hashlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import filelock

from .dataset import DataError

# `(title, total, start)` opens a progress bar, and yields a function that takes the amount done.
Progress = Callable[[str, int, int], AbstractContextManager[Callable[[int], None]]]

_ATTEMPTS = 5  # In a row, without receiving anything new.
_FIRST_PAUSE_SECONDS = 1.0
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 2**16


def no_progress(
    title: str, total: int, start: int
) -> AbstractContextManager[Callable[[int], None]]:
    return contextlib.nullcontext(lambda done: None)


def fetch(url: str, checksum: str, folder: Path, progress: Progress = no_progress) -> None:
    """Downloads a file into `folder`, unless a copy with this checksum is there already.

    A broken connection is tried again from the last byte received, and so is a download that an
    earlier process left unfinished. Processes that want the same file wait for one of them to get
    it. The file gets its name only once it is whole.

    Args:
        checksum: the algorithm and the digest, such as "md5:c32a...".
    """
    name = url.rpartition("/")[2]
    file, partial = folder / name, folder / f".{name}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / f".{name}.lock"):
            if _matches(file, checksum):
                return
            _receive_with_retries(url, partial, progress)
            if not _matches(partial, checksum):
                partial.unlink()
                raise OSError("its checksum is wrong")
            partial.replace(file)
    except OSError as error:  # The errors of `requests` are of this kind too.
        cause = str(error) if type(error) is OSError else type(error).__name__
        raise DataError(
            f"could not download {name} ({cause}). Try again, or put {url} in {folder}."
        ) from error


def verify(content: bytes | None, sha1: str, name: str, url: str) -> None:
    """Poison indices depend on the published order, so a set is checked on every load."""
    if content is None or hashlib.sha1(content).hexdigest() != sha1:
        problem = "is missing" if content is None else "does not match its published checksum"
        raise DataError(f"{name} {problem}. Replace it from {url}.")


def _receive_with_retries(url: str, partial: Path, progress: Progress) -> None:
    import requests

    failures, furthest = 0, _size(partial)
    while True:
        try:
            return _receive(url, partial, progress)
        except requests.RequestException as error:
            failures = 1 if _size(partial) > furthest else failures + 1
            furthest = max(furthest, _size(partial))
            status = getattr(error.response, "status_code", 500)
            if failures == _ATTEMPTS or (status < 500 and status not in (408, 429)):
                raise
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (failures - 1))


def _receive(url: str, partial: Path, progress: Progress) -> None:
    import requests

    headers = {"Range": f"bytes={_size(partial)}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if response.status_code == requests.codes.range_not_satisfiable and partial.exists():
            return  # Every byte has arrived already.
        response.raise_for_status()
        # A server that does not know ranges sends the whole file again.
        resumed = response.status_code == requests.codes.partial_content
        with partial.open("ab" if resumed else "wb") as file:
            total = file.tell() + int(response.headers.get("Content-Length", 0))
            title = f"{url.rpartition('/')[2]} (kB)"
            with progress(title, total // 1000, file.tell() // 1000) as update:
                for chunk in response.iter_content(_CHUNK_BYTES):
                    file.write(chunk)
                    update(file.tell() // 1000)


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _matches(file: Path, checksum: str) -> bool:
    algorithm, _, expected = checksum.partition(":")
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest() == expected
