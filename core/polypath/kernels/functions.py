"""The NumPy functions that the walkers use, on tensors. One that declines runs on the host."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from polypath.kernels.tensor import FUNCTIONS, TORCH_TYPES, DeviceArray, to_tensor

Place: TypeAlias = torch.device


def _as(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(implementation: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


@_as(np.result_type)
def _result_type(_: Place | None, *values: Any) -> np.dtype:
    return np.result_type(*(v.dtype if isinstance(v, DeviceArray) else v for v in values))


def _alike(place: Place, values: Sequence[Any]) -> list[torch.Tensor]:
    values = [np.asarray(v) if isinstance(v, list | tuple) else v for v in values]
    return [to_tensor(value, place, _result_type(None, *values)) for value in values]


@_as(np.full)
def _full(place: Place, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    torch_type = TORCH_TYPES[np.dtype(dtype or np.result_type(fill_value))]
    return torch.full(np.atleast_1d(shape).tolist(), fill_value, dtype=torch_type, device=place)


@_as(np.full_like)
def _full_like(place: Place, a: Any, fill_value: Any, dtype: Any = None) -> Any:
    return torch.full_like(a.tensor, fill_value, dtype=TORCH_TYPES[np.dtype(dtype or a.dtype)])


@_as(np.empty)
def _empty(place: Place, shape: Any, dtype: Any = float, order: str = "C") -> Any:
    torch_type = TORCH_TYPES[np.dtype(dtype)]
    return torch.empty(np.atleast_1d(shape).tolist(), dtype=torch_type, device=place)


@_as(np.concatenate)
def _concatenate(place: Place, arrays: Sequence[Any], axis: int | None = 0) -> Any:
    tensors = _alike(place, arrays)
    return torch.cat([t.reshape(-1) for t in tensors] if axis is None else tensors, axis or 0)


def _reduce(
    function: Callable[..., Any],
    place: Place,
    a: Any,
    axis: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
) -> Any:
    tensor = to_tensor(a, place)
    if not tensor.numel():
        return NotImplemented
    if function in (torch.argmax, torch.argmin):
        return function(tensor.byte() if tensor.dtype == torch.bool else tensor, axis, keepdims)
    result = function(tensor, tuple(range(tensor.ndim)) if axis is None else axis, keepdims)
    if initial is None:
        return result
    return result.clamp_min(initial) if function is torch.amax else result.clamp_max(initial)


@_as(np.einsum)
def _einsum(place: Place, formula: str, *operands: Any) -> Any:
    tensors = _alike(place, operands)
    if formula == "...n,...n->...":  # as a batch of tiny products this would be far slower
        return (tensors[0] * tensors[1]).sum(-1)
    return torch.einsum(formula, *tensors)


@_as(np.take)
def _take(place: Place, a: Any, indices: Any, axis: int | None = None, mode: str = "raise") -> Any:
    """Callers give the mode "clip" only to skip a check."""
    if axis is None:
        return NotImplemented
    key = (slice(None),) * (axis % a.ndim) + (to_tensor(indices, place),)
    return to_tensor(a, place)[key]


@_as(np.take_along_axis)
def _take_along_axis(place: Place, a: Any, indices: Any, axis: int) -> Any:
    return torch.take_along_dim(to_tensor(a, place), to_tensor(indices, place, int), axis)


@_as(np.put_along_axis)
def _put_along_axis(place: Place, a: Any, indices: Any, values: Any, axis: int) -> None:
    index = to_tensor(indices, place, int)
    a.tensor.scatter_(axis, index, to_tensor(values, place, a.dtype).expand(index.shape))


@_as(np.copyto)
def _copyto(place: Place, target: Any, source: Any, where: Any = True) -> None:
    target[...] = np.where(where, source, target)


@_as(np.repeat)
def _repeat(place: Place, a: Any, repeats: Any, axis: int | None = None) -> Any:
    return (
        a.tensor.repeat_interleave(int(repeats), axis)
        if isinstance(repeats, int | np.integer)
        else NotImplemented
    )


@_as(np.argsort)
def _argsort(place: Place, a: Any, axis: int = -1, kind: str | None = None) -> Any:
    return torch.argsort(a.tensor, dim=axis, stable=True)


@_as(np.argpartition)
def _argpartition(place: Place, a: Any, kth: int, axis: int = -1) -> Any:
    return _argsort(place, a, axis)


@_as(np.nan_to_num)
def _nan_to_num(place: Place, a: Any, *, nan: float = 0.0, **ends: float) -> Any:
    return torch.nan_to_num(a.tensor, nan, **ends)


@_as(np.split)
def _split(place: Place, a: Any, parts: Any, axis: int = 0) -> Any:
    is_even = isinstance(parts, int)
    return list(torch.tensor_split(a.tensor, parts, axis)) if is_even else NotImplemented


@_as(np.clip)
def _clip(place: Place, a: Any, lower: Any, upper: Any) -> Any:
    a, lower, upper = _alike(place, (a, lower, upper))
    return torch.minimum(torch.maximum(a, lower), upper)


for _name, _own in {"max": "amax", "min": "amin"}.items():
    FUNCTIONS[getattr(np, _name)] = functools.partial(_reduce, getattr(torch, _own))
for _name in ("sum", "mean", "any", "all", "argmax", "argmin"):
    FUNCTIONS[getattr(np, _name)] = functools.partial(_reduce, getattr(torch, _name))

FUNCTIONS |= {
    np.zeros: lambda place, shape, dtype=float, order="C": _full(place, shape, 0, dtype),
    np.ones: lambda place, shape, dtype=float, order="C": _full(place, shape, 1, dtype),
    np.zeros_like: lambda place, a, dtype=None: _full_like(place, a, 0, dtype),
    np.ones_like: lambda place, a, dtype=None: _full_like(place, a, 1, dtype),
    np.empty_like: lambda place, a: torch.empty_like(a.tensor),
    np.arange: lambda place, *ends: torch.arange(*ends, device=place),
    np.asarray: lambda place, a, dtype=None: to_tensor(a, place, dtype),
    np.copy: lambda place, a, order="K": a.tensor.clone(),
    np.ravel: lambda place, a: a.tensor.reshape(-1),
    np.swapaxes: lambda place, a, first, second: a.tensor.swapaxes(first, second),
    np.broadcast_to: lambda place, a, shape: a.tensor.expand(np.atleast_1d(shape).tolist()),
    np.tile: lambda place, a, repeats: a.tensor.tile(np.atleast_1d(repeats).tolist()),
    np.stack: lambda place, arrays, axis=0: torch.stack(_alike(place, arrays), axis),
    np.hstack: lambda place, arrays: torch.hstack(_alike(place, arrays)),
    np.vstack: lambda place, arrays: torch.vstack(_alike(place, arrays)),
    np.where: lambda place, c, a, b: torch.where(to_tensor(c, place, bool), *_alike(place, (a, b))),
    np.nonzero: lambda place, a: torch.nonzero(a.tensor, as_tuple=True),
    np.flatnonzero: lambda place, a: torch.nonzero(a.tensor.reshape(-1))[:, 0],
    np.cumsum: lambda place, a, axis=None: (
        NotImplemented if axis is None else a.tensor.cumsum(axis)
    ),
    np.isneginf: lambda place, a: torch.isneginf(a.tensor),
    np.isposinf: lambda place, a: torch.isposinf(a.tensor),
}
