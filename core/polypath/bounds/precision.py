"""Choosing the nodes in which generators can be in float32, which is twice as fast."""

import numpy as np

from polypath import rounding
from polypath.bounds.region import Box
from polypath.graph import Activation, Graph, Linear
from polypath.graph.patches import RUN

_PROBES = 2  # random perturbations


def first_in_float32(graph: Graph, region: Box, tolerance: float) -> int:
    """The node from which on rounding is estimated to grow to `tolerance` of a width at most.

    Rounding errors join the remainder, so the earlier they are made, the more they grow.
    """
    looseness = _looseness(graph, region)
    for index in range(graph.output, 0, -1):
        if isinstance(node := graph.nodes[index], Linear) and node.terms:
            roundings = min(RUN, max(operator.terms for _, operator in node.terms))
            growth = max(looseness[index:]) / min(looseness[source] for source in node.sources)
            if not rounding.model_gamma(roundings, np.float32) * growth < tolerance:
                return index + 1
    return 0


def _looseness(graph: Graph, region: Box) -> list[float]:
    """By node: the width of intervals, over the size of a random perturbation within them.

    Both are linearised at the centre.
    """
    centre, radius = region.ball
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, graph.inputs))
    # In `values`, the first row is the centre's and the others are the perturbations.
    values, intervals = {0: np.vstack([centre, radius * signs])}, {0: radius}
    looseness = []
    for index, node in enumerate(graph.nodes):
        if isinstance(node, Linear):
            values[index] = node.combine(values)
            values[index][0] += node.bias
            intervals[index] = node.combine(intervals, absolute=True)
        elif isinstance(node, Activation):
            z, by_operand = values[node.source], (-1, node.function.arity, node.size)
            slopes = node.function.gradient(z[:1], np.ones((1, node.size)))
            moved = (z[1:] * slopes).reshape(by_operand).sum(1)
            values[index] = np.vstack([node.function.value(z[:1]), moved])
            intervals[index] = (intervals[node.source] * np.abs(slopes)).reshape(by_operand).sum(1)
        looseness.append(intervals[index].sum() / np.abs(values[index][1:]).sum())
        for source in graph.last_read_by(index):
            del values[source], intervals[source]
    return looseness
