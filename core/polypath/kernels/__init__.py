"""Where arrays live.

All numerical code is written once, against NumPy's namespace. An array on a device takes over those
calls through NumPy's dispatch protocols, so results stay where their operands are. New arrays go
there with `like=`, and `np.asarray` brings one back. PyTorch is imported only for a device.
"""

import re
from typing import Any

import numpy as np

from polypath.extras import require_extra
from polypath_specs import InputError

__all__ = ["breadth", "by_columns", "constant", "on_device"]

HOST = "cpu"


def on_device(array: Any) -> bool:
    return type(array) is not np.ndarray and hasattr(array, "tensor")


def check_device(device: str) -> None:
    """Of the name alone. "torch" is PyTorch's CPU tensors, for testing the path without a GPU."""
    if not re.fullmatch(r"cpu|torch|cuda(:\d{1,3})?", device):
        raise InputError("device", f"expected cpu, cuda or cuda:N, not {device!r}")


def open_device(device: str) -> None:
    """Start it, or say why it cannot be used."""
    check_device(device)
    if device != HOST:
        require_extra("gpu", "torch")
        from polypath.kernels import device as backend

        backend.start(device)


def put(array: np.ndarray, device: str) -> np.ndarray:
    if device == HOST or on_device(array):
        return array
    from polypath.kernels import device as backend

    return backend.put(array, device)


def free_memory(device: str) -> int | None:
    """In bytes. None where the arrays are in the host's memory."""
    if not device.startswith("cuda"):
        return None
    from polypath.kernels import device as backend

    return backend.free_memory(device)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def constant(array: np.ndarray, like: Any) -> np.ndarray:
    """An array that never changes, where `like` is. It is copied there only once."""
    return array if type(like) is np.ndarray or not on_device(like) else like.keeping(array)


def breadth(like: Any) -> int:
    """How many times larger than for a CPU's cache a piece of work should be."""
    return 1024 if on_device(like) else 1


def by_columns(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """With rows innermost, so that one node's part of many side by side is contiguous.

    A device keeps to one layout instead.
    """
    return array.astype(dtype or array.dtype, "F" if array.ndim == 2 else "C", copy=False)


def _is_by_columns(array: np.ndarray) -> bool:
    return array.ndim == 2 and not array.flags.c_contiguous and array.flags.f_contiguous


def take_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`array[..., rows, :]` in the layout of `array`."""
    return array.T.take(rows, 1).T if _is_by_columns(array) else array.take(rows, -2)


def take_columns(array: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`array[..., columns]` in the layout of `array`."""
    return array.T.take(columns, 0).T if _is_by_columns(array) else array.take(columns, -1)
