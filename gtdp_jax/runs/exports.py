"""Writes a poison set for other tools. `imports` reads each form back."""

import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
from etils import epath

from gtdp_jax.data_pipelines import photos
from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.data_pipelines.streams import Images
from gtdp_jax.errors import InputError
from gtdp_jax.poisoning.bases import substitute
from gtdp_jax.runs import files, manifests
from gtdp_jax.runs.poison_sets import PoisonSet, class_folders

_IMAGES_AT_ONCE = 256


def to_run(folder: epath.Path, poisons: PoisonSet, dataset: Dataset) -> None:
    assert poisons.target is not None
    manifest = json.dumps(poisons.manifest(dataset))
    files.write_arrays(
        folder / manifests.BESIDE_RUN, views=poisons.target.images, manifest=manifest
    )
    files.write_arrays(folder / "poisons.npz", **_arrays(poisons))


def to_npz(file: epath.Path, poisons: PoisonSet, dataset: Dataset, whole: bool) -> None:
    """The arrays of a run's poisons.npz, with the views and the manifest inside."""
    arrays: dict[str, Images] = {**_arrays(poisons)}
    if poisons.target is not None:
        arrays["views"] = poisons.target.images
    if whole:
        arrays["x_train"] = substitute(dataset.train.images, poisons.indices, poisons.images)
        arrays["y_train"] = dataset.train.labels
        arrays["x_test"], arrays["y_test"] = dataset.test
        arrays["classes"] = np.array(dataset.classes)
    files.write_arrays(file, **arrays, manifest=json.dumps(poisons.manifest(dataset)))


def to_folder(folder: epath.Path, poisons: PoisonSet, dataset: Dataset, whole: bool) -> None:
    """`train/CLASS/INDEX.png`, as forest lays it out, with the held-out views beside the known."""
    names = class_folders(dataset.classes)

    def write(part: str, numbers: np.ndarray, images: Images, labels: np.ndarray | int) -> None:
        labels = np.broadcast_to(labels, len(numbers))
        for some in np.array_split(np.arange(len(numbers)), len(numbers) // _IMAGES_AT_ONCE + 1):
            paths = [Path(folder, part, names[labels[i]], f"{numbers[i]}.png") for i in some]
            photos.write_all(paths, images[some])

    if whole:
        train = substitute(dataset.train.images, poisons.indices, poisons.images)
        write("train", np.arange(len(train)), train, dataset.train.labels)
        write("test", np.arange(len(dataset.test.labels)), *dataset.test)
    else:
        write("train", poisons.indices, poisons.images, poisons.labels)
    if (target := poisons.target) is not None:
        known, true = np.asarray(target.known), dataset.classes.index(str(target.label))
        write("targets", np.flatnonzero(known), target.images[known], poisons.labels[0])
        write("held_out", np.flatnonzero(~known), target.images[~known], true)
    files.write_json(folder / manifests.NAME, poisons.manifest(dataset))


def to_benchmark(folder: epath.Path, poisons: PoisonSet, dataset: Dataset) -> None:
    """The benchmark's three pickles. Its one target is the first known view."""
    target = poisons.target
    assert target is not None
    if not np.any(target.known):
        raise InputError("the benchmark's target is a known view, and the poisoner knew none.")
    first, true = int(np.argmax(np.asarray(target.known))), dataset.classes.index(str(target.label))
    contents = {
        "poisons": list(
            zip(map(photos.picture, poisons.images), poisons.labels.tolist(), strict=True)
        ),
        "base_indices": poisons.indices.tolist(),
        "target": (photos.picture(target.images[first]), true),
    }
    for name, content in contents.items():
        files.write_bytes(folder / f"{name}.pickle", pickle.dumps(content, protocol=4))
    manifest = dataclasses.replace(poisons, target=None).manifest(dataset)
    files.write_json(folder / manifests.NAME, manifest)


def _arrays(poisons: PoisonSet) -> dict[str, np.ndarray]:
    return {"indices": poisons.indices, "images": poisons.images, "labels": poisons.labels}
