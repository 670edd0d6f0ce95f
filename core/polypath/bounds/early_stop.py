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
        cut = _tighten(relaxed, node, chosen, node, work, budget)
        while cut:
            chosen = _in_doubt(relaxed, node)
            cut = _tighten(relaxed, node, chosen, cut, _IN_DOUBT_SHARE * work, budget)
        return relaxed.bounds[node]

    relaxed = propagate(graph, region, known, refine=refine)
    is_wanted = np.isin(np.arange(graph.outputs), wanted)[None]
    _tighten(relaxed, graph.output, is_wanted, graph.output, work, budget)
    return relaxed


def _in_doubt(relaxed: Relaxed, node: int) -> np.ndarray:
    """The unstable neurons, less those that are too narrow to cost anything."""
    lower, upper = relaxed.bounds[node]
    return relaxed.unstable(node) & ~(upper - lower < _NARROW * np.abs(lower + upper).mean())


def _tighten(
    relaxed: Relaxed, node: int, chosen: np.ndarray, before: int, work: float, budget: Budget
) -> int | None:
    """Walk to the earliest affordable cut, if there is one `before` that node, and return it."""
    if budget.expired() or not chosen.any():
        return None
    cut = _earliest_cut(relaxed, node, np.flatnonzero(chosen), work)
    if cut >= before or relaxed.graph.nodes[node].sources == [cut]:  # as intervals have done
        return None
    part = relaxed.up_to(node).after(cut)
    if part.graph.is_piecewise_linear:
        relaxed.set_bounds(node, tighten_in_one_walk(part, node - cut, chosen, budget))
    else:
        relaxed.set_bounds(node, tighten_paths(part, node - cut, chosen, ["area"], budget))
    return cut


def _earliest_cut(relaxed: Relaxed, node: int, neurons: np.ndarray, work: float) -> int:
    """To which these neurons can be walked back with so much work, judged by one of them."""
    places = relaxed.graph.linear(node).places
    if places is not None:
        neurons = neurons[np.argsort(places[neurons], kind="stable")]
    # A fifth of the way along the places is well inside an image. At its edges, cones are smaller.
    cone, origin = relaxed.cone(node, neurons[[len(neurons) // 5]])
    originals, costs = np.array([old for old, _ in origin.values()]), np.array(cone.graph.costs)
    cuts = relaxed.graph.cuts
    return next((c for c in cuts if len(neurons) * costs[originals > c].sum() <= work), node)
