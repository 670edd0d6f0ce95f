"""Files that hold an array of numbers: NumPy's, IDX and CSV."""

import io
import math
import os
import re
import zipfile
import zlib
from typing import NamedTuple

import numpy as np

from polypath_specs import InputError, read_bytes, read_rows
from polypath_specs.files import MAX_BYTES, FilePath

_IDX_TYPES = {8: ">u1", 9: ">i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_INPUT_NAMES = ("x_test", "test_images", "x", "inputs", "images", "data")
_LABEL_NAMES = ("y_test", "test_labels", "y", "labels", "label", "targets", "target", "class")
_ROW_NAMES = ("", "id", "index", "unnamed: 0")
_NUMBER = re.compile(r"[-+]?(\.?\d|nan$|inf(inity)?$)", re.IGNORECASE)


class Arrays(NamedTuple):
    values: np.ndarray
    labels: np.ndarray | None = None  # if the file says that it has some


def read_arrays(path: FilePath) -> Arrays:
    suffix = os.path.splitext(os.fspath(path).lower().removesuffix(".gz"))[1]
    if suffix in (".csv", ".tsv", ".txt"):
        return _read_table(path)
    data = read_bytes(path)
    try:
        if data.startswith(b"\x93NUMPY"):
            return Arrays(_npy(data))
        if data.startswith(b"PK") and suffix == ".npz":
            return _npz(data)
        if data[:2] == b"\0\0" and len(data) > 4 and data[2] in _IDX_TYPES:
            shape = np.frombuffer(data, ">u4", data[3], 4).tolist()
            return Arrays(_stored(data, 4 + 4 * data[3], np.dtype(_IDX_TYPES[data[2]]), shape))
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(path, str(error) or "the file is cut short") from None
    raise InputError(path, "expected .npy, .npz, .csv, IDX, an image or a folder of images")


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


def _npz(data: bytes) -> Arrays:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {m.filename.lower().removesuffix(".npy"): m for m in archive.infolist()}
        labels = next((name for name in _LABEL_NAMES if name in members), None)
        others = [name for name in members if name != labels]
        values = next((name for name in _INPUT_NAMES if name in members), None)
        if values is None and len(others) > 1:
            listed = ", ".join(members)
            raise ValueError(f"it holds the arrays {listed}; name the inputs x and the labels y")
        names = [name for name in (values or next(iter(others), None), labels) if name]
        if not names or sum(members[name].file_size for name in names) > MAX_BYTES:
            raise ValueError("it is larger than the limit of 2 GiB" if names else "it is empty")
        return Arrays(*(_npy(archive.read(members[name])) for name in names))


def _is_header(cells: list[str]) -> bool:
    """Names, or the column numbers that pandas writes in their place."""
    numbers = [cell for cell in cells if _NUMBER.match(cell)]
    return not numbers or (len(numbers) > 3 and numbers == list(map(str, range(len(numbers)))))


def _read_table(path: FilePath) -> Arrays:
    header: list[str] = []
    rows: list[np.ndarray] = []
    for line, cells in read_rows(path):
        while not cells[-1]:
            cells.pop()
        if len(cells) == 1:  # NumPy separates by spaces, and some spreadsheets by semicolons
            cells = re.split(r" *[;\t] *| +", cells[0].rstrip(";"))
        if not rows and _is_header(cells):
            if not set(header) & set(_LABEL_NAMES[3:]):  # else this is a row of units
                header = [cell.lower() for cell in cells]
            continue
        if rows and len(cells) != len(rows[0]):
            raise InputError(
                path, f"{len(cells)} values, but earlier rows have {len(rows[0])}", line
            )
        if len(header) == len(cells):
            cells = ["0" if n in _ROW_NAMES else c for n, c in zip(header, cells, strict=True)]
        try:
            rows.append(np.array(cells, float))
        except ValueError as error:
            raise InputError(path, f"{error}; expected numbers such as 0.5", line) from None
        if not np.isfinite(rows[-1]).all():
            raise InputError(path, "a value is NaN or infinite", line)
    if not rows:
        raise InputError(path, "it holds no row of numbers")
    table = np.array(rows)
    if len(header) != table.shape[1]:
        return Arrays(table)
    column = next((header.index(name) for name in _LABEL_NAMES[3:] if name in header), None)
    kept = [i for i, name in enumerate(header) if i != column and name not in _ROW_NAMES]
    return Arrays(table[:, kept], None if column is None else table[:, column])
