"""Reads a poison set: a run's, an export of ours, the poisoning benchmark's, or forest's."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
from natsort import natsorted

from gtdp_jax.data_pipelines import layouts, npz, photos, pickles, targets
from gtdp_jax.data_pipelines.dataset import MAX_BYTES, DataError, Dataset, digest
from gtdp_jax.data_pipelines.targets import Target
from gtdp_jax.errors import InputError
from gtdp_jax.runs import manifests
from gtdp_jax.runs.poison_sets import PoisonSet, check_places, class_folders, described

Manifest = Mapping[str, Any]


def load(path: Path, dataset: Dataset) -> PoisonSet:
    """The set at `path`, checked against the data set."""
    manifest = manifests.read(path)
    try:
        if path.is_file() or (path / "poisons.npz").is_file():
            found = _from_npz(path if path.is_file() else path / "poisons.npz", manifest)
        elif (path / "poisons.pickle").is_file():
            found = _from_benchmark(path, dataset)
        elif (path / "train").is_dir():
            found = _from_folder(path, manifest, dataset)
        else:
            raise InputError(
                f"{path} holds no poisons.npz, poisons.pickle or train/. Give the folder of a run "
                "that has crafted its poisons, or an export."
            )
        digests = tuple(map(str, manifest.get("known_digests", ())))
    except (DataError, InputError):
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole poison set ({type(error).__name__}: {error}). Export it again."
        ) from error
    if not 0 < len(found.indices) == len(found.images) == len(found.labels):
        raise InputError(
            f"{path} has {len(found.images)} poisons, {len(found.labels)} labels and "
            f"{len(found.indices)} indices. It needs as many of each, and at least one."
        )
    if found.target is not None:
        if found.target.images.shape[1:] != found.images.shape[1:]:
            raise InputError(f"{path} has views and poisons of different sizes. Export it again.")
        digests += tuple(map(digest, found.target.images[found.target.known]))
    found = dataclasses.replace(found, settings=manifest.get("settings", {}), known_digests=digests)
    found.check(path, dataset)
    return found


def views(path: Path, frame: photos.Frame) -> Target | None:
    """The object in a run's folder or an export of ours. None if `path` is neither."""
    marks = manifests.BESIDE_RUN, manifests.NAME
    if path.suffix.lower() != ".npz" and not any((path / name).is_file() for name in marks):
        return None
    try:
        manifest = manifests.read(path)
    except InputError:  # It is someone else's file.
        return None
    if not manifest.get("poisoned"):
        return None
    if not manifest.get("target"):
        raise InputError(f"{path} is a poison set without views. Give the object's photos.")
    if (path / "targets").is_dir() or (path / "held_out").is_dir():
        parts = [path / name for name in ("targets", "held_out") if (path / name).is_dir()]
        found = [file for part in parts for file in photos.listed(part, recursive=True)]
        images = photos.read_all(natsorted(found, lambda file: file.stem), frame)
    else:
        homes = (
            path,
            path.with_name(manifests.BESIDE_RUN),
            path / "poisons.npz",
            path / manifests.BESIDE_RUN,
        )
        arrays = (npz.read(home) for home in homes if home.is_file())
        images = layouts.framed(
            path,
            next((a["views"] for a in arrays if "views" in a), np.zeros((0, *frame[:3]))),
            frame,
        )
    try:
        return targets.distinct(dataclasses.replace(described(manifest, images), known=None))
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} lacks some of its views. Export it again.") from error


def _from_npz(file: Path, manifest: Manifest) -> PoisonSet:
    arrays = npz.read(file)
    target = None
    if manifest.get("target"):
        home = arrays if "views" in arrays else npz.read(file.with_name(manifests.BESIDE_RUN))
        target = described(manifest, _pixels(file, home["views"]))
    images = _pixels(f"images in {file}", arrays["images"])
    return PoisonSet(
        _whole(arrays["indices"]), images, _whole(arrays["labels"], np.int32), target=target
    )


def _from_benchmark(folder: Path, dataset: Dataset) -> PoisonSet:
    poisons, indices = (pickles.load(folder / f"{n}.pickle") for n in ("poisons", "base_indices"))
    if len({np.shape(image) for image, _ in poisons}) > 1:
        raise InputError(f"{folder / 'poisons.pickle'} has images of different sizes. Replace it.")
    images = _pixels(folder / "poisons.pickle", np.array([image for image, _ in poisons]))
    target = None
    if (folder / "target.pickle").exists():
        view, label, *trigger = pickles.load(folder / "target.pickle")
        views = _pixels(folder / "target.pickle", np.array([view]))
        views = _triggered(views, *trigger) if trigger else views
        known, name = np.array([True]), dict(enumerate(dataset.classes))[label]
        target = Target("target.pickle", views, ("target",), label=name, known=known)
    labels = _whole([label for _, label in poisons], np.int32)
    return PoisonSet(_whole(indices), images, labels, target=target)


