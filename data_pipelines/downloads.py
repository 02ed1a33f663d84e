"""Published files, fetched and checked against their checksums."""

import hashlib
from pathlib import Path

from .dataset import DataError


def fetch(url: str, checksum: str, folder: Path) -> None:
    """The file gets its name in `folder` only once it is whole and its checksum matches."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    name = url.rpartition("/")[2]
    try:
        pooch.retrieve(url, checksum, name, folder)
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if isinstance(error, ValueError) else type(error).__name__
        raise DataError(
            f"could not download {name} ({cause}). Try again, or put {url} in {folder}."
        ) from error


def verify(content: bytes | None, sha1: str, name: str, url: str) -> None:
    """Poison indices depend on the published order, so a set is checked on every load."""
    if content is None or hashlib.sha1(content).hexdigest() != sha1:
        problem = "is missing" if content is None else "does not match its published checksum"
        raise DataError(f"{name} {problem}. Replace it from {url}.")
