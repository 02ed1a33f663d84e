"""Photos as people keep them, to the pixels that a classifier sees."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from natsort import natsorted, ns
from PIL import ExifTags, Image, ImageOps

from .dataset import DataError

MAX_PIXELS = 120_000_000
SUFFIXES = (
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".mpo", ".pgm", ".png",
    ".ppm", ".tif", ".tiff", ".webp",
)  # fmt: skip

# Threads take turns at Pillow's Python, which is most of a small file's time. Processes do not,
# but take half a second to start.
_FILES_FOR_PROCESSES = 4000
_FILES_PER_JOB = 250


class Box(NamedTuple):
    """Where the object is in an upright photo, in pixels."""

    left: float
    top: float
    width: float
    height: float


class Frame(NamedTuple):
    """What a photo is cropped and scaled to.

    Attributes:
        channels: 1 for grey or 3 for RGB.
        margin: pixels to cut from each edge of a frame larger by that much, as ImageNet's 224 are
            cut from 256. A photo that has this height and width already is left as it is.
    """

    height: int
    width: int
    channels: int = 3
    margin: int = 0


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
    entries = _entries(folder)
    files = [e for e in entries if e.suffix.lower() in SUFFIXES and not e.is_dir()]
    if not recursive:
        return files
    inside = folder.resolve()
    deeper = (sub for sub in subfolders(folder) if not inside.is_relative_to(sub.resolve()))
    return files + [file for sub in deeper for file in listed(sub, recursive=True)]


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _entries(folder: Path) -> list[Path]:
    litter = (".", "__MACOSX", "__pycache__", "@eaDir")
    try:
        names = sorted(e.name for e in folder.iterdir() if not e.name.startswith(litter))
    except OSError as error:
        raise DataError(f"cannot list {folder} ({error.strerror}). Check the path.") from error
    return [folder / name for name in natsorted(names, alg=ns.PATH | ns.IGNORECASE)]


def read_all(
    files: Sequence[Path], size: tuple[int, ...], boxes: Sequence[Box] | None = None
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
        parts = pool(joblib.delayed(decode)(work[start : start + step], frame) for start in starts)
        for part, start in zip(parts, starts, strict=True):
            images[start : start + step] = part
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


def resize(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """One `[height, width, channels]` array, cropped and scaled as a photo would be."""
    if image.shape[:2] == size[:2]:
        return image
    return np.dstack([_fit(Image.fromarray(plane), size) for plane in np.moveaxis(image, 2, 0)])


def resize_all(images: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    if images.shape[1:3] == size[:2]:
        return images
    result = np.empty((len(images), *size[:2], images.shape[3]), np.uint8)
    for number, image in enumerate(images):
        result[number] = resize(image, size)
    return result


def decode(work: Sequence[tuple[Path, Box | None]], frame: Frame) -> np.ndarray:
    """As `read_all`, on the calling thread."""
    images = np.empty((len(work), *frame[:3]), np.uint8)
    for number, (file, box) in enumerate(work):
        with _opened(file) as opened:
            ImageOps.exif_transpose(opened, in_place=True)
            image = _rgb(opened) if box is None else _square(_rgb(opened), box)
            images[number] = _fit(image.convert("L") if frame.channels == 1 else image, frame)
    return images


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
        raise DataError(f"{file} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else cause
        raise DataError(f"cannot read {file} ({cause}). Replace or remove it.") from error


def _fit(image: Image.Image, size: tuple[int, ...]) -> np.ndarray:
    height, width, _, margin = Frame(*size)
    bleed = 0 if image.size == (width, height) else margin / (min(height, width) + 2 * margin)
    fitted = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC, bleed)
    return np.atleast_3d(np.asarray(fitted))


def _square(image: Image.Image, box: Box) -> Image.Image:
    """The smallest square around the box, centred on it. Past the photo, its edge repeats."""
    centre = np.array([box.top + box.height / 2, box.left + box.width / 2])
    side = round(max(box.width, box.height))
    inside = (centre >= 0).all() and (centre <= image.size[::-1]).all()
    if not inside or min(box.width, box.height) < 1 or side > 2 * max(image.size):
        raise ValueError(f"its box, {tuple(box)}, is empty or lies outside it")
    rows, columns = np.round(centre - side / 2).astype(int)[:, None] + np.arange(side)[None]
    return Image.fromarray(
        np.asarray(image).take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    )


def _rgb(image: Image.Image) -> Image.Image:
    """Eight-bit RGB, with white behind anything transparent."""
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        levels = np.asarray(image)
        if levels.min() < 0 or levels.max() > 0xFFFF:
            raise ValueError("32-bit pixels have no fixed range")
        clear = levels == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(clear, 255, levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
