"""Brings a picture to the size and the colours that a classifier takes."""

import functools
import io
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

Fit = Literal["auto", "crop", "pad"]

_LOSS_TO_MENTION = 0.1  # Shares of a photo's area that a crop cuts away.
_MOST_TO_LOSE = 0.5
_DETAIL_SIDE = 48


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
        fit: what becomes of a photo of another shape. "crop" keeps its middle. "pad" keeps all of
            it, and repeats its edges. "auto" crops, unless that would cut away over half of the
            photo or most of what stands out in it.
        profiles: whether a photo with a colour profile is converted to sRGB.
    """

    height: int
    width: int
    channels: int = 3
    margin: int = 0
    fit: Fit = "auto"
    profiles: bool = True


def scaled(image: Image.Image, frame: Frame) -> np.ndarray:
    """`[height, width, channels]`, cropped or padded as the frame says."""
    size, filter_ = (frame.width, frame.height), Image.Resampling.BICUBIC
    if chosen_fit(image, frame) == "crop":
        bleed = 0 if image.size == size else frame.margin / (min(size) + 2 * frame.margin)
        return np.atleast_3d(np.asarray(ImageOps.fit(image, size, filter_, bleed)))
    factor = min(frame.width / image.width, frame.height / image.height)
    inner = max(1, round(image.width * factor)), max(1, round(image.height * factor))
    pixels = np.atleast_3d(np.asarray(image.resize(inner, filter_)))
    spare = frame.height - inner[1], frame.width - inner[0], 0
    return np.pad(pixels, [(n // 2, n - n // 2) for n in spare], "edge")


def chosen_fit(image: Image.Image, frame: Frame) -> Fit:
    loss = _loss((image.height, image.width), frame)
    if frame.fit == "crop" or loss == 0:
        return "crop"
    if frame.fit == "pad" or loss > _MOST_TO_LOSE:
        return "pad"
    return "pad" if loss > _LOSS_TO_MENTION and _detail_lost(image, frame, loss) > 0.5 else "crop"


def cropping_notes(what: str, sizes: Sequence[tuple[int, ...]], frame: Frame) -> tuple[str, ...]:
    """A sentence, if photos of these heights and widths lose much of themselves to the crop."""
    losses = [_loss(size, frame) for size in sizes]
    losses = [loss for loss in losses if frame.fit == "crop" or loss <= _MOST_TO_LOSE]
    if frame.fit == "pad" or max(losses, default=0) <= _LOSS_TO_MENTION:
        return ()
    unless = ", unless most of their detail lay outside it" if frame.fit == "auto" else ""
    return (
        f"Some {what} have another shape than the model's input, and were cropped to their "
        f"middle{unless}. That cuts away up to {max(losses):.0%} of a photo. If an object lies "
        "near an edge, add --photo-fit pad.",
    )


def square_around(image: Image.Image, box: Box) -> Image.Image:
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


def srgb(image: Image.Image, *, profiles: bool) -> Image.Image:
    """Eight-bit RGB, with white behind anything transparent."""
    profile = image.info.get("icc_profile") if profiles else None
    transform = _to_srgb(profile) if isinstance(profile, bytes) else None
    if transform is None or (transform.input_mode == "CMYK") != (image.mode == "CMYK"):
        return _opaque(image)
    if image.mode == "CMYK":
        return transform.apply(image)
    if transform.input_mode == "L" and Image.getmodebase(image.mode) != "L":
        return _opaque(image)  # An editor left a grey profile on a colour photo.
    return transform.apply(_opaque(image).convert(transform.input_mode))


def _opaque(image: Image.Image) -> Image.Image:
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


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes) -> Any:
    """None if the profile is sRGB already, or is damaged: viewers then ignore it too."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}[source.profile.xcolor_space.strip()]
        # Several threads decode at once, and may not share the library's cache.
        flags = ImageCms.Flags.NOCACHE
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
        )
    except (ImageCms.PyCMSError, KeyError, OSError):
        return None
    if mode == "RGB":  # The many sRGB profiles differ by rounding, which should change no pixel.
        colours = 51 * np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).transpose(1, 2, 0)
        converted = np.asarray(transform.apply(Image.fromarray(colours)), int)
        return transform if np.abs(converted - colours).max() > 3 else None
    return transform


def _loss(size: tuple[int, ...], frame: Frame) -> float:
    ratio = size[1] * frame.height / (size[0] * frame.width)
    return 1 - min(ratio, 1 / ratio)


def _detail_lost(image: Image.Image, frame: Frame, loss: float) -> float:
    """The share of a photo's edges, or of its unusual colours, that lies outside the crop."""
    small = image.resize((_DETAIL_SIDE,) * 2, Image.Resampling.BOX, reducing_gap=2)
    pixels = np.atleast_3d(np.asarray(small, np.float32))
    if image.width * frame.height > image.height * frame.width:
        pixels = pixels.swapaxes(0, 1)  # The crop now cuts rows away.
    edges = np.square(np.gradient(pixels, axis=0)).sum(-1)
    colours = np.square(pixels - np.median(pixels, (0, 1))).sum(-1)
    outside = np.abs((np.arange(_DETAIL_SIDE) + 0.5) / _DETAIL_SIDE - 0.5) > (1 - loss) / 2
    # What the whole photo has, such as grain or a texture, does not mark an object.
    marked = [np.maximum(0, x - 4 * np.median(x) - 25).sum(1) for x in (edges, colours)]
    return max(float(rows[outside].sum() / max(rows.sum(), 1)) for rows in marked)
