"""Optimised slopes: each bound of each unstable neuron gets slopes of its own."""

from dataclasses import dataclass

import numpy as np

from polypath.bounds import (
    Batch,
    Estimate,
    Interval,
    Relaxed,
    Schedule,
    condense,
    lower_bounds,
    objectives,
    optimise,
    path_bounds,
    propagate,
    start_alphas,
    tighten_neurons,
)
from polypath.graph import Graph
from polypath.options import require
from polypath.task import Budget
from polypath_plugins.domains.paths import MultiPath, count_symbols, finish, is_affine, unstable
from polypath_plugins.structure import tightening_suitability

_PATHS = MultiPath.paths
_LAST_RATE = 0.2  # of the first, after the last step


@dataclass(frozen=True)
class Slopes:
    """Gradient steps on the slopes for every unstable neuron, from its best path."""

    steps: int = 20
    rate: float = 0.4
    single_precision = True
    suitability = staticmethod(tightening_suitability)

    def __post_init__(self) -> None:
        require(self.steps >= 0 and self.rate > 0, "steps and rate must be positive")

    def bound(self, graph: Graph, batch: Batch) -> Estimate:
        if len(batch.region) > 1 or batch.region.lower.dtype != np.float64:
            return self._bound(graph, batch)
        known = batch.known
        if not known.keys() >= set(graph.bounded):
            known = MultiPath(screen=True).bound(graph, batch).bounds
        small = condense(
            Relaxed.of(graph, batch.region, known), np.arange(graph.outputs), batch.budget
        )
        estimate = self._bound(
            small.graph, Batch(small.region, batch.wanted, small.bounds, batch.budget)
        )
        return Estimate(small.expand(estimate.bounds, known))

    def _bound(self, graph: Graph, batch: Batch) -> Estimate:
        def refine(relaxed: Relaxed, node: int) -> Interval:
            if is_affine(graph, node):
                return relaxed.bounds[node]
            enough = graph.stable_above(node)
            return self._tighten(relaxed, node, unstable(relaxed, node), enough, batch.budget)

        relaxed = propagate(graph, batch.region, batch.known, count_symbols(batch), refine)
        wanted = np.zeros_like(relaxed.bounds[graph.output].lower, bool)
        np.put_along_axis(wanted, batch.wanted, True, 1)
        relaxed.set_bounds(
            graph.output, self._tighten(relaxed, graph.output, wanted, np.inf, batch.budget)
        )
        return finish(relaxed, batch.wanted, _PATHS, batch.budget)

    def _tighten(
        self, relaxed: Relaxed, target: int, chosen: np.ndarray, enough: float, budget: Budget
    ) -> Interval:
        schedule = Schedule(self.steps, self.rate, decay=_LAST_RATE ** (1 / max(1, self.steps)))

        def bounder(part: Relaxed, node: int, neurons: np.ndarray) -> np.ndarray:
            count, part = len(neurons), part.up_to(node)
            by_path = path_bounds(part.steering(), node, neurons, _PATHS).reshape(len(_PATHS), -1)
            owners = np.tile(np.arange(count), 2)
            alphas = np.stack([start_alphas(part, count, path) for path in _PATHS]).astype(
                np.float32
            )
            column = part.graph.columns[node].start + neurons[owners]
            rows = objectives(
                column,
                np.repeat(np.array([1, -1], np.int8), count),
                alphas[by_path.argmax(0), owners],
            )
            part = part.take(owners)
            rows, _ = optimise(part.steering(), rows, schedule, enough, budget)
            return lower_bounds(part, rows).reshape(2, count)

        return tighten_neurons(relaxed, target, chosen, bounder, 2, budget, passes=self.steps)
