"""The first bounds on a large network, where substituting back for every neuron is too slow."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from polypath.bounds import (
    Batch,
    Bounds,
    Box,
    Estimate,
    Interval,
    Relaxed,
    generators_fit,
    push_generators,
    stacked_bounds,
    substitute_to_cuts,
)
from polypath.graph import Graph
from polypath.options import require
from polypath.task import Budget, Task
from polypath_plugins.domains.paths import finish

_LARGE = 1 << 37  # multiply-adds to take every neuron through the network
_NEURONS_AN_INPUT = 3
_FEW_PRODUCTS = 256  # each would cost a generator
_WALKED = 12  # outputs with the lowest bounds are substituted back too, which is tighter


def _is_large(task: Task) -> bool:
    """Generators cost a row for each input, where back-substitution has two for most neurons."""
    graph, problem = task.graph, task.problem
    neurons = sum(node.size for node in graph.activations.values())
    products = sum(node.size for node in graph.activations.values() if node.function.arity > 1)
    is_cheaper = neurons > _NEURONS_AN_INPUT * problem.free_inputs
    is_large = neurons * sum(graph.costs) > _LARGE
    return is_large and is_cheaper and products <= _FEW_PRODUCTS and not problem.ball


def _generators_fit(task: Task) -> bool:
    return generators_fit(task.graph, task.problem.region(np.zeros(1, int)))


class _RegionByRegion(ABC):
    @abstractmethod
    def _relaxed(
        self, graph: Graph, region: Box, known: Bounds, wanted: np.ndarray, budget: Budget
    ) -> Relaxed: ...

    def bound(self, graph: Graph, batch: Batch) -> Estimate:
        found = [self._bound_one(graph, batch, row) for row in range(len(batch.region))]
        stacked = found[0] if len(found) == 1 else stacked_bounds(found)
        like = batch.region.lower
        return Estimate({n: b.map(lambda a: np.asarray(a, like=like)) for n, b in stacked.items()})

    def _bound_one(self, graph: Graph, batch: Batch, row: int) -> dict[int, Interval]:
        def one(array: np.ndarray) -> np.ndarray:
            return np.asarray(array[row : row + 1])

        region = Box(one(batch.region.lower), one(batch.region.upper))
        known = {node: bounds.map(one) for node, bounds in batch.known.items()}
        wanted = one(batch.wanted)
        relaxed = self._relaxed(graph, region, known, wanted, batch.budget)
        lowest = np.argsort(relaxed.bounds[graph.output].lower[0, wanted[0]])[:_WALKED]
        return finish(relaxed, wanted[:, lowest], ("area",), batch.budget).bounds


@dataclass(frozen=True)
class Generators(_RegionByRegion):
    """One forward pass, with a generator for each free input and each unstable neuron."""

    def suitability(self, task: Task) -> float:
        return float(_is_large(task) and _generators_fit(task))

    def _relaxed(
        self, graph: Graph, region: Box, known: Bounds, wanted: np.ndarray, budget: Budget
    ) -> Relaxed:
        return push_generators(graph, region, known, budget)


@dataclass(frozen=True)
class EarlyStop(_RegionByRegion):
    """Back-substitution over only as many layers as are affordable, to the bounds known there."""

    work: float = 7e11  # multiply-adds for one layer, which take some tens of seconds

    def __post_init__(self) -> None:
        require(self.work > 0, "work must be positive")

    def suitability(self, task: Task) -> float:
        return float(_is_large(task) and not _generators_fit(task))

    def _relaxed(
        self, graph: Graph, region: Box, known: Bounds, wanted: np.ndarray, budget: Budget
    ) -> Relaxed:
        return substitute_to_cuts(graph, region, known, wanted, self.work, budget)
