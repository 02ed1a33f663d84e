"""Photos as people keep them, to the pixels that a classifier sees."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from natsort import natsorted, ns
from PIL import ExifTags, Image, ImageOps

from . import framing
from .dataset import DataError
from .framing import Box, Frame

MAX_PIXELS = 120_000_000
SUFFIXES = (
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg",
    ".mpo", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp",
)  # fmt: skip

# Threads take turns at Pillow's Python, which is most of a small file's time. Processes do not,
# but take half a second to start.
_FILES_FOR_PROCESSES = 4000
_FILES_PER_JOB = 250


_UNREADABLE_SHOWN = 50


class UnreadableError(DataError):
    """Every photo that could not be read, so that one attempt is enough to mend them all."""

    def __init__(self, causes: dict[Path, str]):
        super().__init__(causes)
        self.causes = causes

    def __str__(self) -> str:
        named = [f"{file} ({cause})" for file, cause in self.causes.items()]
        if len(named) == 1:
            return f"cannot read {named[0]}. Replace or remove it."
        more = "; ..." if named[_UNREADABLE_SHOWN:] else ""
        listed = "; ".join(named[:_UNREADABLE_SHOWN]) + more
        return f"cannot read {len(named):,} files: {listed}. Replace or remove them."


def find(path: Path, *, recursive: bool = False) -> list[Path]:
    """The image file at `path`, or those in it, with view2 before view10. Hidden ones are left."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise DataError(f"{path} does not exist. Give a folder of photos.")
    files = listed(path, recursive=recursive)
    if not files:
        raise DataError(f"{path} holds no photos. Give a folder of JPEG, PNG or similar files.")
    return files


def listed(folder: Path, *, recursive: bool = False) -> list[Path]:
    """As `find`, for a folder that may hold no photos."""
    files = [e for e in entries(folder) if e.suffix.lower() in SUFFIXES and not e.is_dir()]
    if not recursive:
        return files
    inside = folder.resolve()
    deeper = (sub for sub in subfolders(folder) if not inside.is_relative_to(sub.resolve()))
    return files + [file for sub in deeper for file in listed(sub, recursive=True)]


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.is_dir()]


def unwrapped(folder: Path, stop: Callable[[Path], bool]) -> Path:
    """Goes down through folders that only wrap one other, as unpacked archives often do."""
    while not stop(folder) and not listed(folder):
        inner = subfolders(folder)
        if len(inner) != 1 or folder.resolve().is_relative_to(inner[0].resolve()):
            break
        folder = inner[0]
    return folder


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in natural order, without hidden files and systems' litter."""
    litter = (".", "__MACOSX", "__pycache__", "@eaDir")
    try:
        names = sorted(e.name for e in folder.iterdir() if not e.name.startswith(litter))
    except OSError as error:
        raise DataError(f"cannot list {folder} ({error.strerror}). Check the path.") from error
    return [folder / name for name in natsorted(names, alg=ns.PATH | ns.IGNORECASE)]


def read_all(
    files: Sequence[Path], size: tuple[Any, ...], boxes: Sequence[Box] | None = None
) -> np.ndarray:
    """`[n, height, width, channels]`: each photo upright, cropped and scaled.

    Args:
        size: a `Frame`, or its first fields.
        boxes: one per file, to crop a square around. By default the crop is about the centre.
    """
    import joblib

    frame = Frame(*size)
    if frame.channels not in (1, 3):
        raise DataError(f"photos have 1 or 3 channels, and this model takes {frame.channels}.")
    # Absolute, because a worker process outlives a change of directory.
    work = [(file.absolute(), boxes[n] if boxes else None) for n, file in enumerate(files)]
    many = len(work) >= _FILES_FOR_PROCESSES
    step = _FILES_PER_JOB if many else 1 + len(work) // (4 * joblib.cpu_count())
    starts = range(0, len(work), step)
    images = np.empty((len(work), *frame[:3]), np.uint8)
    with _quietly():
        pool = joblib.Parallel(-1, prefer="processes" if many else "threads", return_as="generator")
        jobs = (joblib.delayed(_decode_readable)(work[n : n + step], frame) for n in starts)
        causes: dict[Path, str] = {}
        for (part, unreadable), start in zip(pool(jobs), starts, strict=True):
            images[start : start + step] = part
            causes |= unreadable
    if causes:
        raise UnreadableError(causes)
    return images


def write_all(files: Sequence[Path], images: np.ndarray) -> None:
    """Grey or RGB images as PNG files, which lose nothing."""
    for folder in {file.parent for file in files}:
        folder.mkdir(parents=True, exist_ok=True)
    for file, image in zip(files, images, strict=True):
        picture(image).save(file, "PNG")


def picture(image: np.ndarray) -> Image.Image:
    if image.shape[2] not in (1, 3):
        raise DataError(f"a picture file holds 1 or 3 channels, not {image.shape[2]}.")
    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)


def upright_size(file: Path) -> tuple[int, int]:
    """`(height, width)`, from the header."""
    with _quietly(), _opened(file) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if turned else image.size[::-1]


def readable_sizes(files: Sequence[Path]) -> list[tuple[int, int]]:
    """`upright_size` of each file that has one. Reading the files will name the others."""
    sizes = []
    for file in files:
        with contextlib.suppress(UnreadableError):
            sizes.append(upright_size(file))
    return sizes


def resize(image: np.ndarray, size: tuple[Any, ...]) -> np.ndarray:
    """One `[height, width, channels]` array, cropped and scaled as a photo would be."""
    if image.shape[:2] == size[:2]:
        return image
    frame, planes = Frame(*size), [Image.fromarray(x) for x in np.moveaxis(image, 2, 0)]
    whole = Image.merge("RGB", planes) if len(planes) == 3 else planes[0]
    frame = frame._replace(fit=framing.chosen_fit(whole, frame))  # One choice for all channels.
    return np.dstack([framing.scaled(plane, frame) for plane in planes])


def resize_all(images: np.ndarray, size: tuple[Any, ...]) -> np.ndarray:
    if images.shape[1:3] == size[:2]:
        return images
    result = np.empty((len(images), *size[:2], images.shape[3]), np.uint8)
    for number, image in enumerate(images):
        result[number] = resize(image, size)
    return result


def decode(work: Sequence[tuple[Path, Box | None]], frame: Frame) -> np.ndarray:
    """As `read_all`, on the calling thread."""
    images, causes = _decode_readable(work, frame)
    if causes:
        raise UnreadableError(causes)
    return images


def _decode_readable(
    work: Sequence[tuple[Path, Box | None]], frame: Frame
) -> tuple[np.ndarray, dict[Path, str]]:
    images = np.empty((len(work), *frame[:3]), np.uint8)
    causes: dict[Path, str] = {}
    for number, (file, box) in enumerate(work):
        try:
            with _opened(file) as opened:
                ImageOps.exif_transpose(opened, in_place=True)
                image = framing.srgb(opened, profiles=frame.profiles)
                image = image if box is None else framing.square_around(image, box)
                grey = frame.channels == 1
                images[number] = framing.scaled(image.convert("L") if grey else image, frame)
        except UnreadableError as error:
            causes |= error.causes
    return images, causes


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit.
        yield


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    import pillow_heif

    if "HEIF" not in Image.OPEN:
        pillow_heif.register_heif_opener()
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableError({file: f"it has over {MAX_PIXELS:,} pixels"}) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else cause
        raise UnreadableError({file: cause}) from error
