"""The names that people give to training and test splits."""

import re
from typing import Literal

_TRAIN = ("train", "training")
# In order of preference, where a set has several.
_TEST = ("test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev", "holdout")


def kind(name: str) -> Literal["train", "test"] | None:
    """Which split a name such as train, training_set, TestImages or val2017 stands for."""
    word = _word(name)
    return None if word is None else "train" if word in _TRAIN else "test"


def is_plain(name: str) -> bool:
    """Whether the name says nothing else. `train_station` may well be a class."""
    filler = {"set", "data", "dataset", "images", "imgs", "split", "seg"}
    return len([word for word in _words(name) if word not in filler]) == 1 and bool(kind(name))


def preference(name: str) -> int:
    return (*_TRAIN, *_TEST, None).index(_word(name))


def _word(name: str) -> str | None:
    return next((word for word in _words(name) if word in _TRAIN + _TEST), None)


def _words(name: str) -> list[str]:
    words = (word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
    return [re.sub(r"(?<=...)(set|data|images)$", "", word) for word in words]
