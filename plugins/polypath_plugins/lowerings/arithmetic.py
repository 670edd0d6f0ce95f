"""Sums, products and matrix products."""

import functools
import operator
from typing import Any

import numpy as np

from polypath.lowering import Lowering, OnnxNode, Tensor, Value, tensors
from polypath_plugins.lowerings.activations import SIGMOID, SILU, TRUNCATE
from polypath_plugins.lowerings.common import as_float32, by_channel


def gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Tensor:
    if a.ndim != 2:  # old exporters relied on this
        a = a.reshape(a.shape[0], -1)
    a, b = a.T if node.get("transA") else a, b.T if node.get("transB") else b
    if not (isinstance(a, Tensor) or isinstance(b, Tensor)):
        a = tensors(a, c)[0]
    result = (a @ b) * node.get("alpha", 1.0)
    return result if c is None else result + tensors(c, result)[0] * node.get("beta", 1.0)


def batch_normalization(
    node: OnnxNode, x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any
) -> Tensor:
    if node.get("training_mode"):
        raise ValueError("it is in training mode; export the model for inference")
    scale, bias, mean, variance = (
        by_channel(v, x, "its statistics") for v in (scale, bias, mean, variance)
    )
    variance = variance + node.get("epsilon", as_float32(1e-5))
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


def pow_(node: OnnxNode, base: Value, exponent: Value) -> Value:
    if node.dtype.kind != "f":
        known = exponent.constants() if isinstance(exponent, Tensor) else exponent
        if not ((known >= 0) & (known % 1 == 0)).all():
            raise ValueError("on integers it needs constant, whole exponents that are not negative")
    return base**exponent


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
    "MatMul": lambda node, a, b: a @ b,
    "Mean": lambda node, *values: functools.reduce(operator.add, tensors(*values)) / len(values),
    "Mul": _aligned(multiply),
    "Neg": lambda node, x: -x,
    "Pow": pow_,
    "Scaler": scaler,
    "Sub": _aligned(operator.sub),
    "Sum": lambda node, *values: functools.reduce(operator.add, tensors(*values)),
}
