"""Sums, products and matrix products."""

import functools
import operator
from typing import Any

import numpy as np

from polypath.model.lowering import Lowering, OnnxNode
from polypath.model.tensor import Tensor, Value, rearrange
from polypath_plugins.lowerings.common import by_channel, fixed


def matmul(a: Value, b: Value) -> Tensor:
    if a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    if isinstance(a, Tensor) and isinstance(b, np.ndarray) and b.ndim == 2:
        return a.dot(b)
    if isinstance(b, Tensor) and isinstance(a, np.ndarray) and a.ndim == 2:
        return _transposed(_transposed(b).dot(a.T))
    products: Any = a[..., None, :] * _transposed(b)[..., None, :, :]
    return products.sum(-1)


def _transposed(value: Value) -> Any:
    return rearrange(value, lambda array: array.swapaxes(-1, -2))


def gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Tensor:
    if a.ndim != 2:  # old exporters relied on this
        a = a.reshape(a.shape[0], -1)
    a, b = (_transposed(v) if node.get(flag) else v for v, flag in ((a, "transA"), (b, "transB")))
    tensor = next(value for value in (a, b, c) if isinstance(value, Tensor))
    if tensor is c:
        a = tensor.builder.constant(a)
    result = matmul(a, b) * node.get("alpha", 1.0)
    return result if c is None else result + tensor.builder.constant(c) * node.get("beta", 1.0)


def batch_normalization(
    node: OnnxNode, x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any
) -> Tensor:
    if node.get("training_mode"):
        raise ValueError("it is in training mode; export the model for inference")
    scale, bias, mean, variance = (
        by_channel(v, x, "its statistics") for v in (scale, bias, mean, variance)
    )
    variance = variance + node.get("epsilon", float(np.float32(1e-5)))
    if not (variance > 0).all():
        raise ValueError("a variance is not positive")
    return (x - mean).scale(scale / np.sqrt(variance), roundings=3) + bias


def _aligned(function: Any) -> Lowering:
    """Before opset 7, an attribute said where the second operand's axes lie."""

    def rule(node: OnnxNode, a: Value, b: Value) -> Tensor:
        if node.get("broadcast") and node.get("axis") is not None:
            b = b.reshape(*b.shape, *[1] * (a.ndim - b.ndim - node.get("axis") % a.ndim))
        return function(a, b)

    return rule


RULES: dict[str, Lowering] = {
    "Add": _aligned(operator.add),
    "BatchNormalization": batch_normalization,
    "Div": _aligned(lambda a, b: a / fixed(b, "the divisor")),
    "Gemm": gemm,
    "MatMul": lambda node, a, b: matmul(a, b),
    "Mul": _aligned(operator.mul),
    "Neg": lambda node, x: -x,
    "Relu": lambda node, x: x.relu(),
    "Sub": _aligned(operator.sub),
    "Sum": lambda node, *values: functools.reduce(operator.add, values),
}
