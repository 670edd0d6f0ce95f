"""Tensors that build a graph as one computes with them. Lowering rules are written in these.

A tensor is an array of indices into an affine expression that is not yet a node. Shape operators
only move the indices, and constants fold into the expression, so neither adds work to a proof.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polypath import rounding
from polypath.graph import (
    RELU,
    Activation,
    Convolution,
    Curve,
    Dense,
    Function,
    Graph,
    Linear,
    Operator,
    Sparse,
)
from polypath.graph.activations.guard import FINITE
from polypath.graph.activations.product import PRODUCT
from polypath.graph.curves import power
from polypath.graph.operators import distinct, is_everything, renumbering
from polypath.graph.tiled import Tiled
from polypath.model import expressions
from polypath.model.expressions import exactly
from polypath.model.node_store import NodeStore
from polypath.model.numpy_api import NumpyApi, broadcast, concatenate

__all__ = ["Builder", "Tensor", "Value", "broadcast", "check_size", "concatenate", "rearrange"]

MAX_ELEMENTS = 2**26  # of any one tensor
_NOISE_DRIFT = 2.0**20  # see `Tensor.within`; large, but its inverse is far from underflow
# An expression with more terms becomes a node before anything is built on it. Otherwise each of n
# residual blocks would repeat the sum of all before it, which is n^2 / 2 terms in all.
_MAX_TERMS = 16
# Each part of a concatenation is a term as long as the whole, so more are joined in groups.
_MAX_PARTS = 64
# A constant matrix is kept sparse if it has so many cells, of which at most this share is not zero.
_SPARSE_CELLS, _SPARSE_SHARE = 1 << 12, 1 / 25
_HUGE_CELLS = 1 << 25  # a larger matrix stays in float32, as its copies would take gigabytes


def check_size(shape: Sequence[int] | np.ndarray) -> None:
    if math.prod(map(int, shape)) > MAX_ELEMENTS:
        sizes = list(map(int, shape))
        raise ValueError(
            f"a tensor of shape {sizes} exceeds the limit of {MAX_ELEMENTS:,} elements"
        )


class Builder(NodeStore):
    """Makes the tensors of one graph, and knows whose rounding they have to cover."""

    def __init__(self, inputs: int, rounding: bool = False) -> None:
        super().__init__(inputs)
        self.rounding = rounding  # whether the models' own rounding is to be covered
        self.arithmetic: np.dtype | None = None  # then, the type in which this ONNX node rounds
        self.roundings = 0  # and how many roundings one of its values may have been through
        self.orders: dict[Linear, Tensor] = {}  # see `Tensor.ordered_like`

    def tensor(self, number: int) -> "Tensor":
        return Tensor(self, self.whole(number), np.arange(self.nodes[number].size))

    def constant(self, value: Any) -> "Tensor":
        if isinstance(value, Tensor):
            return value
        bias = np.asarray(value, float)
        expression = Linear((), bias.ravel(), np.zeros(bias.size))
        return Tensor(self, expression, np.arange(bias.size).reshape(bias.shape))

    def concatenate(self, tensors: Sequence["Tensor"], axis: int) -> "Tensor":
        if all(tensor.expression is tensors[0].expression for tensor in tensors):
            index = np.concatenate([tensor.index for tensor in tensors], axis)
            return Tensor(self, tensors[0].expression, index)
        starts = np.cumsum([0] + [tensor.size for tensor in tensors])
        check_size(starts[-1:])
        parts = [tensor._open() for tensor in tensors]
        joined = self._stack([part if part.is_gather else self.lookup(part) for part in parts])
        indices = [
            at + np.arange(t.size).reshape(t.shape) for at, t in zip(starts, tensors, strict=False)
        ]
        return Tensor(self, joined, np.concatenate(indices, axis))

    def _stack(self, parts: Sequence[Linear]) -> Linear:
        sources = {source for part in parts for source in part.sources}
        if min(len(parts), len(sources)) <= _MAX_PARTS:
            return expressions.stack(parts)
        groups = [parts[start : start + _MAX_PARTS] for start in range(0, len(parts), _MAX_PARTS)]
        return self._stack([self.lookup(expressions.stack(group)) for group in groups])

    def graph(self, output: "Tensor") -> Graph:
        return self.graph_of(output.flat())


class Tensor(NumpyApi):
    """A value that depends on the input. Arithmetic broadcasts, and mixes with NumPy arrays."""

    def __init__(self, builder: Builder, expression: Linear, index: np.ndarray) -> None:
        check_size(np.shape(index))
        self.builder, self.expression, self.index = builder, expression, np.asarray(index)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    @property
    def ndim(self) -> int:
        return self.index.ndim

    @property
    def size(self) -> int:
        return self.index.size

    def rearrange(self, function: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        """Apply any NumPy function that only moves, drops or repeats elements."""
        return Tensor(self.builder, self.expression, function(self.index))

    def __getitem__(self, key: Any) -> "Tensor":
        return self.rearrange(lambda index: index[key])

    def reshape(self, *shape: Any) -> "Tensor":
        return self.rearrange(lambda index: index.reshape(*shape))

    def _with(self, expression: Linear) -> "Tensor":
        return Tensor(self.builder, expression, np.arange(self.size).reshape(self.shape))

    def flat(self) -> Linear:
        """An expression for exactly these elements, in row-major order."""
        columns = self.index.ravel()
        if is_everything(columns, self.expression.size):
            return self.expression
        if self._is_light():
            return expressions.rows_of(self.expression, columns)
        return self.builder.gather(self.builder.node(self.expression), columns)

    def _is_light(self) -> bool:
        """Whether the expression is as cheap to repeat as to look up."""
        x = self.expression
        return len(x.terms) <= _MAX_PARTS and x.is_gather and not self.builder.is_node(x)

    def _open(self) -> Linear:
        """Like `flat`, but to be built upon: what is already a node is not computed again."""
        expression = self.flat()
        is_long = len(expression.terms) > _MAX_TERMS and not self._is_light()
        if is_long or self.builder.is_node(expression):
            return self.builder.lookup(expression)
        return expression

    def node(self) -> int:
        """The node that holds exactly these elements."""
        return self.builder.node(self.flat())

    def limited(self, ceiling: float) -> "Tensor":
        """The same value, but with nothing known of it wherever its size may exceed `ceiling`."""
        node = replace(self._open(), ceiling=ceiling)
        return self.builder.tensor(self.builder.add(node)).reshape(self.shape)

    def settled(self) -> "Tensor":
        """The same value as a node, so that what is done next does not fold into it."""
        return self.builder.tensor(self.node()).reshape(self.shape)

    def stored(self) -> tuple["Tensor", np.ndarray]:
        """A flat tensor that costs no copy, and the distinct places of these elements in it."""
        whole = np.arange(self.expression.size)
        if self._is_light() or np.bincount(self.index.ravel()).max(initial=0) > 1:
            return self.reshape(-1), np.arange(self.size).reshape(self.shape)
        return Tensor(self.builder, self.expression, whole), self.index

    def equals(self, other: "Tensor") -> bool:
        """Whether the two are known to be the same value."""
        same = self.builder.same(self.expression, other.expression)
        return same and np.array_equal(self.index, other.index)

    def constants(self) -> np.ndarray:
        """The exact value of each element that does not depend on the input, and NaN elsewhere."""
        x = self.expression
        if self.builder.is_node(x):
            node = self.builder.nodes[self.builder.node(x)]
            x = node if isinstance(node, Linear) else x
        return np.where(expressions.varying(x) | (x.error > 0), np.nan, x.bias)[self.index]

    def is_rectified(self) -> bool:
        """Whether each element is plainly a ReLU's output, or zero."""
        x = self.expression
        return not (x.bias.any() or x.error.any()) and all(
            getattr(self.builder.nodes[source], "function", None) is RELU
            and isinstance(operator, Sparse)
            and (operator.weight > 0).all()
            for source, operator in x.terms
        )

    def require_finite(self) -> None:
        """If the model's rounding is covered, prove nothing where this value may have overflowed.

        A rule calls this before a step that would hide an infinity or a NaN from the bounds.
        """
        if self.builder.rounding and self.size:
            self.builder.guard(self.builder.linear_node(self.flat()), FINITE)

    def require_finite_for(self, weights: np.ndarray) -> None:
        """Call this before multiplying by constant weights.

        A runtime makes NaN of zero times an infinity, where our operators skip a zero weight.
        """
        if self.builder.arithmetic is not None and not weights.all():
            self.require_finite()

    def within(self, size: "Tensor", factor: float, mixing: Sparse | None = None) -> "Tensor":
        """Any value within `factor` |size| of this one, or within `factor` |mixing| |size|.

        The difference is a node whose weights are next to nothing, but whose drift is huge.
        """
        if mixing is None:
            size = size.rearrange(lambda index: np.broadcast_to(index, self.shape))
            mixing = Sparse.gather(np.arange(self.size), self.size)
        operator = mixing.scaled(np.full(self.size, factor / _NOISE_DRIFT))
        noise = exactly([(size.node(), operator)], self.size, drift=_NOISE_DRIFT + 2)
        noise_term = self.builder.gather(self.builder.add(noise), np.arange(self.size))
        return self._with(expressions.add(self._open(), noise_term))

    def ordered_like(self, logits: "Tensor") -> "Tensor":
        """Note that along the last axis, elements compare as those of `logits` do."""
        result = self._with(self.flat())
        if not self.builder.rounding:  # rounded outputs can tie where the logits do not
            self.builder.orders[result.expression] = logits
        return result

    def argument_of(self, function: Function) -> "Tensor | None":
        """The tensor that this is `function` of, if it is."""
        if self.builder.is_node(self.expression):
            node = self.builder.nodes[self.builder.node(self.expression)]
            if isinstance(node, Activation) and node.function is function:
                return self.builder.tensor(node.source)[self.index]
        return None

    def __add__(self, other: Any) -> "Tensor":
        a, b = broadcast(self, self.builder.constant(other))
        x, y = a._open(), b._open()
        is_zero = any(not (part.terms or part.bias.any() or part.error.any()) for part in (x, y))
        total = a._with(expressions.add(x, y))
        return total if is_zero else total.rounded()

    __radd__ = __add__

    def __neg__(self) -> "Tensor":
        return self.scale(-1.0)

    def __sub__(self, other: Any) -> "Tensor":
        if isinstance(other, Tensor) and self.builder.arithmetic is not None and self.equals(other):
            self.require_finite()
        return self + -self.builder.constant(other)

    def __rsub__(self, other: Any) -> "Tensor":
        return -self + other

    def __mul__(self, other: Any) -> "Tensor":
        if not isinstance(other, Tensor):
            return self.scale(other)
        a, b = broadcast(self, other)
        if a.equals(b):
            return a.apply(power(2))
        for x, y in ((a, b), (b, a)):
            if not y.expression.terms and not y.expression.error.any():
                return x.scale(y.expression.bias[y.index])
        operands = concatenate([a.reshape(-1), b.reshape(-1)], 0)
        number = self.builder.add(Activation(self.builder.add(operands._open()), PRODUCT, a.size))
        return self.builder.tensor(number).reshape(a.shape).rounded()

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Tensor":
        if isinstance(divisor, Tensor):
            return self * divisor.apply(power(-1))
        divisor = np.asarray(divisor, float)
        if not divisor.all():
            raise ValueError("division by zero")
        are_powers_of_two = (np.abs(np.frexp(divisor)[0]) == 0.5).all()
        return self.scale(1 / divisor, roundings=0 if are_powers_of_two else 1)

    def __rtruediv__(self, other: Any) -> "Tensor":
        return self.apply(power(-1)) * other

    def scale(self, factor: Any, roundings: int = 0) -> "Tensor":
        """Multiply by a constant, which is itself the result of so many rounded operations."""
        shape = np.broadcast_shapes(self.shape, np.shape(factor))
        tensor = self.rearrange(lambda index: np.broadcast_to(index, shape))
        factor = np.broadcast_to(np.asarray(factor, float), shape).ravel()
        if not roundings and (factor == 1).all():
            return tensor
        self.require_finite_for(factor)
        x = tensor._open()
        scaled = expressions.scale(x, factor, roundings)
        if scaled is None:
            scaled = expressions.scale(self.builder.lookup(x), factor, roundings)
        assert scaled is not None
        is_sign = not roundings and np.isin(factor, (-1, 0, 1)).all()
        return tensor._with(scaled) if is_sign else tensor._with(scaled).rounded()

    def rounded(self, terms: int = 0, library: Function | None = None) -> "Tensor":
        """As the model computes it, if that is to be covered: a sum of `terms` more products.

        `library` is the function that it came out of, which a runtime only approximates. The
        result is a node, so that nothing folds across the rounding.
        """
        builder, dtype = self.builder, self.builder.arithmetic
        if dtype is None:
            return self
        builder.roundings += terms + 1
        x, factor, scale = self._open(), rounding.model_gamma(builder.roundings, dtype), 0.0
        if library is not None:
            factor += rounding.library_error(dtype, getattr(library, "primitive", False))
            scale = getattr(library, "scale", 1.0)
        error = factor * (np.abs(x.bias) + x.error + scale)
        error += builder.roundings * rounding.underflow(dtype)
        node = replace(
            x, error=x.error + error, drift=x.drift + factor, ceiling=float(np.finfo(dtype).max)
        )
        return builder.tensor(builder.add(node)).reshape(self.shape)

    def relu(self) -> "Tensor":
        """Neurons that are equal or opposite share one ReLU, as relu(-z) = relu(z) - z.

        Networks that spell out maxima or identities are full of them.
        """
        x = self.expression
        twins = None if self.builder.is_node(x) else expressions.twins(x)
        if twins is None:
            return self.apply(RELU)
        first_twin, sign = twins
        kept, same = np.unique(first_twin, return_inverse=True)
        z = Tensor(self.builder, expressions.rows_of(x, kept), np.arange(len(kept)))
        return (z.apply(RELU)[same] - z[same] * (sign < 0))[self.index]

    def apply(self, function: Function) -> "Tensor":
        """An elementwise function of one operand."""
        used, index = self._used()
        expression = Tensor(self.builder, self.expression, used).flat()
        if function.is_step and not expression.error.any():
            # Error terms would blur a constant that sits right on a jump, so those are folded.
            varying = expressions.varying(expression)
            if not varying.all():
                parts = [self.builder.constant(function.value(expression.bias[~varying]))]
                if varying.any():
                    rest = Tensor(self.builder, expression, np.flatnonzero(varying))
                    parts.append(rest.apply(function))
                position = np.argsort(np.argsort(varying, kind="stable"))
                return concatenate(parts, 0)[position[index]]
        builder, source = self.builder, self.builder.linear_node(expression)
        curve = function if isinstance(function, Curve) else None
        if curve and curve.guard:
            builder.guard(source, curve.guard)
        # A bounded curve would hide an overflow, unless it is of a known range or of the input.
        hides = curve and curve.is_bounded and curve.least == -np.inf and expression.sources != [0]
        if hides and builder.rounding:
            builder.guard(source, FINITE)
        result = builder.tensor(builder.add(Activation(source, function, len(used))))
        if not function.is_exact and builder.arithmetic is not None:
            result = result._approximated(function, builder.tensor(source))
        return result[index]

    def _used(self) -> tuple[np.ndarray, np.ndarray]:
        """The neurons of the expression that occur, and the position of each element among them."""
        size = self.expression.size
        if 16 * self.size < size:  # sorting a few is quicker than a table of all
            used, index = np.unique(self.index, return_inverse=True)
            return used, index.reshape(self.shape)
        used = distinct(self.index, size)
        return used, renumbering(used, size)[self.index].astype(np.intp)

    def _approximated(self, function: Function, argument: "Tensor") -> "Tensor":
        """This value of `function`, as a runtime computes it in the model's arithmetic."""
        result, dtype = self.rounded(library=function), self.builder.arithmetic
        if not isinstance(function, Curve) or function.primitive:
            return result
        if not function.is_bounded:
            # In z * gate(z), the gate's error is multiplied by z however small the result is.
            result = result.within(argument, rounding.library_error(dtype, primitive=False))
        if function.through_exp and dtype is not None and dtype != np.float32:
            result = result.limited(math.log(np.finfo(dtype).max) - 1)
        return result

    def transform(self, operator: Operator, places: np.ndarray | None = None) -> "Tensor":
        """Apply an operator to the flattened tensor. The result is flat."""
        size = operator.shape[0]
        expression = exactly([(self.node(), operator)], size, places=places)
        return Tensor(self.builder, expression, np.arange(size)).rounded(operator.terms)

    def mix(self, matrix: Sparse) -> "Tensor":
        """`transform` by a sparse matrix, which reads straight from where the elements are."""
        if self._is_light():
            return self.transform(matrix)
        source = self.builder.node(self.expression)
        width = self.expression.size
        entries = (matrix.row, self.index.ravel()[matrix.column], matrix.weight)
        if not np.diff(np.sort(entries[0] * width + entries[1])).all():  # twice in one row
            return self.transform(matrix)
        size, places = matrix.shape[0], self.builder.places(source)
        if places is not None:
            places, inherited = np.zeros(size, int), places
            places[matrix.row] = inherited[entries[1]]
        expression = exactly([(source, Sparse(entries, (size, width)))], size, places=places)
        return Tensor(self.builder, expression, np.arange(size)).rounded(matrix.terms)

    def times_matrix(self, matrix: np.ndarray) -> "Tensor":
        """(..., n) times a constant (n, m)."""
        if self.shape[-1:] != matrix.shape[:1]:
            raise ValueError(f"cannot multiply shapes {list(self.shape)} and {list(matrix.shape)}")
        (inner, outer), count = matrix.shape, math.prod(self.shape[:-1])
        shape = (*self.shape[:-1], outer)
        check_size(shape)
        self.require_finite_for(matrix)
        if count > 1:
            inputs, outputs = (np.arange(count * n).reshape(count, n) for n in (inner, outer))
            kernel, sizes = matrix.astype(float)[None], (outputs.size, inputs.size)
            shared = Convolution.over(kernel, [1], inputs, outputs, sizes)
            return self.transform(shared, outputs.ravel() // outer).reshape(shape)
        if matrix.size > _HUGE_CELLS and matrix.dtype == np.float32:
            return self.transform(Tiled.whole(matrix.T)).reshape(shape)
        operator: Dense | Sparse
        nonzero = matrix != 0
        if matrix.size > _SPARSE_CELLS and np.count_nonzero(nonzero) < matrix.size * _SPARSE_SHARE:
            columns, rows = np.divmod(np.flatnonzero(nonzero), outer)
            operator = Sparse((rows, columns, matrix[columns, rows].astype(float)), (outer, inner))
        else:
            operator = Dense(np.ascontiguousarray(matrix.T, float))
        if self.builder.arithmetic is None:
            expression = expressions.compose(operator, self._open())
            if expression is not None:
                return Tensor(self.builder, expression, np.arange(outer).reshape(shape))
        places = np.arange(outer) if isinstance(operator, Sparse) else None
        return self.transform(operator, places).reshape(shape)

    def sum_of_last(self) -> "Tensor":
        count, columns = math.prod(self.shape[:-1]), np.arange(self.size)
        entries = (columns // max(1, self.shape[-1]), columns, np.ones(self.size))
        return self.mix(Sparse(entries, (count, self.size))).reshape(self.shape[:-1])

    def max_of_last(self) -> "Tensor":
        """A balanced tree of max(a, b) = b + relu(a - b). Dominated inputs give stable ReLUs."""
        level = self
        while (count := level.shape[-1]) > 1:
            a, b = level[..., 0 : count - 1 : 2], level[..., 1::2]
            pairs = b + (a - b).apply(RELU)
            level = concatenate([pairs, level[..., -1:]], -1) if count % 2 else pairs
        return level[..., 0]


Value = Tensor | np.ndarray


def rearrange(value: Value, function: Callable[[np.ndarray], np.ndarray]) -> Any:
    return value.rearrange(function) if isinstance(value, Tensor) else function(value)
