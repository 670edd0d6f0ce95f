"""A PyTorch tensor that behaves as a NumPy array does, with NumPy's rules for types.

A call that has no counterpart here runs in NumPy, on a copy. That is slow, but never wrong.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_NAMES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
TORCH_TYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES}
_NUMPY_TYPES = {torch_type: dtype for dtype, torch_type in TORCH_TYPES.items()}

_SAME = """add subtract multiply divide negative absolute sign sqrt square maximum minimum fmax fmin
less less_equal greater greater_equal not_equal logical_and logical_or logical_not bitwise_and
bitwise_or isfinite isinf isnan floor floor_divide remainder nextafter matmul tanh exp"""
_UFUNCS = {getattr(np, name): getattr(torch, name) for name in _SAME.split()} | {
    np.equal: torch.eq,
    np.invert: torch.bitwise_not,
    np.power: torch.pow,
    np.rint: torch.round,
}
# These have faster kernels for a plain number on the right. Division's is not correctly rounded.
_WITH_NUMBER = {np.maximum: torch.clamp_min, np.minimum: torch.clamp_max} | {
    ufunc: _UFUNCS[ufunc]
    for ufunc in (np.add, np.subtract, np.multiply, np.less, np.greater, np.power)
}

FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # by NumPy's, each taking the device first
_constants: dict[tuple[int, torch.device], "DeviceArray"] = {}


@functools.lru_cache(1024)
def _number(value: bytes, dtype: np.dtype, place: torch.device) -> torch.Tensor:
    return torch.full(
        (), np.frombuffer(value, dtype).item(), dtype=TORCH_TYPES[dtype], device=place
    )


def to_tensor(value: Any, place: torch.device, dtype: Any = None) -> torch.Tensor:
    if isinstance(value, DeviceArray):
        torch_type = value.tensor.dtype if dtype is None else TORCH_TYPES[np.dtype(dtype)]
        return value.tensor if torch_type is value.tensor.dtype else value.tensor.to(torch_type)
    array = np.array(value, dtype, order="C")
    if not array.ndim:
        return _number(array.tobytes(), array.dtype, place)
    return torch.from_numpy(array).to(place, non_blocking=True)


def _mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, kind, function) for item in value)
    return function(value) if isinstance(value, kind) else value


def on_host(place: torch.device, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, values = _mapped((args, list(kwargs.values())), DeviceArray, np.asarray)
    result = function(*args, **dict(zip(kwargs, values, strict=True)))
    return _mapped(result, np.ndarray, lambda array: DeviceArray(to_tensor(array, place)))


def wrapped(result: Any) -> Any:
    """As in NumPy, a result without axes is a plain number."""
    if not isinstance(result, torch.Tensor):
        return _mapped(result, torch.Tensor, wrapped)
    return DeviceArray(result) if result.ndim else _NUMPY_TYPES[result.dtype].type(result.item())


def _type_of(value: Any) -> Any:
    """Python's own numbers adapt to the other operand."""
    return type(value) if type(value) in (int, float) else np.result_type(value)


@functools.cache
def _loop(ufunc: np.ufunc, types: tuple[Any, ...]) -> tuple[np.dtype, ...]:
    return ufunc.resolve_dtypes((*types, None))


