"""Batches from the host to the devices, for images that do not stay on them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gtdp_jax.data_pipelines.streams import Images, Stream
from gtdp_jax.sharding import Layout

_STEPS_AHEAD = 2


def batches(
    layout: Layout, images: Images, steps: Iterable[np.ndarray], size: int
) -> Iterator[list[jax.Array]]:
    """Each step's images, dealt to the teams and split within them, padded to hold `size`.

    A step is `[jobs, images]`, of indices. A host reads only the images of its own devices. A
    `Stream` is read ahead, on every core.
    """
    shape = (layout.teams,) * (layout.teams > 1) + (layout.padded(size),)
    sharding = layout.sharding(split=True)
    shares = sharding.addressable_devices_indices_map(shape) if sharding else {None: (slice(None),)}
    places = np.arange(np.prod(shape)).reshape(shape)
    places = np.stack([places[index] for index in shares.values()])

    def own(step: np.ndarray) -> np.ndarray:
        """`[dealt arrays, this host's devices, ...]`. Padding repeats images."""
        spare = (0, -len(step) % layout.teams), (0, shape[-1] - step.shape[1])
        return np.pad(step, spare, "edge").reshape(-1, np.prod(shape))[:, places]

    def assemble(parts: np.ndarray) -> jax.Array:
        if sharding is None:
            return jnp.asarray(parts[0])
        arrays = jax.device_put(list(parts), list(shares))
        return jax.make_array_from_single_device_arrays(shape + images.shape[1:], sharding, arrays)

    wanted = list(map(own, steps))
    for step in (
        _read_ahead(images, wanted) if isinstance(images, Stream) else (images[w] for w in wanted)
    ):
        yield list(map(assemble, step))


def _read_ahead(images: Stream, wanted: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    import grain
    import joblib

    threads, size = joblib.cpu_count(), wanted[0].size
    parts = min(size, threads)

    def read(job: int) -> np.ndarray:
        step, part = divmod(job, parts)
        return images.read(wanted[step].ravel()[part * size // parts : (part + 1) * size // parts])

    options = grain.ReadOptions(threads, max(threads, _STEPS_AHEAD * parts))
    decoded = iter(grain.MapDataset.range(len(wanted) * parts).map(read).to_iter_dataset(options))
    try:
        for step in wanted:
            flat = np.concatenate(list(itertools.islice(decoded, parts)))
            yield flat.reshape(step.shape + images.shape[1:])
    finally:
        decoded.close()
