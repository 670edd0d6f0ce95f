"""Shrinking a graph to what still matters in one region.

Dead neurons drop out everywhere. Beyond a cut, active ReLUs are linear and fold away too, so that
each remaining layer is a dense function of the layers before it. That is the shape BLAS likes best,
but it grows with the square of the unstable neurons, so the cut goes where the cost is least.
"""

from dataclasses import dataclass, replace

import numpy as np

from polypath.bounds.backward import substitute_neurons
from polypath.bounds.forward import propagate
from polypath.bounds.region import Bounds, Box, Interval
from polypath.bounds.relaxed import Relaxed, require_proof
from polypath.graph import Activation, Dense, Graph, Linear, Node, Sparse
from polypath.graph.cone import Origin
from polypath.graph.nodes import NEURON_COST
from polypath.machine.budget import Budget


@dataclass(frozen=True)
class Condensed:
    """A graph that computes the chosen outputs of the original wherever `bounds` hold."""

    graph: Graph
    region: Box
    bounds: Bounds
    origin: Origin  # for each bounded node and the input: the original's node and neurons
    centre: np.ndarray  # (original inputs,)

    def restore(self, points: np.ndarray) -> np.ndarray:
        """Points (count, inputs) of this graph, as points of the original."""
        full = np.tile(self.centre, (len(points), 1))
        full[:, self.origin[0][1]] = points
        return full

    def relaxed(self) -> Relaxed:
        return Relaxed.of(self.graph, self.region, self.bounds)

    def expand(self, bounds: Bounds, original: Bounds) -> Bounds:
        """The original's bounds, improved by bounds found on this graph."""
        result = dict(original)
        for node, (lower, upper) in bounds.items():
            old, neurons = self.origin[node]
            if old in result:
                below, above = result[old] = result[old].map(np.copy)
                np.fmax.at(below[0], neurons, lower[0])
                np.fmin.at(above[0], neurons, upper[0])
        return result


def condense(relaxed: Relaxed, outputs: np.ndarray, budget: Budget) -> Condensed:
    """`relaxed` has one region."""
    require_proof(relaxed)
    pruned, origin = relaxed.cone(relaxed.graph.output, outputs)
    graph = pruned.graph
    unstable = {
        index: np.flatnonzero(node.function.unstable(*pruned.bounds[node.source])[0])
        if node.function.has_phases
        else np.arange(node.size)
        for index, node in graph.activations.items()
    }
    cut = min([0, *graph.activations, graph.output], key=lambda cut: _cost(graph, cut, unstable))
    bounds = pruned.bounds
    # An infinite error would stay in a folded layer, even for a part of the region that has none.
    if cut < graph.output and all(np.isfinite(error).all() for error in pruned.errors):
        graph, layers = _fold(pruned, cut, unstable, budget)
        bounds = {index: value for index, value in bounds.items() if index <= cut}
        for new, (old, neurons) in layers.items():
            bounds[new] = Interval(*(end[:, neurons] for end in pruned.bounds[old]))
        origin = origin | {
            new: (origin[old][0], origin[old][1][kept]) for new, (old, kept) in layers.items()
        }
    region = pruned.region
    if missing := set(graph.bounded) - bounds.keys():
        cheap = propagate(graph, region, bounds).bounds
        bounds = bounds | {node: cheap[node] for node in missing}
    bounds = {node: bounds[node] for node in graph.bounded}
    origin = {node: origin[node] for node in (0, *graph.bounded)}
    return Condensed(graph, region, bounds, origin, relaxed.region.middle[0])


def _cost(graph: Graph, cut: int, unstable: dict[int, np.ndarray]) -> float:
    later = graph.nodes[cut + 1 :]
    width = sum(graph.nodes[s].size for s in {s for n in later for s in n.sources if s <= cut})
    total = sum(graph.costs[: cut + 1])
    for index, node in graph.activations.items():
        if index > cut and (count := len(unstable[index]) * node.function.arity):
            total += (count + 10) * width + NEURON_COST * count
            width += len(unstable[index])
    return total + (cut < graph.output) * (graph.outputs + 10) * width


def _fold(
    relaxed: Relaxed, cut: int, unstable: dict[int, np.ndarray], budget: Budget
) -> tuple[Graph, Origin]:
    graph = relaxed.graph
    # To walk as if the unstable neurons were inputs, treat them as dead and note what reaches them.
    frozen = replace(relaxed, relaxations={})
    for index, node in graph.activations.items():
        active = np.ones((1, node.size))
        if node.function.has_phases:
            active *= relaxed.bounds[node.source].upper > 0
        active[:, unstable[index]] = 0
        frozen.relaxations[index] = _Passing(active, node.function.arity)  # type: ignore[assignment]
    nodes: list[Node] = list(graph.nodes[: cut + 1])
    layers: Origin = {}
    numbers: dict[int, int] = {}  # of the activations that are left

    def add_layer(target: int, neurons: np.ndarray) -> int:
        if target <= cut:  # its activation lies beyond the cut
            size = graph.nodes[target].size
            zeros = np.zeros(len(neurons))
            nodes.append(Linear(((target, Sparse.gather(neurons, size)),), zeros, zeros))
        else:
            nodes.append(_layer(frozen, target, neurons, cut, numbers, unstable, budget))
        layers[len(nodes) - 1] = target, neurons
        return len(nodes) - 1

    for index, node in graph.activations.items():
        if index > cut and len(neurons := unstable[index]):
            operands = np.concatenate([neurons + k * node.size for k in range(node.function.arity)])
            nodes.append(Activation(add_layer(node.source, operands), node.function, len(neurons)))
            numbers[index] = len(nodes) - 1
    add_layer(graph.output, np.arange(graph.outputs))
    return Graph(nodes), layers


@dataclass(frozen=True)
class _Passing:
    """Stands in for a relaxation: active neurons pass their coefficients on, exactly."""

    active: np.ndarray
    arity: int

    def backward(self, a: np.ndarray, alpha: None) -> tuple[np.ndarray, float]:
        return np.tile(a * self.active, self.arity), 0.0


def _layer(
    frozen: Relaxed,
    target: int,
    neurons: np.ndarray,
    cut: int,
    numbers: dict[int, int],
    unstable: dict[int, np.ndarray],
    budget: Budget,
) -> Linear:
    alphas = dict.fromkeys(frozen.relaxations)

    def rows(part: np.ndarray) -> tuple[dict[int, np.ndarray], np.ndarray, np.ndarray]:
        budget.check()
        tape: dict[int, np.ndarray] = {}
        walk = substitute_neurons(frozen, target, part, np.ones(1), alphas, tape=tape, stop=cut)  # type: ignore[arg-type]
        reached = {numbers[i]: a[:, unstable[i]] for i, a in tape.items() if i in numbers}
        return walk.coefficients | reached, walk.constant, walk.error

    step = max(1, min(128, (1 << 21) // max(node.size for node in frozen.graph.nodes)))
    parts = budget.map(rows, [neurons[i : i + step] for i in range(0, len(neurons), step)])
    blocks, biases, errors = zip(*parts, strict=True)
    matrices = {source: np.vstack([block[source] for block in blocks]) for source in blocks[0]}
    terms = tuple((source, Dense(matrix)) for source, matrix in matrices.items() if matrix.any())
    places = frozen.graph.linear(target).places
    places = None if places is None else places[neurons]
    return Linear(terms, np.concatenate(biases), np.concatenate(errors), places=places)
