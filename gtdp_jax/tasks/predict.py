"""--task=predict: a saved classifier's verdict on each photo, as CSV on standard output."""

import csv
import sys

import numpy as np

from gtdp_jax import training
from gtdp_jax.errors import InputError
from gtdp_jax.report.tables import inert
from gtdp_jax.tasks import setup, sources, weights
from gtdp_jax.tasks.settings import PredictSettings


def run(settings: PredictSettings) -> None:
    if settings.checkpoint is None or settings.images is None:
        raise InputError("--task=predict needs --checkpoint and --images.")
    blueprint, variables, *_ = weights.load(settings.checkpoint, settings)
    if "model" in settings.chosen and blueprint.model not in (
        settings.model,
        f"{settings.model}_224",
    ):
        raise InputError(
            f"{settings.checkpoint} holds {blueprint.model}. Leave out --model {settings.model}."
        )
    names, images = sources.images(
        settings, settings.images, blueprint.image_shape, blueprint.margin
    )
    model = blueprint.build(setup.precision(settings, [blueprint.model]))
    logits = training.predict(model, variables, images)
    confidence = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)

    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["file", "class", "confidence"])
    for name, label, probability in zip(names, logits.argmax(1), confidence, strict=True):
        cells = inert(name, "./"), inert(blueprint.classes[label])
        table.writerow([*cells, f"{probability:.4f}"])
