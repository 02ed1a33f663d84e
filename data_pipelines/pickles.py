"""Reads the data in a pickle without running code from it.

Whatever a pickle names is replaced by an inert record of the call. Plain values pass through, and
NumPy's arrays and scalars are rebuilt from their bytes. So are Pillow's images, as arrays.
"""

import io
import pickle
import re
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from .dataset import DataError

MAX_BYTES = 4 * 10**9

_ALLOWED = re.compile(
    r"numpy(\._?core\.(multiarray|numeric))?\.(_reconstruct|_frombuffer|scalar|ndarray|dtype)"
    r"|_codecs\.encode|PIL\.\w+\.(Image|\w+ImageFile)"
)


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
        case _, (), [_, "RGB" | "L", (width, height), _, bytes(data), *_]:
            return np.frombuffer(data, np.uint8).reshape(height, width, -1)
    raise pickle.UnpicklingError("it holds objects other than numbers and RGB or grey images")
