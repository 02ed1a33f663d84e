"""Photos as people keep them, to the pixels that a classifier sees."""

import functools
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from natsort import natsorted, ns
from PIL import Image, ImageOps

from .dataset import DataError

MAX_PIXELS = 120_000_000
SUFFIXES = (
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".mpo", ".pgm", ".png",
    ".ppm", ".tif", ".tiff", ".webp",
)  # fmt: skip


def find(path: Path, *, recursive: bool = False) -> list[Path]:
    """The image file at `path`, or those in it, with view2 before view10. Hidden ones are left."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise DataError(f"{path} does not exist. Give a folder of photos.")
    files = [
        file
        for file in path.glob("**/*" if recursive else "*")
        if file.suffix.lower() in SUFFIXES
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise DataError(f"{path} holds no photos. Give a folder of JPEG, PNG or similar files.")
    return natsorted(sorted(files), alg=ns.PATH | ns.IGNORECASE)


def read_all(files: list[Path], size: tuple[int, int]) -> np.ndarray:
    """`[n, height, width, 3]`: each photo upright, cropped about its centre and scaled."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    with warnings.catch_warnings(), ThreadPoolExecutor(os.cpu_count()) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit.
        return np.stack(list(pool.map(functools.partial(_read, size=size), files)))


def _read(file: Path, size: tuple[int, int]) -> np.ndarray:
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(ImageOps.fit(_rgb(image), size[::-1], Image.Resampling.BICUBIC))
    except Image.DecompressionBombError:
        raise DataError(f"{file} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DataError(f"cannot read {file} ({cause}). Replace or remove it.") from error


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
    return image.convert("RGB")
