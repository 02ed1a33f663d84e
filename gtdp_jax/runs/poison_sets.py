"""A poison set with what is known of its making, and the check that it belongs to a data set."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import gtdp_jax
from gtdp_jax.data_pipelines.dataset import Dataset, digest
from gtdp_jax.data_pipelines.targets import Target
from gtdp_jax.errors import InputError
from gtdp_jax.runs.manifests import FORMAT

_WARNING = "This data is poisoned on purpose, for robustness research. Do not pass it off as clean."


@dataclass(frozen=True, eq=False)
class PoisonSet:
    """Poisons and their places in the training set.

    Attributes:
        settings: of the run that crafted them, without its paths; empty if it was not ours.
        target: the views that came with them, with `known` set.
        known_digests: of every view that the poisoner had, whether or not it came along.
    """

    indices: np.ndarray
    images: np.ndarray
    labels: np.ndarray
    settings: Mapping[str, Any] = field(default_factory=dict)
    target: Target | None = None
    known_digests: tuple[str, ...] = ()

    def aimed_at(self, target: Target, known: np.ndarray, label: str) -> "PoisonSet":
        digests = sorted({*self.known_digests, *map(digest, target.images[known])})
        target = dataclasses.replace(target, known=known, label=label)
        return dataclasses.replace(self, target=target, known_digests=tuple(digests))

    def largest_change(self, dataset: Dataset) -> int:
        """The L-infinity distance to the bases, in grey levels."""
        bases = dataset.train.images[self.indices]
        return int((np.maximum(self.images, bases) - np.minimum(self.images, bases)).max())

    def check(self, source: object, dataset: Dataset) -> None:
        labels, remedy = dataset.train.labels, "Give the data set that it was crafted for."
        check_places(source, self.indices, dataset)
        if self.images.shape[1:] != dataset.image_shape:
            raise InputError(
                f"{source} has images of shape {self.images.shape[1:]}, and {dataset.name} of "
                f"{dataset.image_shape}. {remedy}"
            )
        for place in np.flatnonzero(self.labels != labels[self.indices])[:1]:
            index = self.indices[place]
            raise InputError(
                f"{source} gives training image {index} the label {self.labels[place]}, but in "
                f"{dataset.name} it has {labels[index]}: a poison keeps its label. {remedy}"
            )
        whole = (
            self.settings.get("train_size") == len(labels)
            and "validation_size" not in self.settings
        )
        if whole and self.settings.get("train_digest") not in (None, dataset.train_digest):
            raise InputError(f"{source} was crafted for other training images than these. {remedy}")

    def manifest(self, dataset: Dataset) -> dict[str, Any]:
        """What the poisons are and how they were made. The views' pixels are stored beside it."""
        target = self.target
        return {
            "format": FORMAT,
            "poisoned": True,
            "warning": _WARNING,
            "written_by": f"gtdp-jax {gtdp_jax.__version__}",
            "settings": dict(self.settings),
            "largest_change": self.largest_change(dataset),
            "classes": dataset.classes,
            "class_folders": class_folders(dataset.classes),
            "indices": self.indices.tolist(),
            "known_digests": self.known_digests,
            "target": target
            and {
                "name": target.name,
                "label": target.label,
                "names": target.names,
                "known": np.asarray(target.known).tolist(),
                "angles": None if target.angles is None else target.angles.tolist(),
                "conditions": target.conditions,
            },
        }


def described(manifest: Mapping[str, Any], views: np.ndarray) -> Target:
    """The target that `PoisonSet.manifest` describes."""
    about = manifest["target"]
    known, angles = np.array(about["known"], bool), about["angles"]
    if not len(views) == len(known) == len(about["names"]):
        raise ValueError("its views are not those that its manifest lists")
    return Target(
        str(about["name"]),
        views,
        tuple(map(str, about["names"])),
        None if angles is None else np.array(angles),
        {name: tuple(values) for name, values in about["conditions"].items()},
        label=about["label"],
        known=known,
    )


def check_places(source: object, indices: np.ndarray, dataset: Dataset) -> None:
    count = len(dataset.train.labels)
    for index in indices[(indices < 0) | (indices >= count)][:1]:
        raise InputError(
            f"{source} replaces training image {index}, which is out of range: {dataset.name} has "
            f"{count:,} here. Check --preset, --dataset and --train-size."
        )
    unique, counts = np.unique(indices, return_counts=True)
    for index in unique[counts > 1][:1]:
        raise InputError(f"{source} replaces training image {index} twice. Remove one.")


def class_folders(classes: Sequence[str]) -> list[str]:
    """The class names, made safe for any file system, and numbered if two would then clash."""
    names = [re.sub(r'[\x00-\x1f\\/:*?"<>|]|^[. ]|[. ]$|^$', "_", name)[:60] for name in classes]
    if len(set(map(str.casefold, names))) == len(names):
        return names
    return [f"{number:0{len(str(len(names)))}d}-{name}" for number, name in enumerate(names)]
