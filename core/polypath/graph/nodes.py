"""A network as a list of flat vectors, each computed from earlier ones."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from polypath import rounding
from polypath.graph.activations.function import Function
from polypath.graph.operators import COPY_COST, Dense, Operator, Sparse

NEURON_COST = 4 * COPY_COST  # the elementwise work on one neuron in one pass, in multiply-adds
_NARROW, _WIDENING = 64, 16  # the most neurons before a widening, and its least factor
_WORTH_KEEPING = 1 << 15  # neurons; a larger node's error terms cost memory and save little time

Values = Sequence[np.ndarray] | Mapping[int, np.ndarray]  # by node
_ErrorTerms = tuple[float, np.ndarray, np.ndarray]  # a factor on the products, a constant, |bias|


@dataclass(frozen=True)
class Input:
    size: int
    sources = ()


@dataclass(frozen=True, eq=False)
class Linear:
    """The sum of operators on earlier nodes, plus a bias.

    Folding constants rounds, so the true value may be off by `error`, plus `drift` times the sum
    of the sizes of the products.
    """

    terms: tuple[tuple[int, Operator], ...]
    bias: np.ndarray
    error: np.ndarray
    drift: float = 0.0
    places: np.ndarray | None = None  # neurons with close numbers here read much the same inputs
    ceiling: float = np.inf  # where the model's own arithmetic may overflow, and nothing is known

    @property
    def size(self) -> int:
        return len(self.bias)

    @property
    def sources(self) -> list[int]:
        return [source for source, _ in self.terms]

    @cached_property
    def is_gather(self) -> bool:
        """Whether each neuron merely rescales one other."""
        operators = [operator for _, operator in self.terms]
        counts = [operator.counts for operator in operators if isinstance(operator, Sparse)]
        return len(counts) == len(operators) and bool(np.all(sum(counts) <= 1))

    @cached_property
    def is_copy(self) -> bool:
        """Whether it only spreads out fewer neurons, which are the better place for bounds."""
        sparse = all(isinstance(operator, Sparse) for _, operator in self.terms)
        spreads = self.size > 6 * sum(operator.shape[1] for _, operator in self.terms)
        return self.is_gather or (sparse and spreads)

    def combine(self, values: Values, absolute: bool = False) -> np.ndarray:
        """The sum of the terms, or of their absolute values, given each earlier node's value."""
        parts = [(op.absolute if absolute else op)(values[source]) for source, op in self.terms]
        if not parts:
            return np.zeros((*values[0].shape[:-1], self.size), self.bias.dtype, like=values[0])
        total = parts.pop()
        for part in parts:
            total += part
        return total

    def size_and_error(
        self, magnitudes: Values, nodes: int, forward_only: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """A bound on the node's size, and on the error of passing through it in either direction.

        `magnitudes` bound the sizes of earlier nodes, and `nodes` how often any is accumulated.
        """
        factor, fixed, bias = self._error_terms(nodes, forward_only)
        products = self.combine(magnitudes, absolute=True)
        error = factor * products + fixed
        if self.ceiling < np.inf:
            error[products + bias + error > self.ceiling] = np.inf
        return products + bias + error, error

    slack = size_and_error  # the name that plugins of API version 1 may use too

    def _error_terms(self, nodes: int, forward_only: bool) -> _ErrorTerms:
        if terms := self._known_error_terms.get((nodes, forward_only)):
            return terms
        dtype, bias = self.bias.dtype, np.abs(self.bias)
        fan = sum(operator.fan for _, operator in self.terms) + nodes
        summed = fan if forward_only else fan + self.size  # a backward walk adds up all the biases
        fixed = rounding.gamma(summed, dtype) * (bias + self.error) + self.error
        fixed += fan * rounding.underflow(dtype)
        terms = rounding.gamma(fan, dtype) + 2 * self.drift, fixed, bias
        if self.size <= _WORTH_KEEPING:
            self._known_error_terms[nodes, forward_only] = terms
        return terms

    @cached_property
    def _known_error_terms(self) -> dict[tuple[int, bool], _ErrorTerms]:
        return {}

    @cached_property
    def float32(self) -> "Linear":
        """In float32, with what the conversion loses added to `error` and `drift`."""

        def cast(weights: np.ndarray) -> np.ndarray:
            sizes = np.abs(weights)
            tiny.append(((sizes < rounding.underflow(np.float32)) & (sizes > 0)).any())
            return weights.astype(np.float32, copy=False)

        tiny: list[bool] = []
        terms, bias = tuple((s, op.map(cast)) for s, op in self.terms), self.bias.astype(np.float32)
        error = rounding.cast_up(self.error + 2 * np.abs(self.bias - bias), np.float32)
        # The loss is relative only as long as no weight underflows.
        drift = np.inf if any(tiny) else self.drift + float(np.finfo(np.float32).eps) / 2
        return replace(self, terms=terms, bias=bias, error=error, drift=drift)


@dataclass(frozen=True)
class Activation:
    source: int  # always a Linear node
    function: Function
    size: int

    @property
    def sources(self) -> tuple[int]:
        return (self.source,)


Node = Input | Linear | Activation


def renumbered(node: Node, numbers: Mapping[int, int] | Sequence[int]) -> Node:
    """The node, reading from its sources' new numbers."""
    if isinstance(node, Linear):
        return replace(node, terms=tuple((numbers[s], operator) for s, operator in node.terms))
    return replace(node, source=numbers[node.source]) if isinstance(node, Activation) else node


class Graph:
    """Node 0 is the input, and the last node, always Linear, is the output."""

    def __init__(self, nodes: Sequence[Node], is_folded: bool = False) -> None:
        """`is_folded` says that its stable neurons are folded away, and that it is still large."""
        self.nodes, self.is_folded = tuple(nodes), is_folded
        self.output = len(nodes) - 1
        self.activations = {i: n for i, n in enumerate(nodes) if isinstance(n, Activation)}

    @property
    def inputs(self) -> int:
        return self.nodes[0].size

    @property
    def outputs(self) -> int:
        return self.nodes[-1].size

    def linear(self, index: int) -> Linear:
        node = self.nodes[index]
        assert isinstance(node, Linear)
        return node

    @cached_property
    def functions(self) -> dict[int, list[Function]]:
        """The functions applied to each node that feeds an activation."""
        functions: dict[int, list[Function]] = {}
        for node in self.activations.values():
            functions.setdefault(node.source, []).append(node.function)
        return functions

    @cached_property
    def readers(self) -> list[list[int]]:
        """For each node, the later ones that read it, in order."""
        readers: list[list[int]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for source in set(node.sources):
                readers[source].append(index)
        return readers

    @cached_property
    def cuts(self) -> list[int]:
        """The input, and the activations through which all paths lead."""
        cuts, farthest = [0], 0
        for index, readers in enumerate(self.readers):
            if farthest <= index and index in self.activations:
                cuts.append(index)
            farthest = max([farthest, *readers])
        return cuts

    @cached_property
    def widenings(self) -> set[int]:
        """The nodes that spread one narrow hidden layer over a far wider one, by a dense matrix."""
        found = set()
        for index, node in enumerate(self.nodes):
            match node:
                case Linear(terms=((source, Dense(shape=(wide, narrow))),)) if source:
                    if narrow <= min(_NARROW, wide // _WIDENING):
                        found.add(index)
        return found

    def last_read_by(self, index: int) -> list[int]:
        """The nodes, other than the input, that a forward pass can forget after this one."""
        sources = set(self.nodes[index].sources) - {0}
        return [source for source in sources if self.readers[source][-1] == index]

    @property
    def is_piecewise_linear(self) -> bool:
        return all(node.function.has_phases for node in self.activations.values())

    def stable_above(self, node: int) -> float:
        """A neuron of this node gains nothing from a bound on it, or its negation, above this."""
        return max((f.stable_above for f in self.functions.get(node, ())), default=np.inf)

    @cached_property
    def bounded(self) -> list[int]:
        """The nodes that carry bounds: those that feed activations, and the output.

        So do the nodes that these merely copy from, as there each neuron is bounded only once.
        """
        nodes = {*self.functions, self.output}
        for index in range(self.output - 1, 0, -1):
            if index in nodes and self.linear(index).is_copy:
                nodes.update(
                    s for s in self.nodes[index].sources if isinstance(self.nodes[s], Linear)
                )
        return sorted(nodes)

    @cached_property
    def columns(self) -> dict[int, slice]:
        """Where each bounded node lies when they are all put side by side."""
        return self._side_by_side(self.bounded)

    @cached_property
    def alphas(self) -> dict[int, slice]:
        """The same for the activations."""
        return self._side_by_side(list(self.activations))

    def _side_by_side(self, indices: list[int]) -> dict[int, slice]:
        edges = itertools.accumulate((self.nodes[index].size for index in indices), initial=0)
        return dict(zip(indices, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))

    @cached_property
    def costs(self) -> list[int]:
        """For each node, the time to take one row through it, in multiply-adds."""
        return [
            sum(operator.cost + COPY_COST * operator.shape[1] for _, operator in node.terms)
            if isinstance(node, Linear)
            else NEURON_COST * node.size
            for node in self.nodes
        ]

    @cached_property
    def float32(self) -> "Graph":
        """The graph in float32, which is twice as fast and has larger error terms."""
        return Graph([node.float32 if isinstance(node, Linear) else node for node in self.nodes])

    def then(self, other: "Graph") -> "Graph":
        """This graph's output as the other's input."""
        numbers = range(self.output, self.output + len(other.nodes))
        return Graph([*self.nodes, *(renumbered(node, numbers) for node in other.nodes[1:])])

    def evaluate(self, x: np.ndarray) -> list[np.ndarray]:
        """The value of every node at the points `x` (points, inputs)."""
        values = [x]
        for node in self.nodes[1:]:
            if isinstance(node, Linear):
                values.append(node.combine(values))
                values[-1] += node.bias
            elif isinstance(node, Activation):
                values.append(node.function.value(values[node.source]))
        return values

    def gradient(self, values: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
        """The gradient of `rows` (..., points, outputs) times the output, at evaluated points."""
        return self.backward(
            rows, lambda index, node, a: node.function.gradient(values[node.source], a)
        )

    def backward(
        self,
        rows: np.ndarray,
        through: Callable[[int, Activation, np.ndarray], np.ndarray],
        transposed: Callable[[Linear, Operator, np.ndarray], np.ndarray] = lambda _, op, a: op.T(a),
    ) -> np.ndarray:
        """The chain rule from the output to the input, with a step given for each kind of node."""
        pending = {self.output: rows}
        for index in range(self.output, 0, -1):
            node = self.nodes[index]
            if (a := pending.pop(index, None)) is None:
                continue
            if isinstance(node, Linear):
                for source, operator in node.terms:
                    accumulate(pending, source, transposed(node, operator, a))
            elif isinstance(node, Activation):
                accumulate(pending, node.source, through(index, node, a))
        return pending[0] if pending else np.zeros((*rows.shape[:-1], self.inputs), rows.dtype)


def accumulate(pending: dict[int, np.ndarray], node: int, part: np.ndarray) -> None:
    """Add to a node's coefficients. `part` must be the caller's to give away."""
    if (earlier := pending.get(node)) is None:
        pending[node] = part
    elif earlier.shape == part.shape:
        pending[node] = np.add(part, earlier, out=part)
    else:
        pending[node] = part + earlier
