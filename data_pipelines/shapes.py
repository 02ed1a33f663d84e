"""The built-in synthetic data: ten classes of rendered solids, and particular objects among them.

The pictures are muted, grainy and cluttered, and colours lean by class, as in photographs. Crisp
renders are so easy to classify that a perturbation of 16 grey levels hardly moves a model.
"""

import colorsys
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .dataset import Dataset, Split, checked_size
from .rendering import SIZE, Scenes, Solid, render
from .targets import Target

TRAIN_SIZE, TEST_SIZE = 50_000, 10_000
VIEWPOINTS = tuple(range(0, 360, 20))
BACKGROUNDS = {"grass": (0.40, 0.50, 0.38), "sand": (0.58, 0.53, 0.44), "slate": (0.40, 0.44, 0.52)}
LIGHTS = {"front": (0.1, 0.3, 0.65), "side": (0.65, 0.2, 0.25), "dim": (-0.2, 0.35, 0.25)}


def _length(*parts: np.ndarray) -> np.ndarray:
    return np.sqrt(sum(part * part for part in parts))


def _both(*distances: np.ndarray) -> np.ndarray:
    return np.maximum.reduce(distances)


def _either(*distances: np.ndarray) -> np.ndarray:
    return np.minimum.reduce(distances)


SOLIDS: dict[str, Solid] = {
    "ball": lambda x, y, z: _length(x, y, z) - 0.72,
    "box": lambda x, y, z: _both(abs(x) - 0.65, abs(y) - 0.45, abs(z) - 0.45),
    "can": lambda x, y, z: _both(_length(x, z) - 0.45, abs(y) - 0.72),
    "cone": lambda x, y, z: _both(0.9 * _length(x, z) + 0.42 * y - 0.35, -0.6 - y),
    "cross": lambda x, y, z: _both(
        _either(_length(x, y), _length(y, z), _length(x, z)) - 0.2, _length(x, y, z) - 0.9
    ),
    "diamond": lambda x, y, z: 0.577 * (abs(x) + abs(y) + abs(z) - 0.92),
    "dumbbell": lambda x, y, z: _either(
        _length(abs(x) - 0.55, y, z) - 0.38, _both(_length(y, z) - 0.14, abs(x) - 0.55)
    ),
    "mug": lambda x, y, z: _either(
        _both(abs(_length(x, z) - 0.42) - 0.07, abs(y) - 0.52),
        _both(_length(_length(x - 0.55, y) - 0.28, z) - 0.09, 0.45 - x),
    ),
    "mushroom": lambda x, y, z: _either(
        _both(_length(x, y, z) - 0.75, 0.1 - y), _both(_length(x, z) - 0.22, abs(y + 0.2) - 0.55)
    ),
    "ring": lambda x, y, z: _length(_length(x, z) - 0.62, y) - 0.24,
}
CLASSES = tuple(SOLIDS)

_TRAIN, _TEST, _OBJECT = range(3)  # Independent random streams.
_BLOCK = 500  # Pictures per seed, so that a smaller set is the front of a larger one.
_CONTRAST = 0.6
_GRAIN = 0.03


def load(train_size: int | None = None, test_size: int | None = None) -> Dataset:
    """The first pictures of each split, the same on every call. Classes take turns."""
    train = _split(_TRAIN, checked_size(train_size, TRAIN_SIZE, "training"))
    test = _split(_TEST, checked_size(test_size, TEST_SIZE, "test"))
    return Dataset("shapes", CLASSES, train, test, (0.48,) * 3, (0.125,) * 3, synthetic=True)


