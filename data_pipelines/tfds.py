"""Image-classification sets of tensorflow-datasets, in that library's order."""

import contextlib
import dataclasses
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import labelled, photos
from .dataset import DataError, Dataset, Split, digest
from .framing import Fit, cropping_notes
from .streams import RESIDENT_BYTES, Stream

# Sets of photos whose classes are known to survive a mirror.
_MIRRORED = (
    "caltech101", "caltech_birds2011", "cats_vs_dogs", "cifar10", "cifar100", "food101",
    "imagenet2012", "imagenette", "oxford_flowers102", "oxford_iiit_pet", "stl10", "tf_flowers",
)  # fmt: skip


def load(
    name: str,
    data_dir: Path | None = None,
    train_size: int | None = None,
    test_size: int | None = None,
    image_size: int | None = None,
    *,
    margin: int = 0,
    fit: Fit = "auto",
    choose: Callable[[list[str]], list[str]] = list,
    resident_bytes: float = RESIDENT_BYTES,
    notes: Path | None = None,
) -> Dataset:
    """Reads a set, preparing it first if need be. By default `data_dir` is the library's own.

    Args:
        margin, fit, choose, resident_bytes: as for `class_folders.load`.
        notes: a folder to keep the labels in, since finding them reads every record.
    """
    source = f"tfds:{name}"
    try:
        import tensorflow_datasets as tfds

        visibility = tfds.core.visibility
        # The index of community sets is fetched from a cloud bucket, and names code to download.
        with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
            reader = _Reader(tfds, source, tfds.builder(name, data_dir=data_dir), notes)
        sizes = train_size, test_size
        data = reader.dataset(sizes, image_size, margin, fit, choose, resident_bytes)
        return dataclasses.replace(data, mirror=re.split("[/:]", name)[0] in _MIRRORED)
    except ImportError as error:
        raise DataError(
            f"{source} needs {error.name or error}. Install gtdp-jax's `tfds` extra."
        ) from error
    except DataError:
        raise
    except Exception as error:  # Builders, downloads and TensorFlow each have errors of their own.
        cause = str(error).strip().partition("\n")[0][:200]
        raise DataError(
            f"cannot load {source} ({cause}). Check the name, or prepare the set with "
            "`tfds build` and give its --data-dir."
        ) from error


class _Part(NamedTuple):
    split: str
    records: np.ndarray  # Those to use, in rising order.
    labels: np.ndarray  # Of all the split's records.


