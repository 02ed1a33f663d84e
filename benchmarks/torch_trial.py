"""A whole `cifar10-small` trial in PyTorch: the same data, bases and work as the command line's.

python -m benchmarks.torch_trial published|tuned [the flags of --task=gtdp]
"""

import json
import sys

import numpy as np
import torch

from benchmarks import torch_baselines, torch_models
from gtdp_jax import cli
from gtdp_jax.data_pipelines import cifar10, targets
from gtdp_jax.poisoning import bases
from gtdp_jax.tasks.settings import GtdpSettings


def trial(side: str, settings: GtdpSettings) -> dict[str, float]:
    if (settings.model, settings.retrains, settings.restarts) != ("small", 0, 1):
        raise ValueError(
            "this follows cifar10-small: the small model, and no retraining or restart"
        )
    assert settings.data_dir and settings.target and settings.epochs
    data = cifar10.load(settings.data_dir, settings.train_size, settings.test_size)
    images, labels = data.train
    target = targets.from_folder(settings.target, (32, 32))
    known = targets.evenly_spaced(target, settings.known_views)
    adversarial = data.classes.index(settings.adversarial_class)
    count = bases.poison_count(settings.budget, len(labels))
    indices = bases.random_bases(
        np.random.default_rng([settings.seed, 1]), labels, adversarial, count
    )

    steps = settings.epochs * -(-len(labels) // 64)
    rates = np.interp((np.arange(steps) + 0.5) / steps, [0, 0.25, 1], [0, 0.1, 0]).tolist()
    torch.manual_seed(settings.seed)
    baseline = torch_baselines.BASELINES[side](torch_models.build("small"))

    def train(images: np.ndarray) -> None:
        # New weights in the same module, so that every training shares one torch.compile.
        baseline.model.load_state_dict(torch_models.build("small").state_dict())
        for _ in baseline.train(images, labels, 64, rates):
            pass

    train(images)
    gradient = baseline.target_gradient(target.images[known], adversarial)
    crafting = torch_baselines.Crafting(images[indices], labels[indices], settings.epsilon / 255)
    for step in range(settings.steps):
        drops = sum(step >= settings.steps // divisor for divisor in (2.667, 1.6, 1.142))
        crafting.step(baseline, gradient, 0.1 ** (1 + drops))
    poisoned = bases.substitute(images, indices, crafting.poisons())

    results = {}
    for prefix, training_images in ("", poisoned), ("clean_", images):
        success, accuracy = [], []
        for _ in range(settings.victim_runs):
            train(training_images)
            success.append(baseline.predict(target.images[~known]) == adversarial)
            accuracy.append(baseline.predict(data.test.images) == data.test.labels)
        results[f"{prefix}success_rate"] = float(np.mean(success))
        results[f"{prefix}validation_accuracy"] = float(np.mean(accuracy))
    return results


if __name__ == "__main__":
    parsed = cli.parse(sys.argv[2:])
    assert isinstance(parsed, GtdpSettings)
    print(json.dumps(trial(sys.argv[1], parsed)))
