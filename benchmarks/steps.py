"""Times one implementation's steps on request, in a process of its own. `compare.py` drives it.

Each line of standard input is a JSON request, answered by a line of JSON. The first request for a
step builds it and runs it once, compilation included; later ones give the seconds per step.
"""

import dataclasses
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gtdp_jax.data_pipelines import cifar10, mnist

# Each step function runs for a while, waits for the device, and returns how many steps it took.
Steps = Callable[[], int]

_GENERATORS = {"m1": ("dense", mnist), "c1": ("conv", cifar10)}
_SECONDS_PER_SAMPLE = 0.25
_RATE = 0.01  # Low enough that random data stays finite; the rate does not affect the time.


def _data(model: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    shape = {"resnet18_224": (224, 224, 3), "m1": (28, 28, 1)}.get(model, (32, 32, 3))
    images = rng.integers(256, size=(count, *shape), dtype=np.uint8)
    return images, rng.integers(10, size=count, dtype=np.int32)


def ours(model: str, kind: str, batch: int, poisons: int, epoch: int) -> Steps:
    """What the command line runs. `craft-library` is a user's own `jit(grad(matching_loss))`."""
    import jax

    from gtdp_jax import backend, matching_loss, models, training
    from gtdp_jax.augment import RandomShift
    from gtdp_jax.poisoning.crafting import Crafter, aim
    from gtdp_jax.poisoning.search import Search
    from gtdp_jax.tasks import catalog, classifiers

    network = models.Classifier(catalog.MODELS[model].body, dtype=catalog.precision("auto"))
    augment, key = RandomShift(network.mean), jax.random.key(0)
    if kind.startswith("train"):
        images, labels = _data(model, batch * epoch)
        keys = list(jax.random.split(key, classifiers.side_by_side() if kind != "train" else 1))
        recipe = training.Recipe(_RATE, batch, epochs=1000)
        trainer = training.Trainer(network, recipe, images.shape, augment)
        return _counting(trainer.run(keys, images, labels))

    images, labels = _data(model, poisons)
    variables = jax.jit(network.init)(key, training.to_float(images[:1]))
    surrogate = backend.jit(aim)(*training.as_function(network, variables), images[:10], 3)
    if kind == "craft":
        crafter = Crafter(
            steps=10_000, augment=augment, chunk_size=catalog.chunk_size(model, images.shape[1:])
        )
        search = Search(crafter, retrains=0).run(key, lambda *_: [surrogate], images, labels)
        return _waiting(lambda: next(search), jax.block_until_ready)

    gradient = jax.jit(jax.grad(matching_loss, argnums=2))
    inputs = (*surrogate[:2], training.to_float(images), jax.device_put(labels), surrogate[2])
    return _waiting(lambda: gradient(*inputs), jax.block_until_ready)


def our_generator(model: str, kind: str, batch: int, poisons: int, epoch: int) -> Steps:
    """A step of UPSET or ANGRI as printed, against M1 or C1."""
    import jax

    from gtdp_jax import loop, models, training
    from gtdp_jax.evasion.training import PAPER_RECIPE, GeneratorTrainer, Goal
    from gtdp_jax.tasks import catalog, generators

    (images, labels), (layers, data) = _data(model, batch * epoch), _GENERATORS[model]
    precision, key = catalog.precision("auto"), jax.random.key(0)
    network = models.Classifier(catalog.MODELS[model].body, 10, data.MEAN, data.STD, precision)
    variables = jax.jit(network.init)(key, training.to_float(images[:1]))
    scale = 2.0 if kind == "upset" else None
    attack = generators.Blueprint(kind, layers, scale, data.CLASSES, images.shape[1:])
    recipe = dataclasses.replace(PAPER_RECIPE, batch_size=batch, epochs=1000)
    trainer = GeneratorTrainer(attack.build(precision), images.shape, 10, recipe, kind == "upset")
    context = ([training.as_function(network, variables)],)
    return _counting(loop.run(trainer, [key], images, labels, None, Goal(0.1), context))


def pytorch_generator(
    side: str, model: str, kind: str, batch: int, poisons: int, epoch: int
) -> Steps:
    import torch

    from benchmarks import torch_baselines, torch_evasion, torch_models

    (images, labels), (layers, data) = _data(model, batch), _GENERATORS[model]
    modules = torch_evasion.Generator(kind, layers), torch_models.build(model)
    trainer = torch_evasion.Training(*modules, data.MEAN, data.STD, tuned=side == "tuned")
    x, y = trainer.pixels(images), torch.tensor(labels, device=torch_baselines.DEVICE).long()
    count = 20 if torch_baselines.ON_GPU else 1
    return _waiting(lambda: trainer.step(x, y), lambda _: torch_baselines.wait(), count)


def pytorch(side: str, model: str, kind: str, batch: int, poisons: int, epoch: int) -> Steps:
    from benchmarks import torch_baselines, torch_models

    baseline = torch_baselines.BASELINES[side](torch_models.build(model))
    if kind == "train":
        run = baseline.train(*_data(model, batch * epoch), batch, itertools.repeat(_RATE))
        count = epoch if torch_baselines.ON_GPU else 1
        return _waiting(lambda: next(run), lambda _: torch_baselines.wait(), count)
    images, labels = _data(model, poisons)
    target = baseline.target_gradient(images[:10], 3)
    crafting = torch_baselines.Crafting(images, labels, 16 / 255)
    return _waiting(lambda: crafting.step(baseline, target, 0.1), lambda _: torch_baselines.wait())


def _counting(run: Iterator[tuple[int, Any]]) -> Steps:
    import jax

    done = 0

    def steps() -> int:
        nonlocal done
        before = done
        done, states = next(run)
        jax.block_until_ready(states)
        return (done - before) * len(states)

    return steps


def _waiting(step: Callable[[], Any], wait: Callable[[Any], Any], count: int = 1) -> Steps:
    def steps() -> int:
        for _ in range(count):
            result = step()
        wait(result)
        return count

    return steps


def main() -> None:
    side = sys.argv[1]
    answers, sys.stdout = sys.stdout, sys.stderr
    if side == "ours":
        from gtdp_jax import backend

        backend.reuse_cpu_memory()
    built: dict[str, Steps] = {}
    for line in sys.stdin:
        began, count = time.perf_counter(), 0
        if line not in built:
            request = json.loads(line)
            our, their = (
                (our_generator, pytorch_generator)
                if request["model"] in _GENERATORS
                else (ours, pytorch)
            )
            built[line] = our(**request) if side == "ours" else their(side, **request)
            built[line]()
            count = 1
        while count == 0 or time.perf_counter() - began < _SECONDS_PER_SAMPLE:
            count += built[line]()
        print((time.perf_counter() - began) / count, file=answers, flush=True)


if __name__ == "__main__":
    main()
