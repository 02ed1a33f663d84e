"""What every training task does first: resolve its settings, and open its run folder."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from etils import epath

from gtdp_jax.data_pipelines.dataset import Dataset
from gtdp_jax.errors import InputError
from gtdp_jax.runs import files, folder
from gtdp_jax.tasks import catalog, sources
from gtdp_jax.tasks.plans import Plan
from gtdp_jax.tasks.settings import BUILT_IN_DATASETS, Settings

S = TypeVar("S", bound=Settings)


def resolve(settings: S, dataset: Dataset, models: Iterable[str]) -> S:
    """Spells out the defaults, so that two ways of asking for one run name the same folder."""
    epochs = {catalog.recipe(model, settings.epochs).epochs for model in models}
    return dataclasses.replace(
        sources.locate(settings),
        train_size=len(dataset.train.labels) + (settings.validation_size or 0),
        test_size=len(dataset.test.labels),
        epochs=epochs.pop() if len(epochs) == 1 else None,
        precision=catalog.precision(settings.precision),
    )


def new_output(out: Path | None) -> epath.Path:
    """--out, once it is known that writing there loses nothing."""
    if out is None:
        raise InputError("--out is needed: a new folder for the results.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} is in use, and nothing is overwritten. Give a new one.")
    return epath.Path(out.resolve())


def open_run(
    settings: Settings, dataset: Dataset, plans: Sequence[Plan], **digests: str
) -> contextlib.AbstractContextManager[folder.Run]:
    identity = settings.record(incidental=False) | digests
    identity |= {"train_digest": dataset.train_digest, "test_digest": dataset.test_digest}
    if settings.dataset not in BUILT_IN_DATASETS:
        identity["classes_digest"] = files.fingerprint(dataset.classes)
    if any(plan.digest for plan in plans):
        identity["models_digest"] = files.fingerprint([plan.digest for plan in plans])
    return folder.open_run(settings.workdir, identity, settings.record(incidental=True))
