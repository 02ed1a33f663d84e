"""Reads the data in a pickle without running code from it.

Whatever a pickle names is replaced by an inert record of the call. Plain values pass through, and
NumPy's arrays and scalars are rebuilt from their bytes. So are Pillow's images and PyTorch's
tensors, as arrays.
"""

import io
import pickle
import pickletools
import re
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from .dataset import DataError

MAX_BYTES = 4 * 10**9

_ALLOWED = re.compile(
    r"numpy(\._?core\.(multiarray|numeric))?\.(_reconstruct|_frombuffer|scalar|ndarray|dtype)"
    r"|_codecs\.encode|PIL\.\w+\.(Image|\w+ImageFile)"
    r"|torch\._utils\._rebuild_tensor_v2|torch\.storage\._load_from_bytes|collections\.OrderedDict"
)
_STORAGES = {
    "FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2", "ByteStorage": "u1",
    "IntStorage": "<i4", "LongStorage": "<i8",
}  # fmt: skip


class _Call:
    name: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any):
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Call]:
        if not _ALLOWED.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return type(name, (_Call,), {"name": name})


def load(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DataError(
                f"{path} is over {MAX_BYTES / 1e9:.0f} GB. Check that it is the right file."
            )
        return loads(path.read_bytes(), path)
    except OSError as error:
        raise DataError(f"cannot read {path} ({error.strerror}). Check the path.") from error


def loads(content: bytes, name: object) -> Any:
    """Strings that Python 2 wrote come back as bytes. `name` is for the error message."""
    try:
        return _rebuild(_Reader(io.BytesIO(content), encoding="bytes").load(), {})
    except Exception as error:  # A damaged pickle can raise anything.
        cause = str(error) or type(error).__name__
        raise DataError(f"cannot read {name} as plain data ({cause}). Replace it.") from error


def _rebuild(value: Any, done: dict[int, Any]) -> Any:
    if id(value) not in done:  # A pickle may name one list a million times.
        done[id(value)] = _rebuild_one(value, done)
    return done[id(value)]


def _rebuild_one(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_rebuild(item, done) for item in value)
    if isinstance(value, dict):
        return {_rebuild(key, done): _rebuild(item, done) for key, item in value.items()}
    if not isinstance(value, _Call):
        return value
    match value.name, _rebuild(value.arguments, done), _rebuild(value.state, done):
        case "encode", (str(text), _), _:
            return text.encode("latin-1")
        case "dtype", (code, *_), (_, order, *_):
            dtype = np.dtype(code).newbyteorder(order)
            if dtype.kind in "biuf":
                return dtype
        case "scalar", (np.dtype() as dtype, data), _:
            return np.frombuffer(data, dtype).item()
        case "_frombuffer", (data, np.dtype() as dtype, shape, order), _:
            return np.frombuffer(data, dtype).reshape(shape, order=order)
        case "_reconstruct", _, (_, shape, np.dtype() as dtype, fortran, data):
            return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
        case "OrderedDict", (), None:  # A tensor's hooks, of which there are none.
            return {}
        case "_load_from_bytes", (bytes(content),), _:
            return _storage(content)
        case "_rebuild_tensor_v2", (np.ndarray() as storage, int(offset), shape, strides, *_), _:
            return _tensor(storage, offset, shape, strides)
        case _, (), [_, "RGB" | "L", (width, height), _, bytes(data), *_]:
            return np.frombuffer(data, np.uint8).reshape(height, width, -1)
    raise pickle.UnpicklingError("it holds objects other than numbers and RGB or grey images")


def _storage(content: bytes) -> np.ndarray:
    """A tensor's values as PyTorch pickles them: five small pickles, a count, and the bytes.

    The pickles are only scanned, for where they end and for the name of the values' type.
    """
    stream = io.BytesIO(content)
    words = [str(word) for _ in range(5) for _, word, _ in pickletools.genops(stream)]
    [dtype] = {code for name, code in _STORAGES.items() for w in words if w.endswith(name)}
    return np.frombuffer(content, dtype, offset=stream.tell() + 8)


def _tensor(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray:
    size = storage.itemsize
    # NumPy checks that the strides stay within the buffer.
    tensor = np.ndarray(shape, storage.dtype, storage, offset * size, [n * size for n in strides])
    if tensor.size > storage.size:
        raise pickle.UnpicklingError("a tensor is larger than its values")
    return tensor
