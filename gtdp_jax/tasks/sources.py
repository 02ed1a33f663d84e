"""From --dataset and --target to arrays."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gtdp_jax.data_pipelines import (
    archives,
    cifar10,
    class_folders,
    copies,
    imagenet,
    labelled,
    layouts,
    mnist,
    npz,
    photos,
    shapes,
    targets,
    tfds,
)
from gtdp_jax.data_pipelines.dataset import DataError, Dataset, Split, check_memory
from gtdp_jax.data_pipelines.framing import Frame, cropping_notes
from gtdp_jax.data_pipelines.streams import Images
from gtdp_jax.errors import InputError
from gtdp_jax.runs import imports
from gtdp_jax.tasks import seeds
from gtdp_jax.tasks.progress import Bars, say
from gtdp_jax.tasks.settings import BUILT_IN_DATASETS, Settings, TargetSettings

S = TypeVar("S", bound=Settings)

_PUBLISHED = {"cifar10": cifar10, "mnist": mnist}


def locate(settings: S) -> S:
    """Moves a path from --dataset to --data-dir, since paths are no part of a run's identity."""
    name = settings.dataset
    if name == "imagenet":
        if settings.data_dir is None or not settings.data_dir.is_dir():
            raise InputError(
                "ImageNet cannot be downloaded. Give --data-dir: a folder with train/ and val/, or "
                "tensorflow-datasets' folder, with imagenet2012/."
            )
        name = "tfds:imagenet2012" if (settings.data_dir / "imagenet2012").is_dir() else "folder"
        return dataclasses.replace(settings, dataset=name, imagenet=settings.imagenet or "all")
    if name in BUILT_IN_DATASETS or name.startswith("tfds:"):
        return settings
    if name in ("folder", "npz") and settings.data_dir is not None:
        return settings
    path = Path(name).expanduser()
    if not name or not (path.is_dir() or (path.is_file() and path.suffix.lower() == ".npz")):
        raise InputError(
            f"--dataset {name} is not a folder or an .npz file. Give one, or tfds:NAME, or one of "
            f"{', '.join(BUILT_IN_DATASETS)}."
        )
    return dataclasses.replace(
        settings, dataset="folder" if path.is_dir() else "npz", data_dir=path
    )


def dataset(settings: Settings) -> Dataset:
    """The data as a run uses it, with a line on what was found."""
    try:
        data = _split(settings)
        if locate(settings).dataset in ("folder", "npz") and not locate(settings).imagenet:
            data = _without_repeats(data, settings.cache_dir)
    except MemoryError as error:
        raise InputError(
            f"there is not enough memory for the images of {settings.dataset}. Lower --image-size, "
            "--train-size or --test-size."
        ) from error
    counts = np.bincount(data.scored.labels, minlength=len(data.classes))
    if untested := [name for name, count in zip(data.classes, counts, strict=True) if not count]:
        note = f"No test image is of these classes, so no score covers them: {_some(untested)}."
        data = dataclasses.replace(data, notes=(*data.notes, note))
    if settings.mirror is not None:
        data = dataclasses.replace(data, mirror=settings.mirror == "on")
    say(
        f"{data.name}: {len(data.train.labels):,} training images and {counts.sum():,} test images "
        f"of {data.image_shape[1]}x{data.image_shape[0]} pixels, in {len(data.classes):,} classes "
        f"({_some(data.classes)}). Mirroring is {'on' if data.mirror else 'off'}."
    )
    for note in data.notes:
        say(note)
    return data


def in_training_set(images: Images, data: Dataset, cache_dir: Path) -> np.ndarray:
    """A mask of the images that are copies of training images, in any encoding or size."""

    def read_all() -> np.ndarray:
        say(f"Reading every training image of {data.name} once, to find copies of them.")
        return copies.thumbnails(data.train.images)

    file = cache_dir / "thumbnails" / f"{data.train_digest}.npy"
    thumbnails = labelled.remembered(file, read_all) if data.streamed else None
    return copies.originals(images, data.train.images, thumbnails) >= 0


def frame(settings: Settings, shape: tuple[int, ...], margin: int = 0) -> Frame:
    """How photos become images of this shape."""
    height, width, channels = shape
    fit, profiles = settings.photo_fit or "auto", settings.color_profiles != "ignore"
    return Frame(height, width, channels, margin, fit, profiles)


def _without_repeats(data: Dataset, cache_dir: Path) -> Dataset:
    """Marks the test images that a model would have been trained on."""
    repeated = in_training_set(data.test.images, data, cache_dir)
    if repeated.all():
        note = (
            f"All {len(repeated):,} test images are copies of training images, so none counts. The "
            "last fifth of each training class is held out for testing in their place."
        )
        sizes = len(data.train.labels), len(repeated)
        train, test = map(data.train.take, labelled.hold_out(data.name, data.train.labels))
        notes = *data.notes, note
        data = dataclasses.replace(data, train=train, test=test, notes=notes, sizes_read=sizes)
        repeated = in_training_set(data.test.images, data, cache_dir)
    if repeated.all():
        raise InputError(
            f"every image of {data.name} that could be tested on is a copy of a training image. "
            "Remove the copies, or add other images."
        )
    note = (
        f"{repeated.sum():,} of the {len(repeated):,} test images are copies of training images, "
        "and count in no score."
    )
    notes = (*data.notes, note) if repeated.any() else data.notes
    return dataclasses.replace(data, repeated=repeated, notes=notes)


