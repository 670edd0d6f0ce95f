"""Back-substitution: the one backward walk."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polypath import rounding
from polypath.bounds.domain import Forms
from polypath.bounds.relaxed import Relaxed, RelaxedGraph, require_proof
from polypath.graph import Activation, Linear
from polypath.graph.activations.function import Path
from polypath.graph.nodes import accumulate
from polypath.kernels import breadth

_MOST_COEFFICIENTS = 1 << 22  # at one node, in one walk


class Walk(NamedTuple):
    """start >= coefficients.values + constant - error, over the nodes where the walk stopped."""

    coefficients: dict[int, np.ndarray]
    constant: Any
    error: Any

    def at_input(
        self, relaxed: RelaxedGraph, shape: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The linear form of a whole walk that had rows of this shape."""
        inputs = relaxed.graph.inputs
        coefficients = self.coefficients.get(0, np.zeros(inputs, relaxed.dtype))
        constant = np.empty(shape, relaxed.dtype, like=coefficients)
        constant[...] = self.constant - self.error
        if isinstance(relaxed, Relaxed):
            constant = rounding.down(constant)
        return np.broadcast_to(coefficients, (*shape, inputs)), constant


class Line(NamedTuple):
    """Stands in for a relaxation: one line for each neuron, whatever its coefficient's sign."""

    slope: np.ndarray
    arity: int = 1
    offset: np.ndarray | None = None

    def backward(self, a: np.ndarray, alpha: None) -> tuple[np.ndarray, Any]:
        coefficients = a * self.slope if self.arity == 1 else np.tile(a * self.slope, self.arity)
        return coefficients, 0.0 if self.offset is None else a @ self.offset


def substitute(
    relaxed: RelaxedGraph,
    pending: dict[int, np.ndarray],
    alphas: Mapping[int, np.ndarray],
    tape: dict[int, np.ndarray] | None = None,
    stop: int = 0,
) -> Walk:
    """Bound a linear function of some nodes from below, by one of the nodes up to `stop`.

    `pending` holds its coefficients (..., rows, neurons) by node, and is used up. `tape` receives
    the coefficients that reach each activation.
    """
    constant: Any = 0
    error: Any = 0
    if isinstance(relaxed, Relaxed):
        error = relaxed.underflow
        for index in pending.keys() - relaxed.relaxations.keys() - {0}:
            error = error + np.abs(pending[index]) @ relaxed.errors[index]
    for index in range(max(pending, default=0), stop, -1):
        if (a := pending.pop(index, None)) is None:
            continue
        node = relaxed.graph.nodes[index]
        if isinstance(node, Linear):
            constant = constant + a @ node.bias
            for source, operator in node.terms:
                accumulate(pending, source, operator.T(a))
        elif isinstance(node, Activation):
            if isinstance(relaxed, Relaxed):
                error = error + np.abs(a) @ relaxed.errors[index]
            if tape is not None:
                tape[index] = a
            coefficients, offset = relaxed.relaxations[index].backward(a, alphas[index])
            constant = constant + offset
            accumulate(pending, node.source, coefficients)
    return Walk(pending, constant, error)


def substitute_neurons(
    relaxed: RelaxedGraph,
    target: int,
    neurons: np.ndarray,
    signs: np.ndarray,
    alphas: Mapping[int, np.ndarray],
    **options: Any,
) -> Walk:
    """`substitute` from `signs * target[neurons]`, whose first step needs no product."""
    node = relaxed.graph.linear(target)
    signs = signs.astype(relaxed.dtype)
    flat = np.asarray(neurons.ravel(), like=relaxed.region.lower)
    pending: dict[int, np.ndarray] = {}
    for source, operator in node.terms:
        rows = operator.rows(flat).reshape(*neurons.shape, operator.shape[1])
        accumulate(pending, source, signs[..., None] * rows)
    walk = substitute(relaxed, pending, alphas, **options)
    error = walk.error + relaxed.errors[target][neurons] if isinstance(relaxed, Relaxed) else 0
    return Walk(walk.coefficients, walk.constant + signs * node.bias[neurons], error)


def path_alphas(relaxed: RelaxedGraph, paths: Sequence[Path]) -> dict[int, np.ndarray]:
    """For each activation (paths, 1, batch, neurons)."""
    return {
        index: np.stack([relaxation.alpha(path) for path in paths])[:, None]
        for index, relaxation in relaxed.relaxations.items()
    }


def linear_bounds(relaxed: Relaxed, wanted: np.ndarray, paths: Sequence[Path]) -> Forms:
    """Each path's form below the outputs `wanted` (batch, rows)."""
    require_proof(relaxed)
    graph, alphas = relaxed.graph, path_alphas(relaxed, paths)
    widest = max(node.size for node in graph.nodes)
    coefficients = _MOST_COEFFICIENTS * min(breadth(relaxed.region.lower), 32)
    step = max(1, coefficients // (len(paths) * len(wanted) * widest))
    parts = []
    for start in range(0, max(1, wanted.shape[1]), step):
        rows = wanted.T[start : start + step]
        walk = substitute_neurons(relaxed, graph.output, rows, np.ones(1), alphas)
        parts.append(walk.at_input(relaxed, (len(paths), *rows.shape)))
    return Forms(*(np.concatenate(arrays, 1) for arrays in zip(*parts, strict=True)))
