"""Times reading data, streaming it, and the `imagenet100` preset on a small set.

python benchmarks/loading.py --data-dir CIFAR10 --photos FOLDER [--only PART ...] [--json FILE]

FOLDER has a few dozen JPEGs of ImageNet's size. Links to them make the sets of class folders.
"""

import argparse
import functools
import itertools
import pickle
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import flax.linen as nn
import jax
import numpy as np

from benchmarks import processes
from benchmarks.features import Rows, timed
from gtdp_jax.data_pipelines import cifar10, imagenet, photos

CLASSES = ("n01440764", "n03793489", "n04285008", "n07930864")
FRAME = photos.Frame(imagenet.SIDE, imagenet.SIDE, 3, imagenet.margin(imagenet.SIDE))


class Idle(nn.Module):
    """A model that takes next to no time or memory, which leaves the data's."""

    num_classes: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        return nn.Dense(self.num_classes)(images.mean((1, 2)))


def class_folders(root: Path, files: Sequence[Path], count: int) -> Path:
    for split, size in ("train", count), ("val", 8):
        for number, file in zip(range(size), itertools.cycle(files)):
            link = root / split / CLASSES[number % len(CLASSES)] / f"{number}.JPEG"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.resolve())
    return root


def cifar(options: argparse.Namespace, scratch: Path) -> Rows:
    binary, python = cifar10.find(options.data_dir), scratch / "cifar-10-batches-py"
    assert binary is not None
    python.mkdir()
    for name in cifar10.BATCH_SHA1:
        table = np.fromfile(binary / name, np.uint8).reshape(10_000, -1)
        batch = {b"labels": table[:, 0].tolist(), b"data": table[:, 1:].copy()}
        (python / name.removesuffix(".bin")).write_bytes(pickle.dumps(batch, protocol=3))
    with tarfile.open(scratch / "cifar.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(binary, binary.name)
    for name, place in {"binary": binary, "python": python, "archive": archive.name}.items():
        yield timed(f"load cifar10/{name}", functools.partial(cifar10.load, Path(str(place))))


def decoding(options: argparse.Namespace, scratch: Path) -> Rows:
    files = photos.find(options.photos)
    work = [(file, None) for file in files]
    row = timed("decode to 224 pixels/one core", functools.partial(photos.decode, work, FRAME), 9)
    yield row | {"images_per_second": len(files) / row["seconds"]}
    for count in 1000, 10_000:
        some = list(itertools.islice(itertools.cycle(files), count))
        yield timed(
            f"decode a folder/{count}", functools.partial(photos.read_all, some, (32, 32)), 1
        )


def streaming(options: argparse.Namespace, scratch: Path) -> Rows:
    """As many steps on either set, since the allocator takes a dozen to settle."""
    flags, total = ["--task=train", "--preset=imagenet100", "--stream-above=0"], 12_800
    for count in total // 10, total:
        data = class_folders(scratch / str(count), photos.find(options.photos), count)
        own = ["--model=benchmarks.loading:Idle", "--data-dir", data, "--epochs", total // count]
        finished, results = processes.gtdp([*flags, *own], data / "run", data / "cache")
        yield {
            "name": f"stream/{count}",
            "images_per_second": total / results["seconds"]["training"],
            "peak_megabytes": finished.peak_megabytes,
        }


def trial(options: argparse.Namespace, scratch: Path) -> Rows:
    files, target = photos.find(options.photos), scratch / "target"
    data = class_folders(scratch / "data", files[4:], 32)
    target.mkdir()
    for file in files[:4]:
        (target / file.name).symlink_to(file.resolve())
    flags = ["--preset=imagenet100", "--data-dir", data, "--target", target, "--stream-above=0"]
    flags += ["--known-views=2", "--budget=0.125", "--epochs=1", "--batch-size=16", "--steps=6"]
    finished, results = processes.gtdp([*flags, "--victim-runs=1"], data / "run", data / "cache")
    yield {
        "name": "imagenet100 trial/32",
        "seconds": finished.seconds,
        "peak_megabytes": finished.peak_megabytes,
        "phases": results["seconds"],
    }


PARTS = {"cifar": cifar, "decoding": decoding, "streaming": streaming, "trial": trial}


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--data-dir", type=Path, required=True)
    flags.add_argument("--photos", type=Path, required=True)
    flags.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    flags.add_argument("--json", type=Path)
    options, rows = flags.parse_args(), []
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            for row in PARTS[name](options, Path(scratch)):
                print(row, flush=True)
                rows.append(row)
                processes.write_json(options.json, {"rows": rows})


if __name__ == "__main__":
    main()
