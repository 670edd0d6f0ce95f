"""A far smaller network that can do all that a given one can, and a little more.

All but a few ReLUs get a fixed line: relu(z) = slope * z + gap. Each gap becomes one more input,
which may take any value in its range, whatever z is. What is proved about the result holds for the
original, but its counterexamples may be false.
"""

from typing import NamedTuple

import numpy as np

from polypath import rounding
from polypath.bounds.fold_backward import Neurons, fold_backward
from polypath.bounds.region import Bounds, Box, taken_bounds
from polypath.bounds.relaxed import Relaxed, require_proof
from polypath.graph import Graph
from polypath.machine.budget import Budget


class FixedLines(NamedTuple):
    graph: Graph  # its inputs are the original's, and then the gaps
    region: Box
    bounds: Bounds


def fix_lines(
    relaxed: Relaxed,
    kept: Neurons,
    slopes: dict[int, np.ndarray],
    outputs: np.ndarray,
    budget: Budget,
) -> FixedLines:
    """For a ReLU network on one region. Both `kept` and `slopes` (neurons,) go by activation."""
    require_proof(relaxed)
    if not relaxed.graph.is_piecewise_linear:
        raise ValueError("only the lines of ReLUs can be fixed")
    lines, with_gaps, gaps = {}, {}, [np.zeros(0)]
    for index, node in relaxed.graph.activations.items():
        relaxation, (lower, upper) = relaxed.relaxations[index], relaxed.bounds[node.source]
        lines[index] = np.fmin(np.fmax(slopes[index], relaxation.least[0]), relaxation.most[0])
        unstable = np.flatnonzero(node.function.unstable(lower, upper))
        fixed = with_gaps[index] = np.setdiff1d(unstable, kept[index])
        slope = lines[index][fixed]
        gaps.append(np.maximum(-slope * lower[0, fixed], (1 - slope) * upper[0, fixed]))
    graph, origin = fold_backward(relaxed, 0, kept, lines, outputs, budget, with_gaps)
    widest = rounding.up(np.concatenate(gaps))[None]
    lower, upper = relaxed.region.lower, relaxed.region.upper
    region = Box(np.hstack([lower, np.zeros_like(widest)]), np.hstack([upper, widest]))
    return FixedLines(graph, region, taken_bounds(relaxed.bounds, origin))
