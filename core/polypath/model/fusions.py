"""What onnxruntime's default graph optimisations can do to the rounding of a model.

Most of them only regroup products, and the error terms of the single operators allow for that.
These do more:

- A sum of products starts from whatever is added to it afterwards (MatMul or Gemm with Add, Sum or
  BatchNormalization, and Conv with those), so that addend goes through all the sum's roundings.
- Factors that follow such a sum are folded into its weights, which may overflow or underflow.
- A scalar constant is replaced by a close one: by its float32 value, or by the constant of a Gelu.
- A spelt-out layer normalisation becomes one kernel, which takes E[x^2] - E[x]^2 as the variance.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polypath import rounding
from polypath.graph import Sparse
from polypath.model.schema import proto
from polypath.model.tensor import Builder, Tensor, Value

_LONG_SUMS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_ADDITIONS = ("Add", "Sub", "Sum", "BatchNormalization")
# These are removed, folded into weights or moved aside, and so do not keep two others apart.
_MOVES = ("Cast", "Dropout", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose")
_TRANSPARENT = (*_MOVES, "Unsqueeze", "Mul", "Div")

_ROOT = math.sqrt(2 / math.pi)
_GELU_CONSTANTS = (0.5, 1.0, 3.0, 2**0.5, 0.5**0.5, 0.044715, _ROOT, 0.044715 * _ROOT)
_GELU_MATCH = 1e-4  # relative; the runtime takes a constant for one of those within about 1e-5


def variance_error(count: int, dtype: np.dtype) -> float:
    """Of E[x^2] - E[x]^2 over so many numbers, relative to E[x^2]."""
    return 3 * rounding.model_gamma(count, dtype)


@dataclass(frozen=True)
class _Sum:
    """A sum of products, into which later nodes may still be fused."""

    roundings: int
    operand: Tensor  # what its weights multiply
    smallest: float  # of the weights that are not zero, with all factors so far
    largest: float


def _sizes(values: np.ndarray) -> tuple[float, float]:
    """The least size that is not zero, and the greatest."""
    sizes = np.abs(values)
    return float(sizes.min(initial=np.inf, where=sizes > 0)), float(sizes.max(initial=0))


def _factors(node: "proto.NodeProto", operands: Sequence[Any]) -> np.ndarray | None:
    """The constants by which the node multiplies."""
    constants = [v.astype(float) for v in operands if isinstance(v, np.ndarray)]
    if node.op_type == "BatchNormalization":
        epsilon = next((a.f for a in node.attribute if a.name == "epsilon"), 1e-5)
        return constants[0] / np.sqrt(constants[-1] + epsilon)
    if node.op_type == "Mul" and constants:
        return constants[0]
    return (
        1 / constants[0] if node.op_type == "Div" and isinstance(operands[1], np.ndarray) else None
    )


def _with_folded_weights(result: Tensor, long_sum: _Sum, dtype: np.dtype) -> Tensor:
    """With room for weights that leave the type's range once they are multiplied up."""
    if long_sum.largest > np.finfo(dtype).max / 2:
        return result.limited(0)
    if long_sum.smallest >= 2 * rounding.underflow(dtype):
        return result
    # Each weight may lose all that underflow can take. That goes in two steps, as a single factor
    # would itself underflow when the graph is turned into float32.
    count, step = long_sum.operand.size, math.sqrt(rounding.underflow(dtype))
    ones = Sparse((np.zeros(count, int), np.arange(count), np.ones(count)), (1, count))
    total = result.builder.constant([0.0]).within(long_sum.operand, step, ones)
    return result.within(total[0], step)


