"""Work whose results must not depend on the devices. `test_scaling.py` runs it in processes.

python -m tests.parallel_cases OUT [COORDINATOR PROCESSES NUMBER]
"""

import dataclasses
import functools
import math
import pickle
import re
import sys
from pathlib import Path

import jax
import numpy as np
import optax

from gtdp_jax import hosts, loop, models, sharding, training
from gtdp_jax.augment import RandomShift
from gtdp_jax.data_pipelines.streams import Stream
from gtdp_jax.evasion.attack import Attack
from gtdp_jax.evasion.training import GeneratorTrainer, Goal
from gtdp_jax.models import generators
from gtdp_jax.poisoning.crafting import Crafter, aim
from gtdp_jax.poisoning.search import Search
from tests.helpers import random_variables

MODEL = models.Classifier(models.SmallNet(widths=(8, 16)), 4)
AUGMENT = RandomShift(MODEL.mean, 1)
RNG = np.random.default_rng(0)
# Batches of 10, 10 and 3, and 13 poisons: none of them divides by 4 or by 8.
IMAGES, LABELS = RNG.integers(256, size=(23, 8, 8, 3), dtype=np.uint8), RNG.integers(4, size=23)
POISONS = 13
TRAINER = training.Trainer(MODEL, training.Recipe(0.02, 10, epochs=2), IMAGES.shape, AUGMENT)
SEARCH = Search(Crafter(steps=3, augment=AUGMENT, chunk_size=2), retrains=0, restarts=2)


@functools.cache
def surrogate():
    network = training.as_function(MODEL, random_variables(MODEL, shape=IMAGES.shape[1:]))
    return jax.jit(aim)(*network, IMAGES[-3:], 1)


def last(run):
    *_, (_, states) = run
    return jax.device_get(list(states))


def compute():
    key, keys, read = jax.random.key(0), list(jax.random.split(jax.random.key(1), 3)), []

    def decode(records):
        read.extend(records)
        return IMAGES[records]

    stream, target = Stream(decode, np.arange(23), IMAGES.shape[1:], ""), surrogate()
    results = {
        "training": last(TRAINER.run(keys[:1], IMAGES, LABELS)),
        "victims": last(TRAINER.run(keys, IMAGES, LABELS)),
        "streaming": last(TRAINER.run(keys[:1], stream, LABELS)),
        "read": len(read),
    }
    results["logits"] = training.predict(MODEL, results["training"][0].variables, IMAGES)

    # Plain Adam's first moment after one step is a tenth of the pixel gradient itself.
    batch = lambda *_: [target], IMAGES[:POISONS], LABELS[:POISONS]
    plain = dataclasses.replace(SEARCH, crafter=dataclasses.replace(SEARCH.crafter, plain=True))
    _, state = next(plain.run(key, *batch))
    results["crafting"] = jax.device_get((state.curves.loss[0, 0], state.craft.opt_state.mu))
    starts = [SEARCH.begin(key, batch[1], restart) for restart in range(2)]
    results["restarts"] = SEARCH.join(*last(SEARCH.run_restarts(key, *batch, starts)))

    recipe = training.Recipe(0.01, 10, epochs=1)
    angri = GeneratorTrainer(Attack(generators.AngriSmall(4)), IMAGES.shape, 4, recipe)
    context = ([target[:2]],)
    results["generator"] = last(loop.run(angri, [key], IMAGES, LABELS, None, Goal(0.1), context))
    return jax.device_get(results)


def programs(layout):
    """The jitted training and crafting steps, each with arguments for it."""
    key, teams = jax.random.key(0), layout.teams
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(TRAINER.init, key))
    states, keys, orders = (layout.deal([x] * teams) for x in (state, key, np.arange(23)))
    inputs = states, (keys, orders, [None]), layout.replicate((IMAGES, LABELS, ())), 10, 1
    yield loop.stepper(TRAINER, layout), inputs

    bases = np.resize(IMAGES, (layout.padded(POISONS), *IMAGES.shape[1:]))
    [restart] = layout.deal([(SEARCH.begin(key, bases), bases)] * teams, split=True)
    [ensemble] = layout.deal([[surrogate()]] * teams)
    shared = layout.replicate((key, LABELS[:POISONS]))
    yield SEARCH.stepper(layout, POISONS), ([(*restart, ensemble)], shared)


def exchanged(step, inputs):
    """The number of values in each collective of the compiled program."""
    pattern = r"= (.*?) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\("
    results = re.findall(pattern, step.lower(*inputs).compile().as_text())
    shapes = (re.findall(r"\[([\d,]*)\]", result) for result in results)
    return [sum(math.prod(map(int, filter(None, s.split(",")))) for s in each) for each in shapes]


def inspect():
    together, apart = list(programs(sharding.layout(1))), programs(sharding.layout(8))
    lowered = [
        jax.export.export(step, platforms=[platform])(*inputs)
        for step, inputs in together
        for platform in ("tpu", "cuda")
    ]
    return {
        "parameters": optax.tree.size(surrogate().params),
        "crafting": exchanged(*together[1]),
        "one training": exchanged(*together[0]),
        "victims": exchanged(*next(apart)),
        "lowered": [(x.platforms, x.nr_devices) for x in lowered],
    }


if __name__ == "__main__":
    if sys.argv[2:]:
        hosts.join(sys.argv[2], *map(int, sys.argv[3:]))
    with sharding.over(jax.devices()):
        results = compute() | ({"programs": inspect()} if jax.device_count() == 8 else {})
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))
