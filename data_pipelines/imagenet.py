"""How the paper reads ImageNet."""

import dataclasses
from collections.abc import Sequence

from .dataset import DataError, Dataset

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIDE = 224
# Sports car, cup, mouse, tripod, laptop and computer keyboard.
_OBJECTS = (817, 968, 673, 872, 620, 508)


def margin(side: int) -> int:
    """Of `photos.Frame`: the short side goes to 256, and the middle 224 are kept."""
    return side * 16 // SIDE


def subset(classes: Sequence[str]) -> list[str]:
    """The first 94 of 1,000 classes, and six for the paper's objects. Up to 100 are all kept."""
    if len(classes) <= 100:
        return list(classes)
    if len(classes) != 1000:
        raise DataError(
            f"ImageNet's subset is chosen from its 1,000 classes, and this set has {len(classes)}. "
            "Give all of them, or at most 100."
        )
    return [classes[number] for number in sorted((*range(94), *_OBJECTS))]


def normalised(dataset: Dataset) -> Dataset:
    if dataset.image_shape[2] != 3:
        raise DataError(
            f"{dataset.name} is not in colour, so it is not ImageNet. Check --data-dir."
        )
    return dataclasses.replace(
        dataset, mean=MEAN, std=STD, mirror=True, margin=margin(dataset.image_shape[0])
    )
