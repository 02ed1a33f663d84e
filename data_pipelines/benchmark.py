"""The fixed trials of the poisoning benchmark (Schwarzschild et al., 2021)."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import pickles, tables
from .dataset import DataError, Dataset

STD = (0.2023, 0.1994, 0.2010)  # Its victims' divisor.
_TRANSFER_POISONS = 25  # Its trials from scratch have 500.


class Setup(NamedTuple):
    target_index: int  # In the test set.
    adversarial_class: int
    indices: np.ndarray  # Of the bases, sorted.


def load(path: Path, number: int, dataset: Dataset) -> Setup:
    """A trial of the benchmark's setup pickle, or of the same list as JSON."""
    try:
        trials = (
            json.loads(tables.text(path)) if path.suffix.lower() == ".json" else pickles.load(path)
        )
        if not 0 <= number < len(trials):
            raise DataError(f"{path} has trials 0 to {len(trials) - 1}, and no {number}.")
        trial = trials[number]
        true, target, base = (int(trial[k]) for k in ("target class", "target index", "base class"))
        indices = np.unique(np.array(trial["base indices"], np.int64))
        first, last = indices[0], indices[-1]
    except DataError:
        raise
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise DataError(f"{path} is not a list of the benchmark's trials. Give that.") from error
    published_transfer = dataset.name == "cifar10" and len(indices) == _TRANSFER_POISONS
    if published_transfer or "transfer" in path.name.lower():
        raise DataError(
            f"{path} has the benchmark's transfer-learning trials, which train a linear layer on "
            "a frozen network. Only its trials from scratch can be run: give those."
        )
    (_, train), (_, test) = dataset.train, dataset.test
    if min(first, target) < 0 or last >= len(train) or target >= len(test):
        raise DataError(
            f"trial {number} uses training image {last} and test image {target}, which this data "
            "set lacks. Use all of CIFAR-10."
        )
    if test[target] != true or (train[indices] != base).any():
        raise DataError(
            f"trial {number} of {path} has other labels than {dataset.name}. Use CIFAR-10."
        )
    return Setup(target, base, indices)
