"""A forward pass of generators: both bounds of every neuron, for one row per unstable neuron."""

import contextlib

import numpy as np

from polypath.bounds.affine import through_linear
from polypath.bounds.forward import propagate
from polypath.bounds.precision import first_in_float32
from polypath.bounds.region import Bounds, Box, Interval
from polypath.bounds.relaxed import Relaxed
from polypath.bounds.zonotope import LOOSE, Sweep, Zonotope
from polypath.graph import Activation, Graph, Linear
from polypath.graph.operators import distinct
from polypath.machine.budget import Budget, OutOfTime

# Of a neuron's width: how far rounding in float32 may be estimated to grow. The estimate is some
# hundred times too high, as it leaves out that new generators widen the neurons too.
_FLOAT32_GROWTH = 60
_BYTES_OF_A_NEW_ONE = 1 << 14  # of a generator that has been through one convolution
_BYTES_A_NEURON = 4  # that a generator reaches: about half are dead, and two nodes are held


def push_generators(graph: Graph, region: Box, known: Bounds, budget: Budget) -> Relaxed:
    """Bound all of `graph.bounded` over one region. Once time is up, the rest gets intervals."""
    sweep = _Bounding(graph, region, budget)
    relaxed = propagate(graph, region, known, refine=sweep.refine)
    relaxed.set_bounds(graph.output, sweep.refine(relaxed, graph.output))
    return relaxed


def generators_fit(graph: Graph, region: Box) -> bool:
    """Whether there is room for those of the free inputs, judged by how far one of them spreads."""
    free = np.flatnonzero(region.upper[0] > region.lower[0])
    room = Sweep.most_bytes / _BYTES_A_NEURON / max(1, len(free))
    if max(node.size for node in graph.nodes) <= room:
        return True
    side = np.sqrt(len(free) / 3)  # in an image, this leads away from the edges
    reached = {0: free[[(len(free) + int(side)) // 2]]}
    for index, node in enumerate(graph.nodes):
        if isinstance(node, Linear):
            parts = [operator.T.support(reached[source]) for source, operator in node.terms]
            reached[index] = distinct(np.concatenate([np.zeros(0, int), *parts]), node.size)
        elif isinstance(node, Activation):
            reached[index] = distinct(reached[node.source] % node.size, node.size)
    return max(map(len, reached.values())) <= room


class _Bounding(Sweep):
    """It follows behind `propagate`, whose intervals show which neurons are dead."""

    def __init__(self, graph: Graph, region: Box, budget: Budget) -> None:
        super().__init__(graph, budget, first_in_float32(graph, region, _FLOAT32_GROWTH))
        self.start(region)
        self.done = 0  # the last node that was reached

    def refine(self, relaxed: Relaxed, target: int) -> Interval:
        with contextlib.suppress(OutOfTime):
            while self.done < target:
                self.budget.check()
                self.step(relaxed, self.done + 1)
                self.done += 1
            return relaxed.bounds[target].meet(self.held[target].bounds())
        return relaxed.bounds[target]

    def _cheap_bounds(self, relaxed: Relaxed, index: int, node: Linear) -> Interval:
        """`propagate` has only intervals for a residual sum, where the zonotope is far tighter."""
        if not any(isinstance(self.graph.nodes[source], Linear) for source in node.sources):
            return relaxed.bounds[index]
        boxes = {source: self.held[source].boxed().rest for source in (0, *node.sources)}
        found = Zonotope.without_generators(through_linear(node, boxes, len(self.graph.nodes)))
        return relaxed.bounds[index].meet(found.bounds())

    def _make_room(self) -> None:
        self.held = {source: held.boxed() for source, held in self.held.items()}

    def _through_activation(self, relaxed: Relaxed, index: int, node: Activation) -> None:
        held, bounds = self.held[node.source], relaxed.bounds[node.source]
        if node.function.arity > 1:  # each product gets a generator
            band, homeless = relaxed.relaxations[index].band(*bounds), np.full(node.size, -1)
            self._through_band(index, band, np.ones(node.size, bool), homeless)
            return
        slope, low, high = relaxed.relaxations[index].band(*bounds)
        # A gap that only the remainder causes, as at a tie, is treated as more of that.
        has_gap = (high - low)[0] > np.maximum(LOOSE**2 * held.usual_spread, held.rest.radius[0])
        is_new = (has_gap | held.is_loose()) & ((slope != 0) | (high > low))[0]
        if is_new.sum() * _BYTES_OF_A_NEW_ONE > self._room:
            is_new[:] = False  # the next layer would only have to give them up
        self._through_band(index, (slope, low, high), is_new, held.home)
