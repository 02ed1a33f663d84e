"""Independent random streams from one --seed.

In G-TDP none depends on the model or the loss, so comparisons between those are paired. A victim
and its control share a stream; a surrogate never shares one with either.
"""

import functools
import zlib

import jax
import numpy as np

Stream = tuple[int, ...]

ADVERSARIAL_CLASS, BASES, CRAFTING, OBJECT, GENERATOR = (0,), (1,), (2,), (5,), (6,)
CURVATURE = (8,)


def victim(number: int) -> Stream:
    return 3, number


def surrogate(member: int, restart: int = 0, retraining: int = 0) -> Stream:
    return 4, member, restart, retraining


def classifier(name: str) -> Stream:
    """A generator's opponent. Models that began alike, such as M1 and M4, would transfer more."""
    return 7, zlib.crc32(name.encode(errors="replace"))


def key(seed: int, stream: Stream) -> jax.Array:
    return functools.reduce(jax.random.fold_in, stream, jax.random.key(seed))


def rng(seed: int, stream: Stream) -> np.random.Generator:
    return np.random.default_rng([seed, *stream])
