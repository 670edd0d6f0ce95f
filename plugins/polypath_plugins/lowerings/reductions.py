"""Reductions, and the normalisations and softmaxes that are built on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polypath.graph import Curve
from polypath.graph.curves import EXP, LOG, ROOT_OF_SQUARES, power
from polypath.lowering import Lowering, OnnxNode, Tensor, reduced, variance_error
from polypath_plugins.lowerings.common import as_float32, by_channel, integers

_PAIRWISE = 48  # the longest softmax that is written with all differences of its logits

# 1 / (1 + z) of a sum of exponentials, whose bound may be below zero although it never is.
_SHARE = Curve(
    "share",
    lambda z: 1 / (1 + np.maximum(z, 0)),
    lambda z: -1 / (1 + np.maximum(z, 0)) ** 2,
    relative=True,
    limits=(0, 1),
    least=0,
    primitive=True,
)
# Likewise, this argument is known to be in range, whatever its bounds say.
_LOG_OF_TOTAL = replace(LOG, least=0.5)  # one term of the total is 1, up to rounding

Reduction = Callable[[Tensor], Tensor]  # over the last axis


def _mean(x: Tensor) -> Tensor:
    return x.mean(-1)


def _log_sum_exp(x: Tensor) -> Tensor:
    peak = x.max(-1)
    return (x - peak[..., None]).apply(EXP).sum(-1).apply(_LOG_OF_TOTAL) + peak


def _over(x: Tensor, axes: Sequence[int], reduction: Reduction) -> Tensor:
    """The reduced axes stay, with length 1."""
    if not x.size:
        raise ValueError("it reduces an empty tensor")
    return reduced(x, reduction, axes, keepdims=True)


def _reducing(reduction: Reduction, whole: bool = True) -> Lowering:
    """Unless `whole`, the result on integers would be rounded."""

    def rule(node: OnnxNode, x: Tensor, axes: Any = None) -> Tensor:
        if not whole and node.dtype.kind != "f":
            raise ValueError("it is unsupported on integers")
        axes = integers(node, "axes", axes) or (
            [] if node.get("noop_with_empty_axes") else range(x.ndim)
        )
        result = _over(x, axes, reduction)
        return (
            result
            if node.get("keepdims", 1)
            else result.rearrange(lambda i: i.squeeze(tuple(axes)))
        )

    return rule


def _softmax(x: Tensor, logarithm: bool) -> Tensor:
    """Over the last axis. As 1 / sum of exp(x_j - x_i) it needs no product, and stays in [0, 1]."""
    x, count = x.settled(), x.shape[-1]
    x.require_finite()
    if count == 1:
        return x * 0.0 + float(not logarithm)
    if count > _PAIRWISE:
        shifted = x - _log_sum_exp(x)[..., None]
        return shifted if logarithm else shifted.apply(EXP)
    others = (np.arange(count)[:, None] + np.arange(1, count)) % count
    total = (x[..., others] - x[..., None]).apply(EXP).sum(-1)
    return -(total + 1.0).apply(_LOG_OF_TOTAL) if logarithm else total.apply(_SHARE)


def _softmaxing(logarithm: bool) -> Lowering:
    def rule(node: OnnxNode, x: Tensor) -> Tensor:
        axis = range(x.ndim)[node.get("axis", -1 if node.opset >= 13 else 1)]
        axes = [axis] if node.opset >= 13 else list(range(axis, x.ndim))
        moved = x.rearrange(lambda index: np.moveaxis(index, axes, range(-len(axes), 0)))
        logits = moved.reshape(-1, math.prod(x.shape[a] for a in axes))
        result = _softmax(logits, logarithm).ordered_like(logits).reshape(moved.shape)
        return result.rearrange(lambda index: np.moveaxis(index, range(-len(axes), 0), axes))

    return rule


def _normalised(node: OnnxNode, x: Tensor, axes: Sequence[int]) -> list[Tensor]:
    """The result, the mean, and one over the standard deviation."""
    mean = _over(x, axes, _mean)
    centred = x - mean
    epsilon, dtype = node.get("epsilon", as_float32(1e-5)), x.builder.arithmetic
    variance = _over(centred * centred, axes, _mean) + epsilon
    if dtype is None:
        inverse = variance.apply(replace(power(-0.5), least=epsilon))
    else:  # a runtime may take it as the difference of two large numbers
        error = variance_error(x.size // mean.size, dtype)
        inverse = variance.within(_over(x * x, axes, _mean), error).apply(power(-0.5))
    return [centred * inverse, mean, inverse]


def layer_normalization(node: OnnxNode, x: Tensor, scale: Any, bias: Any = None) -> list[Tensor]:
    result, *statistics = _normalised(node, x, range(x.ndim)[node.get("axis", -1) :])
    if x.builder.rounding and node.dtype == np.float64:  # these two are handed out in float32
        statistics = [value.within(value, 2.0**-23) for value in statistics]
    return [result * scale + (0.0 if bias is None else bias), *statistics]


def instance_normalization(node: OnnxNode, x: Tensor, scale: Any, bias: Any) -> Tensor:
    result = _normalised(node, x, range(2, x.ndim))[0]
    return result * by_channel(scale, x, "the scale") + by_channel(bias, x, "the bias")


RULES: dict[str, Lowering] = {
    "GlobalAveragePool": lambda node, x: _over(x, range(2, x.ndim), _mean),
    "GlobalMaxPool": lambda node, x: _over(x, range(2, x.ndim), lambda x: x.max(-1)),
    "InstanceNormalization": instance_normalization,
    "LayerNormalization": layer_normalization,
    "LogSoftmax": _softmaxing(logarithm=True),
    "ReduceL1": _reducing(lambda x: abs(x).sum(-1)),
    "ReduceL2": _reducing(lambda x: (x * x).sum(-1).apply(ROOT_OF_SQUARES), whole=False),
    "ReduceLogSum": _reducing(lambda x: x.sum(-1).apply(LOG), whole=False),
    "ReduceLogSumExp": _reducing(_log_sum_exp, whole=False),
    "ReduceMax": _reducing(lambda x: x.max(-1)),
    "ReduceMean": _reducing(_mean, whole=False),
    "ReduceMin": _reducing(lambda x: x.min(-1)),
    "ReduceProd": _reducing(lambda x: x.prod(-1)),
    "ReduceSum": _reducing(lambda x: x.sum(-1)),
    "ReduceSumSquare": _reducing(lambda x: (x * x).sum(-1)),
    "Softmax": _softmaxing(logarithm=False),
}
