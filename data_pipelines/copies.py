"""Finds pictures that are the same but for their encoding or their size.

Compression changes fine detail, and scaling blurs it. Neither moves anything, whereas the next
frame of a video does. So two images count as copies if they agree closely at a low resolution,
once a difference in sharpness is allowed for. The limits below lie between what JPEG down to
quality 50, or halving the size, does to 32-pixel photos, and the closest neighbouring frames of ten
filmed cars. A copy that was cropped, turned, or shrunk without antialiasing is not found.
"""

import functools
from pathlib import Path

import joblib
import numpy as np

from .photos import UnreadableError
from .streams import Images

_THUMBNAIL_SIDE = 8
_SEARCH_RMS = 5.0  # Between thumbnails, in grey levels like the limits below.
_BRIGHTNESS = 2.0
_COARSE_RMS, _COARSE_MOST = 1.5, 5.0
_FINE_RMS, _FINE_MOST = 3.5, 18.0
_COLOUR_MOST = 12.0
_MOVED_RMS, _SHARE_MOVED = 0.6, 0.4
_SHARE_OF_CONTRAST = 0.15
# In some sets many images look alike. A copy must then be much closer than the tenth nearest.
_RIVALS, _SHARE_OF_RIVAL = 10, 0.5
_VALUES_AT_ONCE = 2**22
_QUERIES_AT_ONCE = 64


def originals(
    images: Images, among: Images, thumbnails_among: np.ndarray | None = None
) -> np.ndarray:
    """For each of `images`, the index of an image in `among` that it is a copy of, or -1.

    Args:
        thumbnails_among: `thumbnails(among)`, if it is at hand. It reads every image.
    """
    found = np.full(len(images), -1)
    theirs = thumbnails(among) if thumbnails_among is None else thumbnails_among
    for number, candidates in _candidates(thumbnails(images), theirs).items():
        image = images[number]
        found[number] = next((other for other in candidates if same(image, among[other])), -1)
    return found


def firsts(images: np.ndarray) -> np.ndarray:
    """For each image, the index of the first that shows the same picture. That may be its own."""
    small, found = thumbnails(images), np.arange(len(images))
    identical: dict[bytes, int] = {}
    candidates = _candidates(small, small)
    for number, image in enumerate(images):
        found[number] = found[identical.setdefault(image.tobytes(), number)]
        if found[number] == number:
            # Only images that were kept count, or a slow video would shrink to its first frame.
            kept = [n for n in sorted(candidates.get(number, ())) if n < number and found[n] == n]
            found[number] = next((n for n in kept if same(image, images[n])), number)
    return found


def thumbnails(images: Images) -> np.ndarray:
    """`[n, pixels]`: each image's brightness at 8 by 8 pixels."""
    step = max(1, _VALUES_AT_ONCE // int(np.prod(images.shape[1:])))

    unreadable: dict[Path, str] = {}

    def shrink(start: int) -> np.ndarray | None:
        try:
            some = np.asarray(images[start : start + step])
        except UnreadableError as error:  # This may be the first reading of a stream's files.
            unreadable.update(error.causes)
            return None
        return _scaled(_brightness(some), _THUMBNAIL_SIDE).reshape(len(some), -1)

    starts = range(0, len(images), step)
    pool = joblib.Parallel(-1 if len(starts) > 1 else 1, prefer="threads")
    parts = pool(map(joblib.delayed(shrink), starts))
    if unreadable:
        raise UnreadableError(dict(sorted(unreadable.items())))
    return np.concatenate(parts)


def same(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two uint8 images of one shape show the same picture."""
    if np.array_equal(first, second):
        return True
    pair = np.stack([first, second])
    brightness = _brightness(pair)
    colours = _scaled(np.moveaxis(pair - brightness[..., None], -1, 1), 4)
    if np.abs(colours[0] - colours[1]).max() > _COLOUR_MOST:
        return False

    # Blur adds a multiple of the image's second derivative, so the best such multiple is taken out.
    fine = _scaled(brightness, max(16, min(first.shape[:2]) // 4))
    padded = np.pad(fine.mean(0), 1, "edge")
    curvature = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    curvature -= 4 * padded[1:-1, 1:-1]
    difference = fine[0] - fine[1]
    blur = np.vdot(difference, curvature) / max(np.vdot(curvature, curvature), 1e-6)
    difference -= np.clip(blur, -0.5, 0.5) * curvature
    coarse = _scaled(difference, _THUMBNAIL_SIDE)
    # A small movement adds a multiple of the image's slope, which compression hardly ever does.
    slopes = np.stack(np.gradient(padded), -1)[1:-1, 1:-1].reshape(-1, 2)
    moved = _rms(slopes @ np.linalg.lstsq(slopes, difference.ravel(), rcond=None)[0])
    return bool(
        moved <= max(_MOVED_RMS, _SHARE_MOVED * _rms(difference))
        and _rms(difference) <= min(_FINE_RMS, _SHARE_OF_CONTRAST * fine.std())
        and np.abs(difference).max() <= _FINE_MOST
        and _rms(coarse) <= _COARSE_RMS
        and np.abs(coarse).max() <= _COARSE_MOST
    )


def _candidates(ours: np.ndarray, theirs: np.ndarray) -> dict[int, list[int]]:
    """For those of our thumbnails that have any, the few of theirs that are close, nearest first.

    Copies are equally bright, so in order of brightness each needs only its neighbours.
    """
    their_order = np.argsort(theirs.mean(1))
    levels, our_order = theirs.mean(1)[their_order], np.argsort(ours.mean(1))
    found = {}
    for start in range(0, len(ours), _QUERIES_AT_ONCE):
        numbers = our_order[start : start + _QUERIES_AT_ONCE]
        span = ours[numbers[[0, -1]]].mean(1) + np.array([-_BRIGHTNESS, _BRIGHTNESS])
        others = their_order[slice(*np.searchsorted(levels, span))]
        a, b = ours[numbers].astype(float), theirs[others].astype(float)
        squares = (a * a).sum(1)[:, None] - 2 * a @ b.T + (b * b).sum(1)[None]
        close = squares <= _SEARCH_RMS**2 * ours.shape[1]
        for row in np.flatnonzero(close.any(1)):
            near = np.flatnonzero(close[row])
            near = near[np.argsort(squares[row, near], kind="stable")[:_RIVALS]]
            if len(near) == _RIVALS:
                limit = _SHARE_OF_RIVAL**2 * squares[row, near[-1]] + 1e-3
                near = near[squares[row, near] <= limit]
            found[int(numbers[row])] = others[near].tolist()
    return found


def _brightness(images: np.ndarray) -> np.ndarray:
    channels = images.shape[-1]
    weights = (0.299, 0.587, 0.114) if channels == 3 else (1 / channels,) * channels
    flat = images.reshape(-1, channels).astype(np.float32) @ np.array(weights, np.float32)
    return flat.reshape(images.shape[:-1])


def _scaled(planes: np.ndarray, side: int) -> np.ndarray:
    """The last two axes, each reduced to `side` if it is longer."""
    rows, columns = (_filter(length, min(length, side)) for length in planes.shape[-2:])
    return rows @ planes @ columns.T


@functools.cache
def _filter(length: int, side: int) -> np.ndarray:
    """`[side, length]`: a triangular filter that is as wide as the reduction."""
    places = (np.arange(length) + 0.5) * side / length - 0.5
    weights = np.maximum(0, 1 - np.abs(places[None] - np.arange(side)[:, None]))
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