def _split(settings: Settings) -> Dataset:
    if settings.validation_size is None:
        return _read(locate(settings))
    data = _read(dataclasses.replace(locate(settings), test_size=1))
    cut = len(data.train.labels) - settings.validation_size
    if cut < 1:
        raise InputError(
            f"--validation-size {settings.validation_size} leaves none of the "
            f"{len(data.train.labels):,} training images to train on. Lower it."
        )
    images, labels = data.train
    train, validation = Split(images[:cut], labels[:cut]), Split(images[cut:], labels[cut:])
    return dataclasses.replace(data, train=train, test=validation)


def _read(settings: Settings) -> Dataset:
    name, folder = settings.dataset, settings.data_dir
    sizes = settings.train_size, settings.test_size
    if name == "folder" or name.startswith("tfds:"):
        return _streamable(settings)
    if settings.imagenet:
        raise InputError(f"ImageNet is read from class folders or from tfds:NAME, not from {name}.")
    if name == "shapes":
        return _resized(shapes.load(*sizes), settings)
    if name in _PUBLISHED:
        home = folder or settings.cache_dir / "data"
        if folder is None:
            if _PUBLISHED[name].find(home) is None:
                say(f"Downloading {name} to {home}, or waiting for the process that is doing so.")
            else:
                with contextlib.suppress(DataError):  # A damaged download is fetched again.
                    return _resized(_PUBLISHED[name].load(home, *sizes), settings)
            _PUBLISHED[name].download(home, Bars().bar)
        return _resized(_PUBLISHED[name].load(home, *sizes), settings)
    assert folder is not None
    return _resized(npz.load(folder, *sizes), settings)


def _streamable(settings: Settings) -> Dataset:
    options: dict[str, Any] = {"image_size": settings.image_size}
    options["fit"] = settings.photo_fit or ("crop" if settings.imagenet else "auto")
    if settings.stream_above is not None:
        options["resident_bytes"] = settings.stream_above * 1e9
    if settings.imagenet:
        side = settings.image_size or imagenet.SIDE
        options |= {"image_size": side, "margin": imagenet.margin(side)}
        options |= {"choose": imagenet.subset} if settings.imagenet == "subset" else {}
    folder, sizes = settings.data_dir, (settings.train_size, settings.test_size)
    if settings.dataset == "folder":
        assert folder is not None
        data = class_folders.load(
            folder, *sizes, **options, profiles=settings.color_profiles != "ignore"
        )
    else:
        name, notes = settings.dataset.removeprefix("tfds:"), settings.cache_dir / "labels"
        data = tfds.load(name, folder, *sizes, **options, notes=notes)
    if data.streamed:
        say(f"{data.name} is streamed from its files.")
    return imagenet.normalised(data) if settings.imagenet else data


def target(settings: TargetSettings, data: Dataset) -> targets.Target:
    """The object that --target and --object name. Of several, the seed draws one."""
    assert settings.target is not None
    if test := re.fullmatch(r"test:(\d{1,9})", str(settings.target)):
        return targets.from_test_set(data, int(test[1]))
    if not settings.target.exists():
        raise InputError(f"--target {settings.target} does not exist. Give a folder of photos.")
    size = frame(settings, data.image_shape, data.margin)
    with archives.opened(settings.target) as path:
        if (views := imports.views(path, size)) is not None:
            return views
        objects = layouts.objects(path, size, settings.subfolders)
        names = list(objects)
        if settings.object is not None:
            return objects[_named(settings.object, names)]()
        name = names[seeds.rng(settings.seed, seeds.OBJECT).integers(len(names))]
        if len(names) > 1:
            say(
                f"The seed drew {name} from {len(names)} objects. --object chooses one; if the "
                "folders are scenes of one object, add --subfolders scenes."
            )
        return objects[name]()


def images(
    settings: Settings, path: Path, shape: tuple[int, ...], margin: int = 0
) -> tuple[tuple[str, ...], np.ndarray]:
    """Every image at `path` with its name, as a model of this input shape takes it."""
    size = frame(settings, shape, margin)
    found = layouts.images(path, size)
    for note in cropping_notes("images", list(layouts.sizes(path).values()), size):
        say(note)
    return found


def class_number(flag: str, name: str | None, classes: Sequence[str]) -> int:
    """A class's own name comes before another's number, since names may be numbers too."""
    for spell in str, str.casefold:
        if name is not None and spell(name) in (spelled := list(map(spell, classes))):
            return spelled.index(spell(name))
    if name in (numbers := list(map(str, range(len(classes))))):
        return numbers.index(name)
    problem = "is needed" if name is None else f"{name!r} is not a class of this data set"
    raise InputError(
        f"{flag} {problem}. Choose from {_some(classes)}, or a number from 0 to {len(classes) - 1}."
    )


def _resized(data: Dataset, settings: Settings) -> Dataset:
    if (side := settings.image_size) is None:
        return data
    count = len(data.train.labels) + len(data.test.labels)
    size = frame(settings, (side, side, data.image_shape[2]))
    check_memory(data.name, (count, *size[:3]))
    notes = data.notes + cropping_notes("training images", [data.image_shape], size)
    train, test = (Split(photos.resize_all(x, size), y) for x, y in (data.train, data.test))
    return dataclasses.replace(data, train=train, test=test, notes=notes)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def _named(wanted: str, names: list[str]) -> str:
    """By its whole name, or by the number or the words in one like 017.Cardinal."""

    def spellings(name: str) -> set[str]:
        numbers = {str(int(digits)) for digits in re.findall(r"\d+", name)}
        return {name.casefold(), name.partition(".")[2].casefold(), *numbers}

    key = str(int(wanted)) if wanted.isdecimal() else wanted.casefold()
    found = [wanted] if wanted in names else [name for name in names if key in spellings(name)]
    if len(found) != 1:
        listed = ", ".join((found or names)[:8]) + (", ..." if len(found or names) > 8 else "")
        raise InputError(f"--object {wanted} names no single object. Choose from {listed}.")
    return found[0]