def _triggered(views: np.ndarray, patch: np.ndarray, corner: tuple[int, int]) -> np.ndarray:
    """The target with its patch, which is channels first and in [0, 1], at `corner`'s x and y."""
    (left, top), (_, height, width) = corner, np.shape(patch)
    inside = 0 <= top <= views.shape[1] - height and 0 <= left <= views.shape[2] - width
    if not inside or not 0 <= np.min(patch) <= np.max(patch) <= 1:
        raise ValueError("its trigger must lie within the target, with values from 0 to 1")
    views = views.copy()
    # The benchmark rounds down.
    views[:, top : top + height, left : left + width] = 255 * np.moveaxis(patch, 0, -1)
    return views


def _from_folder(root: Path, manifest: Manifest, dataset: Dataset) -> PoisonSet:
    """Without a manifest, the poisons are the images that differ from the data set's."""
    indices, images, labels = _numbered(root, ["train"], dataset)
    check_places(root, indices, dataset)
    listed = _whole(manifest.get("indices", []))
    if missing := set(listed.tolist()) - set(indices.tolist()):
        raise InputError(f"{root / 'train'} lacks {min(missing)}.png. Export it again.")
    changed = (images != dataset.train.images[indices]).any((1, 2, 3))
    chosen = changed | (labels != dataset.train.labels[indices]) | np.isin(indices, listed)
    if not chosen.any():
        raise InputError(
            f"no image in {root / 'train'} differs from {dataset.name}'s: it is clean."
        )

    target = None
    if manifest.get("target"):
        target = described(manifest, _numbered(root, ["targets", "held_out"], dataset)[1])
    elif (root / "targets").is_dir():
        numbers, views, _ = _numbered(root, ["targets"], dataset)
        # forest numbers its targets by their place in the test set, which has their true class.
        test = zip(numbers, views, strict=True)
        same = all(
            n < len(dataset.test.labels) and (dataset.test.images[n] == x).all() for n, x in test
        )
        label = dataset.classes[dataset.test.labels[numbers[0]]] if same else None
        names = tuple(f"{number}.png" for number in numbers)
        target = Target("targets", views, names, label=label, known=np.ones(len(views), bool))
    return PoisonSet(indices[chosen], images[chosen], labels[chosen], target=target)


def _numbered(
    root: Path, parts: list[str], dataset: Dataset
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The numbers, pixels and labels of the files `PART/CLASS/NUMBER.png`, in order of number."""
    classes = {str(number): number for number in range(len(dataset.classes))}
    classes |= {name: number for number, name in enumerate(class_folders(dataset.classes))}
    entries = []
    for folder in (
        f for part in parts if (root / part).is_dir() for f in photos.subfolders(root / part)
    ):
        if (label := classes.get(normalize("NFC", folder.name))) is None:
            raise InputError(
                f"{folder} is not a class of {dataset.name}. Check --preset or --dataset."
            )
        for file in photos.listed(folder):
            if not file.stem.isdecimal():
                raise InputError(f"{file} is not named by its index. Rename or remove it.")
            if (size := photos.upright_size(file)) != dataset.image_shape[:2]:
                raise InputError(
                    f"{file} is of size {size}, and {dataset.name}'s images of "
                    f"{dataset.image_shape[:2]}. Give the data set that it was crafted for."
                )
            entries.append((int(file.stem), file, label))
    if not entries:
        raise InputError(f"{root / parts[0]} holds no class folders of images. Export it again.")
    if len(entries) * np.prod(dataset.image_shape) > MAX_BYTES:
        raise InputError(f"{root} is too large to read back. Give an export of the poisons alone.")
    numbers, found, labels = zip(*sorted(entries), strict=True)
    return _whole(numbers), photos.read_all(found, dataset.image_shape), _whole(labels, np.int32)


def _pixels(source: object, images: np.ndarray) -> np.ndarray:
    return images if images.dtype == np.uint8 and images.ndim == 4 else npz.pixels(source, images)


def _whole(numbers: Any, dtype: type = np.int64) -> np.ndarray:
    array = np.asarray(numbers).ravel()
    result: np.ndarray = array.astype(dtype)
    if (array != result).any():
        raise ValueError("its indices and labels must be whole numbers")
    return result
