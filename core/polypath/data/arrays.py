"""Binary files of arrays: NumPy's `.npy` and `.npz`, and IDX."""

import contextlib
import io
import math
import zipfile
import zlib
from collections.abc import Iterator

import numpy as np

from polypath_specs import InputError
from polypath_specs.files import MAX_BYTES, FilePath

_IDX_TYPES = {8: ">u1", 9: ">i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def is_archive(data: bytes) -> bool:
    return data.startswith(b"PK")


def is_array(data: bytes) -> bool:
    is_idx = data[:2] == b"\0\0" and len(data) > 4 and data[2] in _IDX_TYPES
    return is_idx or data.startswith(b"\x93NUMPY")


def read_array(path: FilePath, data: bytes) -> np.ndarray:
    """From the content of an `.npy` or IDX file, whose memory it shares."""
    with _blaming(path):
        if data.startswith(b"\x93NUMPY"):
            return _npy(data)
        shape = np.frombuffer(data, ">u4", data[3], 4).tolist()
        return _stored(data, 4 + 4 * data[3], np.dtype(_IDX_TYPES[data[2]]), shape)


class Archive:
    """An `.npz` file. Only the arrays that are asked for are unpacked."""

    def __init__(self, path: FilePath, data: bytes) -> None:
        self.path = path
        with _blaming(path):
            self._file = zipfile.ZipFile(io.BytesIO(data))
        members = self._file.infolist()
        if not members or not all(member.filename.endswith(".npy") for member in members):
            raise InputError(path, "it is a zip file, but not of NumPy arrays; unpack or export it")
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        self.names = list(self._members)

    def refusal(self, fix: str) -> InputError:
        return InputError(self.path, f"it holds the arrays {', '.join(self.names)}; {fix}")

    def read(self, name: str) -> np.ndarray:
        if name not in self._members:
            raise self.refusal(f"none is called {name}")
        with _blaming(f"{self.path}:{name}"):
            if self._members[name].file_size > MAX_BYTES:
                raise ValueError("it is larger than the limit of 2 GiB")
            return _npy(self._file.read(self._members[name]))


@contextlib.contextmanager
def _blaming(path: FilePath) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(path, str(error) or "the file is cut short") from None


def _stored(data: bytes, start: int, dtype: np.dtype, shape: list[int]) -> np.ndarray:
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds {dtype.name}, where numbers are expected")
    if len(data) - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(data) - start:,} bytes do not fit the shape {shape} in its header")
    values = np.frombuffer(data, dtype, offset=start).reshape(shape)
    return values.astype(dtype.newbyteorder("="), copy=False)


def _npy(data: bytes) -> np.ndarray:
    """`np.load` would first allocate whatever the header asks for."""
    file, format_ = io.BytesIO(data), np.lib.format
    is_first = format_.read_magic(file) == (1, 0)
    read = format_.read_array_header_1_0 if is_first else format_.read_array_header_2_0
    try:
        shape, by_columns, dtype = read(file)
    except Exception:  # it is parsed as Python, which fails in many ways
        raise ValueError("its header is damaged") from None
    values = _stored(data, file.tell(), dtype, list(shape[::-1] if by_columns else shape))
    return values.T if by_columns else values
