"""Shrinking a graph to what still matters in one region.

Dead neurons drop out everywhere. Beyond a cut, active ReLUs are linear and fold away too, so that
each remaining layer is a dense function of the layers before it. That is the shape BLAS likes best,
but it grows with the square of the unstable neurons, so the cut goes where the cost is least.

A large network is folded whole by a forward pass, which keeps only the weights between neighbours.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from polypath.bounds.fold_backward import Neurons, fold_backward
from polypath.bounds.fold_forward import fold_forward
from polypath.bounds.forward import propagate
from polypath.bounds.generators import generators_fit
from polypath.bounds.region import Bounds, Box, taken_bounds
from polypath.bounds.relaxed import Relaxed, require_proof
from polypath.graph import Graph
from polypath.graph.cone import Origin
from polypath.graph.nodes import NEURON_COST
from polypath.graph.operators import is_everything
from polypath.machine.budget import Budget

_LARGE = 1 << 37  # multiply-adds to take every unstable neuron through the network
_TOO_LARGE_TO_COPY = 1 << 23  # neurons; without its dead ones it would still take gigabytes
_MOST_UNSTABLE = 0.2  # of the neurons; with more, the folded network would be the larger
_EXTRA_ROWS = 10  # what a layer costs beyond its own rows
_STILL_GOOD = 0.6  # the share of a folded network's neurons that must still be unstable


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


def is_large(graph: Graph, bounds: Bounds) -> bool:
    """Whether a walk for each unstable neuron would take seconds. `bounds` are of one region."""
    activations = graph.activations.values()
    if _count_neurons(graph) * sum(graph.costs) < _LARGE:
        return False
    if any(node.function.arity > 1 or node.source not in bounds for node in activations):
        return False
    return _count_unstable(graph, bounds) * sum(graph.costs) >= _LARGE


def condense(
    relaxed: Relaxed, outputs: np.ndarray, budget: Budget, earlier: Condensed | None = None
) -> Condensed:
    """`relaxed` has one region. `earlier` may be the result for it on looser bounds."""
    require_proof(relaxed)
    graph = relaxed.graph
    if graph.is_folded or not _has_finite_errors(relaxed):
        return _by_walks(relaxed, outputs, budget, may_fold=not graph.is_folded)
    if earlier and earlier.graph.is_folded:  # folding it again would take seconds
        bounds = taken_bounds(relaxed.bounds, earlier.origin)
        bounds = {node: ends.meet(bounds.get(node)) for node, ends in earlier.bounds.items()}
        if _count_unstable(earlier.graph, bounds) > _STILL_GOOD * _count_neurons(earlier.graph):
            return replace(earlier, bounds=bounds)
    if is_large(graph, relaxed.bounds):
        return _of_large(relaxed, outputs, budget)
    return _by_walks(relaxed, outputs, budget, may_fold=True)


def _of_large(relaxed: Relaxed, outputs: np.ndarray, budget: Budget) -> Condensed:
    graph, region, bounds = relaxed.graph, relaxed.region, relaxed.bounds
    is_mostly_stable = _count_unstable(graph, bounds) < _MOST_UNSTABLE * _count_neurons(graph)
    may_pay = is_mostly_stable and generators_fit(graph, region)
    if may_pay and (folded := fold_forward(relaxed, outputs, budget)):
        graph, origin = folded
        return Condensed(graph, region, taken_bounds(bounds, origin), origin, region.middle[0])
    if _count_neurons(graph) > _TOO_LARGE_TO_COPY and is_everything(outputs, graph.outputs):
        origin = {node: (node, np.arange(graph.nodes[node].size)) for node in (0, *graph.bounded)}
        return Condensed(graph, region, bounds, origin, region.middle[0])
    return _by_walks(relaxed, outputs, budget, may_fold=False)


def _count_neurons(graph: Graph) -> int:
    return sum(node.size for node in graph.activations.values())


def _count_unstable(graph: Graph, bounds: Bounds) -> int:
    return sum(map(len, _unstable(graph, bounds).values()))


def _has_finite_errors(relaxed: Relaxed) -> bool:
    """An infinite error would stay in a folded layer, even for a part of the region without it."""
    return all(np.isfinite(error).all() for error in relaxed.errors)


def _unstable(graph: Graph, bounds: Bounds) -> Neurons:
    return {
        index: np.flatnonzero(node.function.unstable(*bounds[node.source])[0])
        if node.function.has_phases
        else np.arange(node.size)
        for index, node in graph.activations.items()
    }


def _by_walks(relaxed: Relaxed, outputs: np.ndarray, budget: Budget, may_fold: bool) -> Condensed:
    pruned, origin = relaxed.cone(relaxed.graph.output, outputs)
    graph, region, bounds = pruned.graph, pruned.region, pruned.bounds
    unstable = _unstable(graph, bounds)
    cut = _cheapest_cut(graph, unstable)
    if may_fold and cut < graph.output and _has_finite_errors(pruned):
        is_on = {
            index: bounds[node.source].upper[0, : node.size] > 0
            for index, node in graph.activations.items()
        }
        every = np.arange(graph.outputs)
        graph, layers = fold_backward(pruned, cut, unstable, is_on, every, budget)
        bounds = {n: ends for n, ends in bounds.items() if n <= cut} | taken_bounds(bounds, layers)
        origin = origin | {
            new: (origin[old][0], origin[old][1][kept]) for new, (old, kept) in layers.items()
        }
    if missing := set(graph.bounded) - bounds.keys():
        cheap = propagate(graph, region, bounds).bounds
        bounds = bounds | {node: cheap[node] for node in missing}
    bounds = {node: bounds[node] for node in graph.bounded}
    origin = {node: origin[node] for node in (0, *graph.bounded)}
    return Condensed(graph, region, bounds, origin, relaxed.region.middle[0])


def _cheapest_cut(graph: Graph, unstable: Neurons) -> int:
    """The node beyond which folding makes a walk cheapest."""
    before = list(itertools.accumulate(graph.costs))
    costs = {graph.output: before[-1]}
    # Beyond the cut: the rows of all layers, their cost among themselves, and the nodes they read.
    rows, among, read = graph.outputs + _EXTRA_ROWS, 0, set(graph.nodes[-1].sources)
    for cut in range(graph.output - 1, -1, -1):
        if cut in graph.activations or not cut:
            costs[cut] = before[cut] + among + rows * sum(graph.nodes[s].size for s in read)
        if cut in graph.activations and len(unstable[cut]):
            operands = len(unstable[cut]) * graph.activations[cut].function.arity
            among += rows * len(unstable[cut]) + NEURON_COST * operands
            rows += operands + _EXTRA_ROWS
        read = read - {cut} | set(graph.nodes[cut].sources)
    return min(sorted(costs), key=costs.__getitem__)
