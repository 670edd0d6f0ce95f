"""Back-substitution that stops early, for networks that are too large for anything else.

A walk may end at any activation through which all paths lead, on the bounds that this already has.
It loses only what the intervals there forget, which is a factor of some tens however long the walk
was. Intervals alone lose as much in every layer. So the neurons at these *cuts* are all bounded,
and other neurons only if they are unstable, each time from the earliest cut that is affordable.
"""

import numpy as np

from polypath.bounds.forward import propagate
from polypath.bounds.region import Bounds, Box, Interval
from polypath.bounds.relaxed import Relaxed
from polypath.bounds.tighten import tighten_in_one_walk, tighten_paths
from polypath.graph import Graph
from polypath.machine.budget import Budget

_IN_DOUBT_SHARE = 0.25  # of the work, for each further round on the neurons that are still unstable
_NARROW = 0.005  # of the usual value in a layer


def substitute_to_cuts(
    graph: Graph, region: Box, known: Bounds, wanted: np.ndarray, work: float, budget: Budget
) -> Relaxed:
    """Bound one region, with about `work` multiply-adds a layer. `wanted` are some outputs."""
    before_cuts = {graph.activations[cut].source for cut in graph.cuts[1:-1]}

    def refine(relaxed: Relaxed, node: int) -> Interval:
        chosen = _in_doubt(relaxed, node)
        if node in before_cuts:  # any neuron that is not dead
            chosen = relaxed.bounds[node].upper > -graph.stable_above(node)
        reached, allowed = node, work
        while (cut := _earliest_cut(relaxed, node, chosen, reached, allowed)) is not None:
            relaxed.set_bounds(node, _tightened(relaxed, node, chosen, cut, budget))
            chosen, reached, allowed = _in_doubt(relaxed, node), cut, _IN_DOUBT_SHARE * work
        return relaxed.bounds[node]

    def unless_late(relaxed: Relaxed, node: int) -> Interval:
        return relaxed.bounds[node] if budget.expired() else refine(relaxed, node)

    relaxed, output = propagate(graph, region, known, refine=unless_late), graph.output
    chosen = np.isin(np.arange(graph.outputs), wanted)[None]
    if (
        not budget.expired()
        and (cut := _earliest_cut(relaxed, output, chosen, output, work)) is not None
    ):
        relaxed.set_bounds(output, _tightened(relaxed, output, chosen, cut, budget))
    return relaxed


def _in_doubt(relaxed: Relaxed, node: int) -> np.ndarray:
    """The unstable neurons, less those that are too narrow to cost anything."""
    lower, upper = relaxed.bounds[node]
    return relaxed.unstable(node) & ~(upper - lower < _NARROW * np.abs(lower + upper).mean())


def _earliest_cut(
    relaxed: Relaxed, node: int, chosen: np.ndarray, before: int, work: float
) -> int | None:
    """To which the chosen neurons can be walked back with this much work, judged by one of them."""
    if not len(neurons := np.flatnonzero(chosen)) or not before:
        return None
    places = relaxed.graph.linear(node).places
    if places is not None:  # away from the edges, where cones are smaller
        neurons = neurons[np.argsort(places[neurons], kind="stable")]
    cone, origin = relaxed.cone(node, neurons[[len(neurons) // 5]])
    originals = np.array([old for old, _ in origin.values()])
    rows, costs = len(neurons), np.array(cone.graph.costs)
    affordable = (c for c in relaxed.graph.cuts if rows * costs[originals > c].sum() <= work)
    cut = next(affordable, before)
    is_no_better_than_intervals = relaxed.graph.nodes[node].sources == [cut]
    return None if cut >= before or is_no_better_than_intervals else cut


def _tightened(
    relaxed: Relaxed, node: int, chosen: np.ndarray, cut: int, budget: Budget
) -> Interval:
    part = relaxed.up_to(node).after(cut)
    if part.graph.is_piecewise_linear:
        return tighten_in_one_walk(part, node - cut, chosen, budget)
    return tighten_paths(part, node - cut, chosen, ["area"], budget)
