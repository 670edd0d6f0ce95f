"""Sums, products and matrix products."""

import functools
import operator
from typing import Any

import numpy as np

from polypath.graph.curves import EXP, LOG, power
from polypath.model.lowering import Lowering, OnnxNode
from polypath.model.tensor import Tensor, Value, broadcast, concatenate, rearrange
from polypath_plugins.activations import SIGMOID, SILU, TRUNCATE
from polypath_plugins.lowerings.common import by_channel, single, tensors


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
    if not (isinstance(a, Tensor) or isinstance(b, Tensor)):
        a = tensors(a, c)[0]
    result = matmul(a, b) * node.get("alpha", 1.0)
    return result if c is None else result + tensors(c, result)[0] * node.get("beta", 1.0)


def batch_normalization(
    node: OnnxNode, x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any
) -> Tensor:
    if node.get("training_mode"):
        raise ValueError("it is in training mode; export the model for inference")
    scale, bias, mean, variance = (
        by_channel(v, x, "its statistics") for v in (scale, bias, mean, variance)
    )
    variance = variance + node.get("epsilon", single(1e-5))
    if not (variance > 0).all():
        raise ValueError("a variance is not positive")
    return (x - mean).scale(scale / np.sqrt(variance), roundings=3) + bias


def multiply(a: Any, b: Any) -> Tensor:
    """Exporters spell SiLU out as x * sigmoid(x), which is much looser as a product."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        for x, gate in ((a, b), (b, a)):
            if (argument := gate.argument_of(SIGMOID)) is not None and argument.equals(x):
                return x.apply(SILU)
    return a * b


def divide(node: OnnxNode, a: Value, b: Value) -> Tensor:
    quotient = _aligned(operator.truediv)(node, a, b)
    return quotient if node.dtype.kind == "f" else quotient.apply(TRUNCATE)


def pow_(node: OnnxNode, base: Value, exponent: Value) -> Tensor:
    if isinstance(exponent, Tensor) and not np.isnan(pinned := exponent.constants()).any():
        base, exponent = tensors(base, exponent)[0], pinned  # then the base may be negative
    if isinstance(exponent, Tensor):
        if node.dtype.kind != "f":
            raise ValueError("on integers it needs a constant exponent")
        if isinstance(base, Tensor):
            return (base.apply(LOG) * exponent).apply(EXP)
        if not (base > 0).all():
            raise ValueError("a varying exponent needs a positive base")
        return exponent.scale(np.log(base.astype(float)), roundings=16).apply(EXP)
    if node.dtype.kind != "f" and ((exponent < 0) | (exponent % 1 != 0)).any():
        raise ValueError("on integers it needs whole exponents that are not negative")
    x, _ = broadcast(*tensors(base, exponent))
    exponents, parts = np.broadcast_to(exponent, x.shape).ravel(), []
    for number in np.unique(exponents).tolist():
        part = x.reshape(-1)[exponents == number]
        parts.append(
            part * 0.0 + 1.0 if number == 0 else part if number == 1 else part.apply(power(number))
        )
    return concatenate(parts, 0)[np.argsort(np.argsort(exponents, kind="stable"))].reshape(x.shape)


def scaler(node: OnnxNode, x: Tensor) -> Tensor:
    return (x - np.squeeze(node.get("offset", 0.0))) * np.squeeze(node.get("scale", 1.0))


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
    "Div": divide,
    "Gemm": gemm,
    "MatMul": lambda node, a, b: matmul(a, b),
    "Mean": lambda node, *values: functools.reduce(operator.add, tensors(*values)) / len(values),
    "Mul": _aligned(multiply),
    "Neg": lambda node, x: -x,
    "Pow": pow_,
    "Scaler": scaler,
    "Sub": _aligned(operator.sub),
    "Sum": lambda node, *values: functools.reduce(operator.add, tensors(*values)),
}