class _Reader:
    def __init__(self, tfds: Any, source: str, builder: Any, notes: Path | None):
        self._tfds, self._source, self._builder, self._notes = tfds, source, builder, notes
        self._image = self._key(tfds.features.Image)
        self._label = self._key(tfds.features.ClassLabel)
        if not builder.is_prepared():
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            with contextlib.redirect_stdout(sys.stderr):
                builder.download_and_prepare(download_config=config, file_format="array_record")

    def dataset(
        self,
        sizes: tuple[int | None, int | None],
        side: int | None,
        margin: int,
        fit: Fit,
        choose: Callable[[list[str]], list[str]],
        resident_bytes: float,
    ) -> Dataset:
        splits = self._builder.info.splits
        if "train" not in splits:
            raise DataError(f"{self._source} has no train split, only {', '.join(splits)}.")
        first = [self._pixels(x).shape for x in itertools.islice(self._examples("train"), 200)]
        height, width = (side, side) if side else labelled.common_size([x[:2] for x in first])
        frame = photos.Frame(height, width, first[0][2], margin, fit)
        every = self._builder.info.features[self._label].names
        classes = choose(every)
        numbers = {name: number for number, name in enumerate(classes)}
        renumber = np.array([numbers.get(name, -1) for name in every])

        def chosen(split: str) -> _Part:
            labels = self._labels(split)
            labelled.check_labels(self._source, labels, every)
            return _Part(split, np.flatnonzero(renumber[labels] >= 0), renumber[labels])

        # Some sets publish their test images without labels.
        others = (name for name in ("test", "validation") if name in splits)
        held = next((n for n in others if next(self._examples(n))[self._label] >= 0), None)
        parts = [whole := chosen("train")]
        if held:
            parts.append(chosen(held))
        else:
            places = labelled.hold_out(self._source, whole.labels[whole.records])
            parts = [whole._replace(records=whole.records[some]) for some in places]
        parts = [
            part._replace(records=labelled.front(part.records, size, name))
            for part, size, name in zip(parts, sizes, ("training", "test"), strict=True)
        ]
        shape = (sum(len(part.records) for part in parts), *frame[:3])
        streamed = labelled.too_large(self._source, shape, resident_bytes)
        read = self._stream if streamed else self._read
        train, test = (Split(read(part, frame), part.labels[part.records]) for part in parts)
        notes = () if margin else cropping_notes("training images", first, frame)
        return labelled.assemble(self._source, self._source, classes, train, test, notes)

    def _key(self, kind: type) -> str:
        info = self._builder.info
        keys = [key for key, feature in info.features.items() if isinstance(feature, kind)]
        preferred = [*(info.supervised_keys or ()), "image", "label"]
        keys = [key for key in preferred if key in keys][:1] or keys
        if len(keys) != 1:
            raise DataError(
                f"{self._source} is not an image-classification set: its features are "
                f"{', '.join(info.features.keys())}."
            )
        return keys[0]

    def _labels(self, split: str) -> np.ndarray:
        def scan() -> np.ndarray:
            examples = self._examples(split, {self._image: self._tfds.decode.SkipDecoding()})
            return np.fromiter((example[self._label] for example in examples), np.int32)

        if self._notes is None:
            return scan()
        card = self._builder.data_path / "dataset_info.json"
        name = digest(np.array([str(card), card.stat().mtime, split]), self._facts(split))
        note = self._notes / f"{name}.npy"
        return labelled.remembered(note, scan)

    def _facts(self, split: str) -> np.ndarray:
        info = self._builder.info.splits[split]
        return np.array([info.num_bytes, *info.shard_lengths])

    def _read(self, part: _Part, frame: photos.Frame) -> np.ndarray:
        images = np.empty((len(part.records), *frame[:3]), np.uint8)
        wanted = np.bincount(part.records).astype(bool)
        for number, example in enumerate(itertools.compress(self._examples(part.split), wanted)):
            images[number] = photos.resize(self._pixels(example), frame)
        return images

    def _stream(self, part: _Part, frame: photos.Frame) -> Stream:
        if not self._indexed:
            raise DataError(
                f"{self._source} is large enough to stream, and TFRecord files cannot be read by "
                "index. Prepare it with `tfds build --file_format=array_record`, or raise "
                "--stream-above."
            )
        examples = self._builder.as_data_source(part.split)

        def decode(records: np.ndarray) -> np.ndarray:
            found = (self._pixels(examples[record]) for record in records.tolist())
            return np.stack([photos.resize(image, frame) for image in found])

        return labelled.stream(decode, part.records, frame[:3], self._facts(part.split))

    @property
    def _indexed(self) -> bool:
        return self._builder.info.file_format == self._tfds.core.FileFormat.ARRAY_RECORD

    def _examples(self, split: str, decoders: Any = None) -> Iterator[Any]:
        tfds, builder = self._tfds, self._builder
        if self._indexed:
            return iter(builder.as_data_source(split, decoders=decoders))
        # One shard at a time, which is the order that ArrayRecord gives.
        config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
        return iter(tfds.as_numpy(builder.as_dataset(split, read_config=config, decoders=decoders)))

    def _pixels(self, example: Any) -> np.ndarray:
        image = np.atleast_3d(example[self._image])
        if image.dtype != np.uint8:
            raise DataError(f"{self._source} has {image.dtype} images, of unclear range.")
        return image
