"""What stages have proved about the neurons, box by box."""

import copy

import numpy as np

from polypath.bounds import (
    Bounds,
    Condensed,
    Interval,
    Relaxed,
    condense,
    propagate,
    stacked_bounds,
)
from polypath.engine.problem import Problem
from polypath.machine.budget import Budget

_MOST_BYTES = 1 << 26  # many boxes are small ones, which are cheaper to bound again than to store
_BYTES_OF_AN_ARRAY = 250  # beyond its numbers


class Knowledge:
    def __init__(self) -> None:
        self.version = 0  # changes whenever something is learnt
        self._bounds: dict[int, Bounds] = {}  # by box
        self._condensed: tuple[Bounds | None, int, Condensed] | None = None  # the last one made

    def copy(self) -> "Knowledge":
        twin = copy.copy(self)
        twin._bounds = dict(self._bounds)
        return twin

    def bounds(self, boxes: np.ndarray) -> Bounds:
        """(boxes, neurons) for the nodes that are bounded over all of these boxes."""
        return stacked_bounds([self._bounds.get(box, {}) for box in boxes.tolist()])

    def add(self, problem: Problem, boxes: np.ndarray, bounds: Bounds) -> None:
        each = 2 * sum(8 * problem.graph.nodes[node].size + _BYTES_OF_AN_ARRAY for node in bounds)
        if (count := len(problem.disjuncts.lower)) > 1 and each * count > _MOST_BYTES:
            return
        self.version += 1
        for row, box in enumerate(boxes.tolist()):
            known = self._bounds[box] = dict(self._bounds.get(box, {}))
            for node, (lower, upper) in bounds.items():
                new = Interval(lower[row : row + 1], upper[row : row + 1])
                known[node] = new.meet(known.get(node))

    def relaxed(self, problem: Problem, box: int) -> Relaxed:
        boxes, graph = np.array([box]), problem.graph
        region, known = problem.region(boxes), self.bounds(boxes)
        if known.keys() >= set(graph.bounded):
            return Relaxed.of(graph, region, known)
        return propagate(graph, region, known)

    def condensed(self, problem: Problem, box: int, budget: Budget) -> Condensed:
        known, last = self._bounds.get(box), self._condensed
        if last is None or last[0] is not known or last[1] != box:
            outputs, relaxed = np.arange(problem.graph.outputs), self.relaxed(problem, box)
            earlier = last[2] if last and last[1] == box else None
            last = self._condensed = known, box, condense(relaxed, outputs, budget, earlier)
        return last[2]
