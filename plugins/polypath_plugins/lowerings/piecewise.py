"""Piecewise-linear operators, comparisons and casts."""

from typing import Any

import numpy as np

from polypath.graph import RELU
from polypath.graph.curves import NONZERO
from polypath.lowering import Lowering, OnnxNode, Tensor, dtype_of, maximum, minimum, tensors
from polypath_plugins.lowerings.activations import TRUNCATE
from polypath_plugins.lowerings.common import as_float32


def leaky(x: Tensor, slope: Any) -> Tensor:
    positive = x.apply(RELU)
    if isinstance(slope, Tensor):
        return positive + (x - positive) * slope
    return positive.scale(1 - np.asarray(slope, float), roundings=1) + x * slope


def clip(node: OnnxNode, x: Any, least: Any = None, most: Any = None) -> Tensor:
    least, most = (
        node.get(name) if v is None else v for name, v in (("min", least), ("max", most))
    )
    largest = np.finfo(node.dtype).max if node.dtype.kind == "f" else np.inf  # stands for no limit
    for limit, sign, choose in ((least, -1, maximum), (most, 1, minimum)):
        if not isinstance(limit, Tensor) and (
            limit is None or sign * float(np.min(limit)) >= float(largest)
        ):
            continue
        if not isinstance(limit, Tensor) and not np.isfinite(limit):
            raise ValueError("a limit is NaN, or infinite on the wrong side")
        x = choose(x, limit if isinstance(limit, Tensor) else np.asarray(limit, float))
    return x


def hard_sigmoid(node: OnnxNode, x: Tensor) -> Tensor:
    line = x * node.get("alpha", as_float32(0.2)) + node.get("beta", 0.5)
    return minimum(line.apply(RELU), np.ones(()))


def cast(node: OnnxNode, x: Tensor, dtype: np.dtype) -> Tensor:
    if dtype.kind == "b":
        return x if node.dtype.kind == "b" else x.apply(NONZERO)
    if dtype.kind == "f":
        is_widening = np.can_cast(node.dtype, dtype) and node.dtype.itemsize < 8
        return x if is_widening or node.dtype == dtype else x.rounded()
    return x.apply(TRUNCATE) if node.dtype.kind == "f" else x


def thresholded(node: OnnxNode, x: Tensor) -> Tensor:
    alpha = np.asarray(node.get("alpha", 1.0))
    return (x - alpha).apply(RELU) + (x > alpha) * alpha


RULES: dict[str, Lowering] = {
    "Abs": lambda node, x: abs(x),
    "And": lambda node, a, b: minimum(*tensors(a, b)),
    "Cast": lambda node, x: cast(node, x, dtype_of(node.attributes["to"])),
    "Clip": clip,
    "Equal": lambda node, a, b: np.equal(a, b),
    "Greater": lambda node, a, b: np.greater(a, b),
    "GreaterOrEqual": lambda node, a, b: np.greater_equal(a, b),
    "HardSigmoid": hard_sigmoid,
    "LeakyRelu": lambda node, x: leaky(x, node.get("alpha", as_float32(0.01))),
    "Less": lambda node, a, b: np.less(a, b),
    "LessOrEqual": lambda node, a, b: np.less_equal(a, b),
    "Max": lambda node, *values: maximum(*values),
    "Min": lambda node, *values: minimum(*values),
    "Not": lambda node, x: 1 - x,
    "Or": lambda node, a, b: maximum(*tensors(a, b)),
    "PRelu": lambda node, x, slope: leaky(tensors(x, slope)[0], slope),
    "Relu": lambda node, x: x.relu(),
    "ThresholdedRelu": thresholded,
    "Where": lambda node, condition, a, b: np.where(condition, a, b),
    "Xor": lambda node, a, b: np.not_equal(a, b),
}
