"""Times the features that have no PyTorch twin, each on a small and a large input.

python benchmarks/features.py --data-dir CIFAR10 [--json FILE]
"""

import argparse
import functools
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import jax
import numpy as np
import optax
from PIL import Image

import gtdp_jax
from benchmarks import processes
from gtdp_jax import backend, models, training
from gtdp_jax.data_pipelines import cifar10, photos, shapes
from gtdp_jax.defenses.epic import keep_grouped
from gtdp_jax.poisoning.crafting import Crafter, Surrogate

Rows = Iterator[dict[str, Any]]


def timed(name: str, fn: Callable[[], Any], repeats: int = 3) -> dict[str, Any]:
    """The median, after a first call that may compile."""
    seconds = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        jax.block_until_ready(fn())
        seconds.append(time.perf_counter() - began)
    return {"name": name, "seconds": statistics.median(seconds[1:]), "first_call": seconds[0]}


def network(body: Any) -> tuple[Any, Any]:
    model = models.Classifier(body)
    variables = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    return training.as_function(model, variables)


def crafting_memory(images: np.ndarray) -> Rows:
    """XLA's account of a ResNet-18 step's working memory, and chunked against unchunked."""
    key, (apply_fn, params) = jax.random.key(0), network(models.ResNet18())
    surrogates = [Surrogate(apply_fn, params, params)]
    for count, chunk_size in (500, 125), (5000, 125), (500, None), (5000, None):
        slope = backend.jit(Crafter(chunk_size=chunk_size).pixel_gradient)
        poisons = training.to_float(images[:count])
        compiled = slope.lower(key, surrogates, poisons, 3).compile()
        megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
        yield {
            "name": f"crafting memory/{count} poisons/chunk {chunk_size}",
            "megabytes": megabytes,
        }

    apply_fn, params = network(models.SmallNet())  # Small, so that 5,000 fit unchunked.
    surrogates = [Surrogate(apply_fn, params, params)]
    for count in 500, 5000:
        poisons = training.to_float(images[:count])
        chunked, whole = (
            backend.jit(Crafter(chunk_size=size).pixel_gradient)(key, surrogates, poisons, 3)[0]
            for size in (125, None)
        )
        error = float(np.linalg.norm(chunked - whole) / np.linalg.norm(whole))
        yield {"name": f"chunked against unchunked/{count} poisons", "relative_error": error}


def epic_round() -> Rows:
    """On logits spread as a trained model's are: most are sure and right, and a few are not."""
    for count in 5000, 50_000:
        rng, labels = np.random.default_rng(0), np.arange(count) % 10
        logits = rng.normal(0, 2, (count, 10)) + rng.normal(9, 3, (count, 1)) * np.eye(10)[labels]
        one_round = functools.partial(keep_grouped, logits, labels, 0.3)
        row = timed(f"EPIc round/{count}", one_round, 1)
        tracemalloc.start()
        one_round()
        yield row | {"megabytes": tracemalloc.get_traced_memory()[1] / 1e6}
        tracemalloc.stop()


def library(images: np.ndarray) -> Rows:
    for size in 500, 10_000:
        yield timed(f"render shapes/{size}", functools.partial(shapes.load, size, 1), 1)
    apply_fn, params = network(models.SmallNet())
    functions = {
        "mean_gradient": functools.partial(gtdp_jax.mean_gradient, chunk_size=128),
        "per-sample norms": functools.partial(
            gtdp_jax.reduce_per_sample_gradients, optax.tree.norm, chunk_size=32, stack=True
        ),
    }
    for name, fn in functions.items():
        for count in 100, 2000:
            inputs = apply_fn, params, training.to_float(images[:count]), 3
            yield timed(f"{name}/{count}", functools.partial(backend.jit(fn), *inputs))


def command_line(images: np.ndarray, scratch: Path) -> Rows:
    def run(*flags: object) -> Callable[[], Any]:
        common = [processes.ROOT / "run.py", "--cache-dir", scratch / "cache"]
        return lambda: processes.python([*common, *flags])

    yield timed("--help", run("--help"))
    train = run("--task=train", "--workdir", scratch / "model")
    yield timed("train (first call), then reopen", train, 1)
    for count in 10, 2000:
        folder = scratch / f"{count} photos"
        folder.mkdir()
        for number, image in enumerate(images[:count]):
            Image.fromarray(image).resize((640, 480)).save(folder / f"{number}.jpg")
        decode = functools.partial(photos.read_all, photos.find(folder), (32, 32))
        yield timed(f"decode 640x480 JPEGs/{count}", decode, 1)
        predict = run("--task=predict", "--checkpoint", scratch / "model", "--images", folder)
        yield timed(f"predict/{count}", predict, 1)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--data-dir", type=Path, required=True)
    flags.add_argument("--json", type=Path)
    options = flags.parse_args()
    backend.reuse_cpu_memory()
    images, rows = cifar10.load(options.data_dir).test.images, []
    with tempfile.TemporaryDirectory() as scratch:
        for part in (
            command_line(images, Path(scratch)),
            library(images),
            epic_round(),
            crafting_memory(images),
        ):
            for row in part:
                print(row, flush=True)
                rows.append(row)
                processes.write_json(options.json, {"rows": rows})


if __name__ == "__main__":
    main()