def _method(function: Any) -> Callable[..., Any]:
    def method(self: "DeviceArray", *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(function, (), (self, *args), kwargs)

    return method


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("tensor",)

    flags = SimpleNamespace(c_contiguous=True, f_contiguous=False)  # no layout is worth choosing

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    shape = property(lambda self: tuple(self.tensor.shape))
    ndim = property(lambda self: self.tensor.ndim)
    size = property(lambda self: self.tensor.numel())
    nbytes = property(lambda self: self.tensor.nbytes)
    dtype = property(lambda self: _NUMPY_TYPES[self.tensor.dtype])
    T = property(lambda self: DeviceArray(self.tensor.permute(*range(self.ndim)[::-1])))

    all, any, argmax, argmin = map(_method, (np.all, np.any, np.argmax, np.argmin))
    max, min, mean, sum, cumsum = map(_method, (np.max, np.min, np.mean, np.sum, np.cumsum))
    copy, ravel, swapaxes = map(_method, (np.copy, np.ravel, np.swapaxes))
    repeat, take = map(_method, (np.repeat, np.take))

    def keeping(self, array: Any) -> Any:
        """A copy of a constant array on this one's device, which lasts as long as the array."""
        if isinstance(array, DeviceArray):
            return array
        if (key := (id(array), self.tensor.device)) not in _constants:
            _constants[key] = DeviceArray(to_tensor(array, self.tensor.device))
            weakref.finalize(array, _constants.pop, key, None)
        return _constants[key]

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> "DeviceArray":
        tensor = self.tensor.to(TORCH_TYPES[np.dtype(dtype)], copy=copy)
        return DeviceArray(tensor if order == "K" else tensor.contiguous())

    def reshape(self, *shape: Any) -> "DeviceArray":
        return DeviceArray(self.tensor.reshape(*shape))

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def __len__(self) -> int:
        return self.tensor.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self)) if self.ndim == 1 else map(DeviceArray, self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.tensor.to("cpu", copy=True).numpy(), dtype)

    def _key(self, key: Any) -> tuple[Any, ...] | None:
        """None where PyTorch would refuse it, or order the axes otherwise."""
        parts, kinds = [], set()
        for part in key if type(key) is tuple else (key,):
            if isinstance(part, DeviceArray | np.ndarray | list):
                part, kind = to_tensor(part, self.tensor.device), "array"
            elif isinstance(part, int | np.integer):
                part, kind = int(part), "number"
            elif isinstance(part, slice) and (part.step or 1) < 0:
                return None
            else:
                kind = "axes"
            parts.append(part)
            kinds.add(kind)
        return None if len(kinds) == 3 else tuple(parts)

    def __getitem__(self, key: Any) -> Any:
        if (torch_key := self._key(key)) is None:
            return on_host(self.tensor.device, np.ndarray.__getitem__, self, key)
        return wrapped(self.tensor[torch_key])

    def __setitem__(self, key: Any, value: Any) -> None:
        if (torch_key := self._key(key)) is None:
            self._changed(np.ndarray.__setitem__, key, value)
        else:
            self.tensor[torch_key] = to_tensor(value, self.tensor.device, self.dtype)

    def _changed(self, function: Callable[..., Any], *args: Any) -> None:
        """By a function that works in place."""
        copy = np.asarray(self)
        on_host(self.tensor.device, function, copy, *args)
        self[...] = copy

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.copyto, np.put_along_axis) and not isinstance(args[0], DeviceArray):
            return on_host(self.tensor.device, function, *args, **kwargs)
        out, _ = kwargs.pop("out", None), kwargs.pop("device", None)
        result = NotImplemented
        if function in FUNCTIONS:
            result = wrapped(FUNCTIONS[function](self.tensor.device, *args, **kwargs))
        if result is NotImplemented:
            result = on_host(self.tensor.device, function, *args, **kwargs)
        if out is not None:
            out[...] = result
        return result if out is None else out

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        place, (out,) = self.tensor.device, kwargs.pop("out", (None,))
        if method == "at" and inputs[0] is self:
            return self._at(ufunc, *inputs[1:])
        if method != "__call__" or kwargs or ufunc not in _UFUNCS:
            result = on_host(place, getattr(ufunc, method), *inputs, **kwargs)
        else:
            inputs = tuple(np.asarray(x) if isinstance(x, list | tuple) else x for x in inputs)
            types = tuple(x.dtype if isinstance(x, DeviceArray) else _type_of(x) for x in inputs)
            loop, function = _loop(ufunc, types), _UFUNCS[ufunc]
            operands: list[Any] = [to_tensor(inputs[0], place, loop[0])]
            if ufunc in _WITH_NUMBER and np.isscalar(inputs[1]) and loop[1].kind == "f":
                function = _WITH_NUMBER[ufunc]
                operands.append(float(loop[1].type(inputs[1])))
            elif len(inputs) > 1:
                operands.append(to_tensor(inputs[1], place, loop[1]))
            if out is self is inputs[0] and loop[-1] == self.dtype and ufunc is not np.matmul:
                function(*operands, out=self.tensor)
                return self
            result = wrapped(function(*operands))
        if out is not None:
            out[...] = result
        return result if out is None else out

    def _at(self, ufunc: np.ufunc, key: Any, values: Any) -> None:
        torch_key = self._key(key)
        if (
            ufunc is np.add
            and torch_key
            and all(isinstance(part, torch.Tensor) for part in torch_key)
        ):
            self.tensor.index_put_(
                torch_key, to_tensor(values, self.tensor.device, self.dtype), True
            )
        else:
            self._changed(ufunc.at, key, values)
