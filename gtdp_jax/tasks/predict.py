"""--task=predict: a saved classifier's verdict on each photo, as CSV on standard output."""

import csv
import sys

import numpy as np

from gtdp_jax import training
from gtdp_jax.data_pipelines import photos
from gtdp_jax.errors import InputError
from gtdp_jax.tasks import catalog, saved
from gtdp_jax.tasks.settings import PredictSettings


def run(settings: PredictSettings) -> None:
    if settings.checkpoint is None or settings.images is None:
        raise InputError("--task=predict needs --checkpoint and --images.")
    files = photos.find(settings.images, recursive=True)
    blueprint, variables, _ = saved.load(settings.checkpoint)
    height, width, _ = blueprint.image_shape
    model = blueprint.build(catalog.precision(settings.precision))
    logits = training.predict(model, variables, photos.read_all(files, (height, width)))
    confidence = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)

    root = settings.images if settings.images.is_dir() else settings.images.parent
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["file", "class", "confidence"])
    for file, label, probability in zip(files, logits.argmax(1), confidence, strict=True):
        name = _text(str(file.relative_to(root)), "./")
        table.writerow([name, _text(blueprint.classes[label], "'"), f"{probability:.4f}"])


def _text(cell: str, guard: str) -> str:
    """Keeps a spreadsheet from running a cell as a formula. A guarded path is still that path."""
    return guard + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
