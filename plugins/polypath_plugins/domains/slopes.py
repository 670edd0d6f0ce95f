"""Optimised slopes: each bound of each unstable neuron gets slopes of its own."""

from dataclasses import dataclass

import numpy as np

from polypath.bounds import (
    Batch,
    Condensed,
    Estimate,
    Interval,
    Relaxed,
    Schedule,
    condense,
    guide_form,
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
from polypath_plugins.domains.influence import costliest
from polypath_plugins.domains.paths import MultiPath, count_symbols, finish, is_affine
from polypath_plugins.structure import tightening_suitability

_PATHS = MultiPath.paths
_LAST_RATE = 0.2  # of the first, after the last step
_FOCUS_WORK = 1 << 39  # multiply-adds, or some five seconds
_LEAST_IN_FOCUS = 64  # neurons
_FOCUS_OUTPUTS = 8  # with the lowest bounds, by which the neurons are ranked


@dataclass(frozen=True)
class Slopes:
    """Gradient steps on the slopes for every unstable neuron, from its best path."""

    steps: int = 20
    rate: float = 0.4
    focus: bool = False  # where all would take long, only the neurons that cost the outputs most
    single_precision = True
    suitability = staticmethod(tightening_suitability)

    def __post_init__(self) -> None:
        require(self.steps >= 0 and self.rate > 0, "steps and rate must be positive")

    def bound(self, graph: Graph, batch: Batch) -> Estimate:
        if len(batch.region) > 1 or batch.region.lower.dtype != np.float64:
            return self._bound(graph, batch, {})
        known = batch.known
        if not known.keys() >= set(graph.bounded):
            known = MultiPath(screen=True).bound(graph, batch).bounds
        small = condense(
            Relaxed.of(graph, batch.region, known), np.arange(graph.outputs), batch.budget
        )
        batch = Batch(small.region, batch.wanted, small.bounds, batch.budget)
        estimate = self._bound(small.graph, batch, self._in_focus(small, batch.wanted))
        return Estimate(small.expand(estimate.bounds, known))

    def _in_focus(self, small: Condensed, wanted: np.ndarray) -> dict[int, np.ndarray]:
        """By node, (neurons,) which to work on. A node that is not named is worked on whole."""
        graph, walks = small.graph, 2 * (2 * self.steps + len(_PATHS) + 2)
        count = max(_LEAST_IN_FOCUS, _FOCUS_WORK // (walks * sum(graph.costs)))
        if not self.focus or count >= sum(node.size for node in graph.activations.values()):
            return {}
        relaxed, tape = small.relaxed(), dict[int, np.ndarray]()
        lowest = np.argsort(small.bounds[graph.output].lower[0, wanted[0]])[:_FOCUS_OUTPUTS]
        columns = graph.columns[graph.output].start + wanted[0, lowest]
        rows = objectives(
            columns, np.ones(len(lowest), np.int8), start_alphas(relaxed, len(lowest))
        )
        guide_form(relaxed.steering(), rows, tape)
        chosen = {node: np.zeros(graph.nodes[node].size, bool) for node in graph.functions}
        for index, neurons in costliest(relaxed, tape, count).items():
            node = graph.activations[index]
            chosen[node.source].reshape(-1, node.size)[:, neurons] = True
        return chosen

    def _bound(self, graph: Graph, batch: Batch, in_focus: dict[int, np.ndarray]) -> Estimate:
        def refine(relaxed: Relaxed, node: int) -> Interval:
            if is_affine(graph, node):
                return relaxed.bounds[node]
            chosen = relaxed.unstable(node)
            if node in in_focus:
                chosen &= in_focus[node]
            return self._tighten(relaxed, node, chosen, graph.stable_above(node), batch.budget)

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
