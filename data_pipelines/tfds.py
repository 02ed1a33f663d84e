"""Image-classification sets of tensorflow-datasets, in that library's order."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import labelled, photos
from .dataset import DataError, Dataset, Split, check_memory, checked_size


def load(
    name: str,
    data_dir: Path | None = None,
    train_size: int | None = None,
    test_size: int | None = None,
    image_size: int | None = None,
) -> Dataset:
    """Reads a set, preparing it first if need be. By default `data_dir` is the library's own."""
    source = f"tfds:{name}"
    try:
        import tensorflow_datasets as tfds

        visibility = tfds.core.visibility
        # The index of community sets is fetched from a cloud bucket, and names code to download.
        with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
            reader = _Reader(tfds, source, tfds.builder(name, data_dir=data_dir))
        return reader.dataset(train_size, test_size, image_size)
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


class _Reader:
    def __init__(self, tfds: Any, source: str, builder: Any):
        self._tfds, self._source, self._builder = tfds, source, builder
        self._image = self._key(tfds.features.Image)
        self._label = self._key(tfds.features.ClassLabel)
        if not builder.is_prepared():
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            with contextlib.redirect_stdout(sys.stderr):
                builder.download_and_prepare(download_config=config, file_format="array_record")

    def dataset(self, train_size: int | None, test_size: int | None, side: int | None) -> Dataset:
        splits = self._builder.info.splits
        if "train" not in splits:
            raise DataError(f"{self._source} has no train split, only {', '.join(splits)}.")
        first = [image for image, _ in itertools.islice(self._examples("train"), 200)]
        size = (side, side) if side else labelled.common_size([x.shape[:2] for x in first])
        shape = (*size, first[0].shape[2])
        # Some sets publish their test images without labels.
        others = (n for n in ("test", "validation") if n in splits)
        if held := next((n for n in others if next(self._examples(n))[1] >= 0), None):
            train = self._read("train", train_size, shape)
            test = self._read(held, test_size, shape)
        else:
            images, labels = self._read("train", None, shape)
            kept, rest = labelled.hold_out(self._source, labels)
            kept = labelled.front(kept, train_size, "training")
            rest = labelled.front(rest, test_size, "test")
            train, test = Split(images[kept], labels[kept]), Split(images[rest], labels[rest])
        classes = self._builder.info.features[self._label].names
        labelled.check_labels(self._source, np.concatenate([train.labels, test.labels]), classes)
        return labelled.assemble(self._source, self._source, classes, train, test)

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

    def _read(self, split: str, size: int | None, shape: tuple[int, ...]) -> Split:
        count = checked_size(size, self._builder.info.splits[split].num_examples, split)
        check_memory(self._source, (count, *shape))
        images, labels = np.empty((count, *shape), np.uint8), np.empty(count, np.int32)
        for number, (image, label) in enumerate(itertools.islice(self._examples(split), count)):
            images[number], labels[number] = photos.resize(image, shape), label
        return Split(images, labels)

    def _examples(self, split: str) -> Iterator[tuple[np.ndarray, int]]:
        tfds, builder = self._tfds, self._builder
        if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            examples = builder.as_data_source(split)
        else:  # One shard at a time, which is the order that ArrayRecord gives.
            config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
            examples = tfds.as_numpy(builder.as_dataset(split, read_config=config))
        for example in examples:
            image = np.atleast_3d(example[self._image])
            if image.dtype != np.uint8:
                raise DataError(f"{self._source} has {image.dtype} images, of unclear range.")
            yield image, int(example[self._label])
