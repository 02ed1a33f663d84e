"""Images that stay in their files until they are asked for."""

import dataclasses
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, overload

import numpy as np

# Sets of more pixels than this are streamed. Smaller ones are kept whole on every device.
RESIDENT_BYTES = 2 * 10**9


@dataclass(frozen=True, eq=False)
class Stream:
    """Stands in for a uint8 array of images. A slice is a `Stream`; other indices give pixels.

    Attributes:
        decode: `records -> images`, on the calling thread. Several threads may call it at once.
        records: for each image, the number that `decode` knows it by.
        source: a fingerprint of what the records hold, made without decoding them all.
    """

    decode: Callable[[np.ndarray], np.ndarray]
    records: np.ndarray
    image_shape: tuple[int, ...]
    source: str

    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.image_shape

    def __len__(self) -> int:
        return len(self.records)

    @overload
    def __getitem__(self, index: slice) -> Self: ...
    @overload
    def __getitem__(self, index: int | np.ndarray | list[int]) -> np.ndarray: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return dataclasses.replace(self, records=self.records[index])
        return self.read(index)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.read(slice(None))

    def read(self, index: Any) -> np.ndarray:
        records = self.records[index]
        distinct, places = np.unique(records, return_inverse=True)
        return self.decode(distinct)[places.reshape(np.shape(records))]

    def substituted(self, indices: np.ndarray, images: np.ndarray) -> Self:
        """With these images, exactly as they are, in place of those at `indices`."""
        places = {record: n for n, record in enumerate(self.records[indices].tolist())}

        def decode(records: np.ndarray) -> np.ndarray:
            result = self.decode(records)
            for number, record in enumerate(records.tolist()):
                if record in places:
                    result[number] = images[places[record]]
            return result

        content = self.source.encode() + self.records[indices].tobytes() + images.tobytes()
        return dataclasses.replace(self, decode=decode, source=hashlib.sha256(content).hexdigest())

    def mapped(self, transform: Callable[[np.ndarray], np.ndarray]) -> Self:
        """With `transform` applied to each image, whenever it is read."""

        def decode(records: np.ndarray) -> np.ndarray:
            return np.concatenate([transform(image[None]) for image in self.decode(records)])

        return dataclasses.replace(self, decode=decode)


Images = np.ndarray | Stream
