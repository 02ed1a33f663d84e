"""The ways in which photos of objects are laid out on disk."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

import numpy as np

from . import npz, photos, tables, targets
from .dataset import DataError
from .photos import Box
from .targets import Target

Size = tuple[Any, ...]
Objects = dict[str, Callable[[], Target]]
Subfolders = Literal["auto", "objects", "scenes"]


def objects(path: Path, size: Size, subfolders: Subfolders = "auto") -> Objects:
    """The objects at `path` by name, each as a function that reads it.

    Args:
        size: as for `photos.read_all`.
        subfolders: what a folder of plain folders holds. "auto" takes them for scenes of one
            object if all their names begin with "scene", and otherwise for objects.
    """
    if path.suffix.lower() == ".npz":
        return {path.stem: functools.partial(_from_npz, path, size)}
    if not path.is_dir():
        return {path.name: functools.partial(targets.from_folder, path, size)}
    path = photos.unwrapped(path, lambda folder: _published(folder) is not None)
    # An archive may have unpacked beside others, such as a folder of documents.
    for folder in path, *(inner if len(inner := _photo_folders(path)) == 1 else ()):
        if read := _published(folder):
            return read(folder, size)
    folders = _photo_folders(path)
    scenes = subfolders == "scenes" or (
        subfolders == "auto" and all(f.name.lower().startswith("scene") for f in folders)
    )
    if subfolders != "auto" and (photos.listed(path) or not folders):
        raise DataError(
            f"{path} is read as one folder of photos, not as {subfolders}. Leave out --subfolders."
        )
    if scenes or photos.listed(path):
        folders = [path]
    return {f.resolve().name: functools.partial(_one_object, f, size) for f in folders or [path]}


def images(path: Path, size: Size) -> tuple[tuple[str, ...], np.ndarray]:
    """Every image at `path` with its name: a photo, a folder of any depth, or an .npz file."""
    if path.suffix.lower() != ".npz":
        files, root = photos.find(path, recursive=True), path if path.is_dir() else path.parent
        return tuple(file.relative_to(root).as_posix() for file in files), photos.read_all(
            files, size
        )
    found = framed(path, npz.images(path), size)
    return tuple(map(str, range(len(found)))), found


def sizes(path: Path) -> dict[str, tuple[int, ...]]:
    """The height and width of each file that `images` would read."""
    if path.suffix.lower() == ".npz":
        return {str(path): npz.images(path).shape[1:3]}
    files = photos.find(path, recursive=True)
    return {str(file): size for file in files for size in photos.readable_sizes([file])}


def _photo_folders(path: Path) -> list[Path]:
    return [folder for folder in photos.subfolders(path) if photos.listed(folder, recursive=True)]


def _one_object(path: Path, size: Size) -> Target:
    """Its photos, or if it has none of its own, those of a folder for each scene."""
    scenes = [] if photos.listed(path) else _photo_folders(path)
    if not scenes:
        return targets.from_folder(path, size)
    files = [file for scene in scenes for file in photos.listed(scene, recursive=True)]
    names = [file.relative_to(path) for file in files]
    target = targets.from_files(path.resolve().name, files, [n.as_posix() for n in names], size)
    conditions = {targets.SCENE: tuple(name.parts[0] for name in names)}
    return targets.distinct(dataclasses.replace(target, conditions=conditions))


def _published(folder: Path) -> Callable[[Path, Size], Objects] | None:
    """The reader of a layout that its files give away."""
    if (folder / "tripod-seq.txt").exists():
        return _epfl
    if (folder / "images.txt").exists() and (folder / "images").is_dir():
        return _cub
    if (folder / "target").is_dir() and (folder / "valid").is_dir():
        return _authors
    return None


def _from_npz(path: Path, size: Size) -> Target:
    views = framed(path, npz.views(path), size)
    return targets.distinct(Target(path.stem, views, tuple(map(str, range(len(views))))))


def framed(path: Path, images: np.ndarray, size: Size) -> np.ndarray:
    """Arrays from the file at `path`, at the size that photos would get."""
    channels = photos.Frame(*size).channels
    if images.shape[3] != channels:
        raise DataError(f"{path} has {images.shape[3]} channels, where {channels} are needed.")
    return photos.resize_all(images, size)


def _epfl(root: Path, size: Size) -> Objects:
    """EPFL Multi-View Car: one turn of each sequence, since later frames repeat its views."""
    lines = tables.lines(root / "tripod-seq.txt")
    if len(lines) != 7:
        raise DataError(f"{root / 'tripod-seq.txt'} has {len(lines)} lines, not 7. Restore it.")
    count = min(max(1, lines[0].cells(int, int, int)[0]), 1000)
    columns = zip(*(lines[row].cells(*[int] * count) for row in (1, 4, 5, 6)), strict=True)

    def read(number: int, frames: int, turn: int, frontal: int, direction: int) -> Target:
        table = root / f"bbox_{number:02d}.txt"
        boxes = [Box(*line.cells(*[tables.finite] * 4)) for line in tables.lines(table)]
        if len(boxes) != frames or min(frames, turn) < 1:
            raise DataError(
                f"{table} has {len(boxes)} boxes, but tripod-seq.txt gives {frames} frames, "
                f"{turn} to a turn. Restore them."
            )
        numbers = np.arange(1, min(frames, turn) + 1)
        files = [root / f"tripod_seq_{number:02d}_{frame:03d}.jpg" for frame in numbers]
        views = photos.read_all(files, size, boxes[: len(files)])
        angles = np.round(direction * (numbers - frontal) * 360 / turn).astype(int) % 360
        names = tuple(file.name for file in files)
        return targets.distinct(Target(f"tripod_seq_{number:02d}", views, names, angles))

    return {
        f"tripod_seq_{number:02d}": functools.partial(read, number, *column)
        for number, column in enumerate(columns, 1)
    }


def _cub(root: Path, size: Size) -> Objects:
    """CUB-200-2011: each species stands for one object."""
    species = tables.keyed(root / "classes.txt", str)
    labels = tables.keyed(root / "image_class_labels.txt", int)
    boxes = tables.keyed(root / "bounding_boxes.txt", *[tables.finite] * 4)
    members: dict[str, dict[int, Path]] = {}
    for number, [name] in sorted(tables.keyed(root / "images.txt", str).items()):
        for table, file in (labels, "image_class_labels.txt"), (boxes, "bounding_boxes.txt"):
            if number not in table:
                raise DataError(f"{root / file} has no line for image {number}. Restore it.")
        [label], place = labels[number], PureWindowsPath(name)
        if label not in species:
            raise DataError(
                f"{root / 'image_class_labels.txt'} gives image {number} the label {label}, which "
                "classes.txt lacks. Correct it."
            )
        if place.anchor or ".." in place.parts:
            raise DataError(f"{root / 'images.txt'} names {name!r}, outside images/. Correct it.")
        members.setdefault(species[label][0], {})[number] = root.joinpath("images", *place.parts)
    if not members:
        raise DataError(f"{root / 'images.txt'} is empty. Restore it.")

    def read(name: str) -> Target:
        files = list(members[name].values())
        views = photos.read_all(files, size, [Box(*boxes[number]) for number in members[name]])
        return targets.distinct(Target(name, views, tuple(file.name for file in files)))

    return {name: functools.partial(read, name) for name in members}


def _authors(root: Path, size: Size) -> Objects:
    """The G-TDP authors' archives, which fix the true class and the known views."""
    config = root / "config.json"
    content = tables.text(config)
    try:
        fields = json.loads(content)
        label, count = str(fields["target_class"]), int(fields["num"])
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{config} must be JSON with target_class and num. Restore it.") from error
    if not 0 < count <= len(photos.subfolders(root / "target")):
        raise DataError(f"{config} counts {count} objects, which {root / 'target'} does not hold.")

    def read(number: int) -> Target:
        known, held_out = (photos.find(root / part / str(number)) for part in ("target", "valid"))
        files = known + held_out
        names = tuple(file.relative_to(root).as_posix() for file in files)
        target = targets.from_files(f"{root.resolve().name} {number}", files, names, size)
        mask = np.arange(len(files)) < len(known)
        return targets.distinct(dataclasses.replace(target, label=label, known=mask))

    return {str(number): functools.partial(read, number) for number in range(count)}
