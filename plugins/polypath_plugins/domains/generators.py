"""A zonotope pushed forward as local patches: the cheapest good bounds on a large network."""

from dataclasses import dataclass

import numpy as np

from polypath.bounds import Batch, Box, Estimate, Interval, push_generators
from polypath.graph import Graph
from polypath.task import Task
from polypath_plugins.domains.paths import finish

_LARGE = 1 << 37  # multiply-adds to take every neuron through the network
_NEURONS_AN_INPUT = 3
_WALKED = 12  # outputs with the lowest bounds are substituted back too, which is tighter


@dataclass(frozen=True)
class Generators:
    """One forward pass, with a generator for each free input and each unstable neuron."""

    def suitability(self, task: Task) -> float:
        """It costs a row for each input, where back-substitution has two for most neurons."""
        graph, problem = task.graph, task.problem
        neurons = sum(node.size for node in graph.activations.values())
        has_products = any(node.function.arity > 1 for node in graph.activations.values())
        is_cheaper = neurons > _NEURONS_AN_INPUT * problem.free_inputs
        is_large = neurons * sum(graph.costs) > _LARGE
        return float(is_large and is_cheaper and not (has_products or problem.ball))

    def bound(self, graph: Graph, batch: Batch) -> Estimate:
        found = [self._bound_one(graph, batch, row) for row in range(len(batch.region))]
        stacked = {
            node: Interval(*map(np.vstack, zip(*(bounds[node] for bounds in found), strict=True)))
            for node in graph.bounded
        }
        like = batch.region.lower
        return Estimate({n: b.map(lambda a: np.asarray(a, like=like)) for n, b in stacked.items()})

    def _bound_one(self, graph: Graph, batch: Batch, row: int) -> dict[int, Interval]:
        def one(array: np.ndarray) -> np.ndarray:
            return np.asarray(array[row : row + 1])

        region = Box(one(batch.region.lower), one(batch.region.upper))
        known = {node: bounds.map(one) for node, bounds in batch.known.items()}
        relaxed, wanted = push_generators(graph, region, known, batch.budget), one(batch.wanted)
        lowest = np.argsort(relaxed.bounds[graph.output].lower[0, wanted[0]])[:_WALKED]
        return finish(relaxed, wanted[:, lowest], ("area", "parallel"), batch.budget).bounds