class Fusions:
    """Follows one model's nodes as they are lowered, in order."""

    def __init__(self, nodes: Sequence["proto.NodeProto"], values: Mapping[str, Value]) -> None:
        self._values = values  # by name, as far as they are computed
        self._producers = {name: node for node in nodes for name in node.output}
        self._operators = {node.op_type for node in nodes}
        self._squares: set[str] = set()
        self._sums: dict[str, _Sum] = {}  # by the tensor that each leads up to

    def roundings_before(self, node: "proto.NodeProto") -> int:
        """How many roundings the node's operands may go through, beyond those of its own."""
        longest = self._longest_sum(node)
        return longest.roundings if longest and node.op_type in _ADDITIONS else 0

    def note(self, node: "proto.NodeProto", operands: Sequence[Any], builder: Builder) -> None:
        """Take note that the node has just been lowered."""
        if node.op_type == "Sqrt":
            self._check_variance(node)
        if (
            node.op_type == "Pow"
            and isinstance(operands[1], np.ndarray)
            and (operands[1] == 2).all()
        ):
            self._squares.add(node.output[0])
        if not builder.rounding:
            return
        if node.op_type in _LONG_SUMS:
            weights = next((v for v in operands[:2] if isinstance(v, np.ndarray)), np.ones(1))
            operand = next(v for v in operands if isinstance(v, Tensor))
            self._sums[node.output[0]] = _Sum(
                builder.roundings, operand, *_sizes(weights.astype(float))
            )
        elif node.op_type in (*_ADDITIONS, *_TRANSPARENT) and (long_sum := self._longest_sum(node)):
            if (factors := _factors(node, operands)) is not None:
                least, most = _sizes(factors)
                long_sum = replace(
                    long_sum, smallest=long_sum.smallest * least, largest=long_sum.largest * most
                )
            self._sums[node.output[0]] = long_sum

    def _longest_sum(self, node: "proto.NodeProto") -> _Sum | None:
        sums = (self._sums[name] for name in node.input if name in self._sums)
        return max(sums, key=lambda long_sum: long_sum.roundings, default=None)

    def widened(
        self, node: "proto.NodeProto", operands: Sequence[Any], result: Tensor, dtype: np.dtype
    ) -> Tensor:
        """The node's result, with room for what a fused kernel computes in its place."""
        long_sum = self._sums.get(node.output[0])
        if long_sum and dtype != np.float16 and _factors(node, operands) is not None:
            result = _with_folded_weights(result, long_sum, dtype)
        if node.op_type in ("Pow", "Mul") and (found := self._centred(node)):
            x, count = found
            result = result.within(x * x, variance_error(count, dtype))
        scalars = [v for v in operands if isinstance(v, np.ndarray) and v.size == 1]
        if node.op_type not in ("Add", "Sub", "Mul", "Div") or not scalars:
            return result
        constant = float(scalars[0].item())
        shift = self._replacement_error(node.op_type, constant, dtype)
        if not shift:
            return result
        if node.op_type in ("Add", "Sub"):
            return result.within(result.builder.constant(np.ones(result.shape)), shift)
        return result.within(result, 2 * shift / abs(constant))

    def _replacement_error(self, operator: str, constant: float, dtype: np.dtype) -> float:
        """How far the number that the runtime uses may be from a scalar constant."""
        shift, is_factor = 0.0, operator in ("Mul", "Div")
        if self._operators & {"Erf", "Tanh"}:
            nearest = min(abs(constant - ideal) / ideal for ideal in _GELU_CONSTANTS)
            shift = nearest * abs(constant) if nearest < _GELU_MATCH else 0.0
        if dtype == np.float64:
            in_float32 = float(np.float32(constant))
            if in_float32 == float(is_factor):  # it is taken to do nothing, and removed
                shift += abs(constant - in_float32)
            elif is_factor and self._operators & {"MatMul", "Sigmoid"}:
                # It becomes an attribute, and those are float32. Several may be multiplied up.
                is_power_of_two = abs(math.frexp(constant)[0]) == 0.5 and in_float32 == constant
                if not is_power_of_two:
                    shift += abs(constant - in_float32) + abs(constant) * 2.0**-23
            elif operator == "Add" and self._operators >= {"ReduceMean", "Sqrt"}:
                shift += abs(constant - in_float32)  # so does a layer normalisation's epsilon
        return shift

    def _check_variance(self, root: "proto.NodeProto") -> None:
        """The runtime takes any power for the square of a spelt-out layer normalisation."""
        node = root
        for operator in ("Add", "ReduceMean", "Pow"):
            sources = filter(None, map(self._source, node.input))
            if (found := next((s for s in sources if s.op_type == operator), None)) is None:
                return
            node = found
        if self._centred(node) and node.output[0] not in self._squares:
            raise ValueError("onnxruntime may take this root of a central moment for a variance's")

    def _centred(self, node: "proto.NodeProto") -> tuple[Tensor, int] | None:
        """If the node squares x - mean(x): that x, and how many numbers each mean is taken of."""
        if node.op_type == "Mul" and node.input[0] != node.input[1]:
            return None
        difference = self._source(node.input[0])
        if difference is None or difference.op_type != "Sub":
            return None
        average = self._source(difference.input[1])
        if average is None or average.op_type != "ReduceMean":
            return None
        x, mean = (self._values.get(name) for name in difference.input)
        if not isinstance(x, Tensor) or mean is None:
            return None
        return x, x.size // mean.size

    def _source(self, name: str) -> "proto.NodeProto | None":
        """The node that computes a tensor, past any that only copy it."""
        node = self._producers.get(name)
        while node is not None and node.op_type in ("Cast", "Dropout", "Identity"):
            node = self._producers.get(node.input[0])
        return node
