"""NumPy's functions and operators on tensors, written in the few methods of `Tensor` itself."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polypath.graph import RELU
from polypath.graph.curves import (
    COS,
    EXP,
    LOG,
    NONZERO,
    POSITIVE,
    ROOT_OF_SQUARES,
    SIGN,
    SIN,
    TANH,
    power,
)

Axes = int | Sequence[int] | None


class NumpyApi:
    """The part of `Tensor` that NumPy's protocols call. Other functions raise TypeError."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in _UFUNCS:
            return NotImplemented
        return _UFUNCS[ufunc](*operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function in _REARRANGING and _varies(operands[0]):
            return operands[0].rearrange(lambda index: function(index, *operands[1:], **options))
        if function not in _FUNCTIONS:
            return NotImplemented
        return _FUNCTIONS[function](*operands, **options)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a tensor depends on the input, so it is no array; np.stack joins tensors")

    def __bool__(self) -> bool:
        raise TypeError("a tensor depends on the input, so it has no truth value; use np.where")

    def __len__(self) -> int:
        return np.shape(self)[0]

    # A comparison is a tensor of zeros and ones.
    def __gt__(self, other: Any) -> Any:
        return greater(self, other)

    def __lt__(self, other: Any) -> Any:
        return greater(other, self)

    def __ge__(self, other: Any) -> Any:
        return 1 - greater(other, self)

    def __le__(self, other: Any) -> Any:
        return 1 - greater(self, other)

    def __eq__(self, other: Any) -> Any:
        return 1 - differs(self, other)

    def __ne__(self, other: Any) -> Any:
        return differs(self, other)

    __hash__ = object.__hash__

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return absolute(self)

    def __pow__(self, exponent: Any) -> Any:
        return raised(self, exponent)

    def __rpow__(self, base: Any) -> Any:
        return raised(base, self)

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    @property
    def T(self) -> Any:
        return self.transpose()

    def transpose(self: Any, *axes: Any) -> Any:
        return self.rearrange(lambda index: index.transpose(*axes))

    def swapaxes(self: Any, axis1: int, axis2: int) -> Any:
        return np.swapaxes(self, axis1, axis2)

    def squeeze(self: Any, axis: Any = None) -> Any:
        return np.squeeze(self, axis)

    def ravel(self: Any) -> Any:
        return self.reshape(-1)

    flatten = ravel

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return clip(self, min, max)

    def dot(self, other: Any) -> Any:
        return dot(self, other)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return reduced(self, lambda x: x.sum_of_last(), axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return reduced(self, lambda x: x.sum_of_last() / x.shape[-1], axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return reduced(self, lambda x: x.max_of_last(), axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return reduced(self, lambda x: -(-x).max_of_last(), axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return reduced(self, product_of_last, axis, keepdims)

    def var(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return np.square(self - self.mean(axis, keepdims=True)).mean(axis, keepdims)

    def std(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self.var(axis, keepdims).apply(ROOT_OF_SQUARES)

    def cumsum(self: Any, axis: int | None = None) -> Any:
        if axis is None:
            return self.ravel().cumsum(0)
        count = self.shape[axis]
        totals = np.moveaxis(self, axis, -1) @ np.triu(np.ones((count, count)))
        return np.moveaxis(totals, -1, axis)


def _varies(value: Any) -> bool:
    return isinstance(value, NumpyApi)


def tensors(*values: Any) -> list[Any]:
    """All as tensors, given that one of them is."""
    builder = next(value.builder for value in values if _varies(value))
    return [builder.constant(value) for value in values]


def broadcast(*values: Any) -> list[Any]:
    """All as tensors of one shape."""
    shape = np.broadcast_shapes(*map(np.shape, values))
    return [np.broadcast_to(tensor, shape) for tensor in tensors(*values)]


def concatenate(values: Sequence[Any], axis: int = 0) -> Any:
    """Join values, of which at least one is a tensor."""
    parts = tensors(*values)
    return parts[0].builder.concatenate(parts, axis)


def stack(values: Sequence[Any], axis: int = 0) -> Any:
    return concatenate([np.expand_dims(tensor, axis) for tensor in tensors(*values)], axis)


def reduced(x: Any, reduction: Callable[[Any], Any], axis: Axes, keepdims: bool) -> Any:
    """Apply a reduction of the last axis to any axes, which by default are all."""
    listed = range(x.ndim) if axis is None else np.ravel(axis).astype(int)
    axes = sorted({range(x.ndim)[number] for number in listed})
    others = [size for number, size in enumerate(x.shape) if number not in axes]
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    result = reduction(moved.reshape(*others, math.prod(x.shape[number] for number in axes)))
    return np.expand_dims(result, axes) if keepdims else result


def product_of_last(x: Any) -> Any:
    while (count := x.shape[-1]) > 1:
        pairs = x[..., 0 : count - 1 : 2] * x[..., 1::2]
        x = concatenate([pairs, x[..., -1:]], -1) if count % 2 else pairs
    return x[..., 0]


def norm(x: Any, ord: float | None = None, axis: int | None = None, keepdims: bool = False) -> Any:
    """The L1, L2 or Linf norm of vectors."""
    is_of_vectors = x.ndim == 1 if axis is None else np.size(axis) == 1
    if ord is not None and not (is_of_vectors and ord in (1, 2, np.inf)):
        raise TypeError("tensors take only the norms 1, 2 and inf, along one axis")
    if ord in (None, 2):
        return np.square(x).sum(axis, keepdims).apply(ROOT_OF_SQUARES)
    return abs(x).sum(axis, keepdims) if ord == 1 else abs(x).max(axis, keepdims)


def pad(x: Any, pad_width: Any, mode: Any = "constant", constant_values: float = 0) -> Any:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return x.rearrange(lambda index: np.pad(index, pad_width, mode))
    if mode != "constant":
        raise TypeError(f"tensors cannot be padded in the mode {mode!r}")
    places = np.pad(np.arange(x.size).reshape(x.shape), pad_width, constant_values=x.size)
    return concatenate([x.ravel(), [float(constant_values)]])[places]


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    parts = np.split(np.arange(x.shape[axis]), indices_or_sections)
    return [np.take(x, part, axis) for part in parts]


def greater(a: Any, b: Any) -> Any:
    x, y = tensors(a, b)
    return (x - y).apply(POSITIVE)


def differs(a: Any, b: Any) -> Any:
    x, y = tensors(a, b)
    return (x - y).apply(NONZERO)


def absolute(x: Any) -> Any:
    """Two ReLUs, so that even interval arithmetic sees that it is not negative."""
    return x.apply(RELU) + (-x).apply(RELU)


def maximum(*values: Any) -> Any:
    if len(values) == 2 and not _varies(values[0]):
        values = values[::-1]
    if len(values) == 2 and not _varies(values[1]):
        return (values[0] - values[1]).apply(RELU) + values[1]
    return stack(broadcast(*values)).max(0)


def minimum(*values: Any) -> Any:
    return -maximum(*(np.multiply(value, -1.0) for value in values))


def clip(x: Any, a_min: Any = None, a_max: Any = None) -> Any:
    x = tensors(x, *(limit for limit in (a_min, a_max) if limit is not None))[0]
    for limit, no_limit, choose in ((a_min, -np.inf, maximum), (a_max, np.inf, minimum)):
        if _varies(limit) or (limit is not None and np.any(np.asarray(limit) != no_limit)):
            x = choose(x, limit)
    return x


def where(condition: Any, a: Any, b: Any) -> Any:
    """A condition that varies must be 0 or 1."""
    _, x, y = broadcast(condition, a, b)
    if _varies(condition):
        return y + condition * (x - y)
    places = np.arange(x.size).reshape(x.shape) + np.where(condition, 0, x.size)
    return concatenate([x.reshape(-1), y.reshape(-1)])[places]


def matmul(a: Any, b: Any) -> Any:
    a, b = (value if _varies(value) else np.asarray(value) for value in (a, b))
    if a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    if not _varies(b) and b.ndim == 2:
        return a.times_matrix(b)
    columns = np.swapaxes(b, -1, -2)
    if not _varies(a) and a.ndim == 2:
        return np.swapaxes(columns.times_matrix(a.T), -1, -2)
    return (a[..., None, :] * columns[..., None, :, :]).sum(-1)


def dot(a: Any, b: Any) -> Any:
    if np.ndim(b) > 2:
        raise TypeError("the second operand of dot has more than two axes; use @")
    return matmul(a, b) if np.ndim(a) and np.ndim(b) else a * b


def raised(base: Any, exponent: Any) -> Any:
    """With an exponent that varies, nothing is proved unless the base is positive."""
    if _varies(exponent):
        pinned = exponent.constants()
        if not np.isnan(pinned).any():
            base, exponent = tensors(base, exponent)[0], pinned
    if _varies(exponent):
        if _varies(base):
            return (base.apply(LOG) * exponent).apply(EXP)
        if not np.all(np.asarray(base) > 0):
            raise ValueError("a varying exponent needs a positive base")
        return exponent.scale(np.log(np.asarray(base, float)), roundings=16).apply(EXP)
    x, _ = broadcast(base, exponent)
    exponents, parts = np.broadcast_to(exponent, x.shape).ravel(), []
    for number in np.unique(exponents).tolist():
        part = x.reshape(-1)[exponents == number]
        if number == 0:
            parts.append(part * 0.0 + 1.0)
        else:
            parts.append(part if number == 1 else part.apply(power(number)))
    return concatenate(parts)[np.argsort(np.argsort(exponents, kind="stable"))].reshape(x.shape)


def _operator(name: str) -> Callable[[Any, Any], Any]:
    """Python's operator would hand an array on the left back to NumPy, and so come here again."""

    def call(a: Any, b: Any) -> Any:
        return getattr(a, f"__{name}__")(b) if _varies(a) else getattr(b, f"__r{name}__")(a)

    return call


def _applying(function: Any, x: Any) -> Any:
    return x.apply(function)


_CURVES = {np.exp: EXP, np.log: LOG, np.tanh: TANH, np.sin: SIN, np.cos: COS, np.sign: SIGN}
_CURVES |= {np.sqrt: power(0.5), np.square: power(2), np.reciprocal: power(-1)}
_UFUNCS: dict[Any, Callable[..., Any]] = {
    np.add: _operator("add"),
    np.subtract: _operator("sub"),
    np.multiply: _operator("mul"),
    np.divide: _operator("truediv"),
    np.negative: lambda x: -x,
    np.absolute: absolute,
    np.greater: greater,
    np.less: lambda a, b: greater(b, a),
    np.greater_equal: lambda a, b: 1 - greater(b, a),
    np.less_equal: lambda a, b: 1 - greater(a, b),
    np.equal: lambda a, b: 1 - differs(a, b),
    np.not_equal: differs,
    np.maximum: maximum,
    np.minimum: minimum,
    np.matmul: matmul,
    np.power: raised,
    **{ufunc: functools.partial(_applying, curve) for ufunc, curve in _CURVES.items()},
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x: x.size,
    np.sum: NumpyApi.sum,
    np.mean: NumpyApi.mean,
    np.max: NumpyApi.max,
    np.min: NumpyApi.min,
    np.amax: NumpyApi.max,
    np.amin: NumpyApi.min,
    np.prod: NumpyApi.prod,
    np.var: NumpyApi.var,
    np.std: NumpyApi.std,
    np.cumsum: NumpyApi.cumsum,
    np.linalg.norm: norm,
    np.dot: dot,
    np.zeros_like: lambda x: np.zeros(x.shape),
    np.ones_like: lambda x: np.ones(x.shape),
    np.triu: lambda x, k=0: where(np.triu(np.ones(x.shape, bool), k), x, 0.0),
    np.tril: lambda x, k=0: where(np.tril(np.ones(x.shape, bool), k), x, 0.0),
    np.pad: pad,
    np.split: split,
    np.clip: clip,
    np.where: where,
    np.concatenate: concatenate,
    np.stack: stack,
}
# These only move, drop or repeat the elements of their first operand.
_REARRANGING = {np.reshape, np.ravel, np.squeeze, np.expand_dims, np.broadcast_to, np.take}
_REARRANGING |= {np.transpose, np.swapaxes, np.moveaxis, np.flip, np.roll, np.tile, np.repeat}
_REARRANGING |= {np.diagonal, np.take_along_axis}