def target(label: int, number: int) -> Target:
    """Object `number` of a class, from every viewpoint, on every background, in every light.

    It has its own colour and proportions, and stripes that set it apart from the rest of its class.
    """
    grid = list(itertools.product(VIEWPOINTS, BACKGROUNDS, LIGHTS))
    angles, backgrounds, lights = zip(*grid, strict=True)
    rng = np.random.default_rng([_OBJECT, label, number])
    one = _random_scenes(rng, label, 1)
    one = one._replace(
        colour=(one.colour + _typical_colour(label)) / 2,
        marking=0.35 * one.marking / np.linalg.norm(one.marking),
        bands=np.array([[0, 16, 0]]),
        elevation=np.array([0.45]),
        zoom=np.array([0.95]),
        offset=np.zeros((1, 2)),
    )
    clutter = _clutter(rng, len(BACKGROUNDS))
    backdrops = {name: c + BACKGROUNDS[name] for name, c in zip(BACKGROUNDS, clutter, strict=True)}
    scenes = Scenes(*(np.repeat(field, len(grid), axis=0) for field in one))._replace(
        azimuth=np.radians(angles),
        light=np.array([LIGHTS[name] for name in lights]),
        # The backdrop pans as the camera goes round.
        backdrop=np.stack([np.roll(backdrops[b], a * SIZE // 360, axis=1) for a, b, _ in grid]),
    )
    return Target(
        name=f"synthetic {CLASSES[label]} {number}",
        images=_photograph(rng, label, scenes),
        names=tuple(f"{angle:03d}-{background}-{light}" for angle, background, light in grid),
        angles=np.array(angles),
        conditions={
            "viewpoint": tuple(f"{angle}°" for angle in angles),
            "background": backgrounds,
            "lighting": lights,
        },
    )


def _split(stream: int, size: int) -> Split:
    def block(number: int) -> np.ndarray:
        rng, each = np.random.default_rng([stream, number]), _BLOCK // len(CLASSES)
        labels = range(len(CLASSES))
        by_class = [_photograph(rng, label, _random_scenes(rng, label, each)) for label in labels]
        return np.stack(by_class, axis=1).reshape(_BLOCK, SIZE, SIZE, 3)

    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        images = np.concatenate(list(pool.map(block, range(-(-size // _BLOCK)))))
    return Split(images[:size], np.arange(size, dtype=np.int32) % len(CLASSES))


def _photograph(rng: np.random.Generator, label: int, scenes: Scenes) -> np.ndarray:
    muted = 0.5 + _CONTRAST * (render(SOLIDS[CLASSES[label]], scenes) - 0.5)
    muted += _GRAIN * rng.standard_normal(muted.shape, np.float32)
    return np.round(255 * muted.clip(0, 1)).astype(np.uint8)


def _random_scenes(rng: np.random.Generator, label: int, count: int) -> Scenes:
    return Scenes(
        azimuth=rng.uniform(0, 2 * np.pi, count),
        elevation=rng.uniform(0.1, 0.8, count),
        zoom=rng.uniform(0.75, 1.1, count),
        offset=rng.uniform(-0.15, 0.15, (count, 2)),
        stretch=rng.uniform(0.75, 1, (count, 3)),
        colour=(_typical_colour(label) + rng.uniform(0.1, 0.9, (count, 3))) / 2,
        marking=rng.normal(0, 0.06, (count, 3)),
        bands=rng.normal(0, 5, (count, 3)),
        light=rng.uniform((-0.65, 0.1, 0.2), (0.65, 0.5, 0.7), (count, 3)),
        backdrop=rng.uniform(0.35, 0.6, (count, 1, 1, 3)) + _clutter(rng, count),
    )


def _typical_colour(label: int) -> np.ndarray:
    return np.array(colorsys.hsv_to_rgb(label * 0.3 % 1, 0.6, 0.8))


def _clutter(rng: np.random.Generator, count: int) -> np.ndarray:
    """Blotches of every size, mostly in brightness: noise whose amplitude falls with frequency."""
    noise = rng.standard_normal((count, SIZE, SIZE, 3), np.float32)
    noise = 0.5 * noise + noise.mean(-1, keepdims=True)
    frequency = np.hypot(np.fft.fftfreq(SIZE)[:, None], np.fft.rfftfreq(SIZE)[None]) * SIZE
    spectrum = np.fft.rfft2(noise, axes=(1, 2)) * (frequency / (1 + frequency**2.5))[..., None]
    blotches = np.fft.irfft2(spectrum, axes=(1, 2))
    return 0.2 * blotches / blotches.std((1, 2, 3), keepdims=True)
