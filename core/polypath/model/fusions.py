"""What onnxruntime's default graph optimisations can do to the rounding of a model.

Most of them only regroup products, and the error terms of the single operators allow for that.
These do more:

- A sum of products starts from whatever is added to it afterwards (MatMul or Gemm with Add, Sum or
  BatchNormalization, and Conv with those), so that addend goes through all the sum's roundings.
- A scalar constant is replaced by a close one: by its float32 value, or by the constant of a Gelu.
- A spelt-out layer normalisation becomes one kernel, which takes E[x^2] - E[x]^2 as the variance.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polypath import rounding
from polypath.model.schema import proto
from polypath.model.tensor import Tensor, Value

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


class Fusions:
    """Follows one model's nodes as they are lowered, in order."""

    def __init__(self, nodes: Sequence["proto.NodeProto"], values: Mapping[str, Value]) -> None:
        self._values = values  # by name, as far as they are computed
        self._producers = {name: node for node in nodes for name in node.output}
        self._operators = {node.op_type for node in nodes}
        self._lengths: dict[str, int] = {}  # by tensor: the roundings of a sum that may still grow

    def roundings_before(self, node: "proto.NodeProto") -> int:
        """How many roundings the node's operands may go through, beyond those of its own."""
        return self._longest_sum(node) if node.op_type in _ADDITIONS else 0

    def note(self, node: "proto.NodeProto", roundings: int) -> None:
        """Take note that the node has been lowered, with so many roundings."""
        if node.op_type in _LONG_SUMS:
            self._lengths[node.output[0]] = roundings
        elif node.op_type in _ADDITIONS or node.op_type in _TRANSPARENT:
            self._lengths[node.output[0]] = self._longest_sum(node)

    def _longest_sum(self, node: "proto.NodeProto") -> int:
        return max(self._lengths.get(name, 0) for name in node.input)

    def widened(
        self, node: "proto.NodeProto", operands: Sequence[Any], result: Tensor, dtype: np.dtype
    ) -> Tensor:
        """The node's result, with room for what a fused kernel computes in its place."""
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
            single = float(np.float32(constant))
            if single == float(is_factor):  # it is taken to do nothing, and removed
                shift += abs(constant - single)
            elif is_factor and self._operators & {"MatMul", "Sigmoid"}:
                # It becomes an attribute, and those are float32. Several may be multiplied up.
                is_power_of_two = abs(math.frexp(constant)[0]) == 0.5 and single == constant
                if not is_power_of_two:
                    shift += abs(constant - single) + abs(constant) * 2.0**-23
            elif operator == "Add" and self._operators >= {"ReduceMean", "Sqrt"}:
                shift += abs(constant - single)  # so does a layer normalisation's epsilon
        return shift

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
