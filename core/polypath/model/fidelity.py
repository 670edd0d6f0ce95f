"""Making sure that a graph computes what onnxruntime computes, before anything is proved of it."""

from dataclasses import replace

import numpy as np

from polypath.bounds import Box, propagate
from polypath.graph import Graph, Linear


def first_difference(
    graph: Graph, points: np.ndarray, expected: np.ndarray, dtype: np.dtype
) -> str | None:
    """Where the graph at `points` (count, inputs) is not the `expected` output of a model in `dtype`."""
    ours = graph.evaluate(points)[-1]
    finite = np.isfinite(expected) & np.isfinite(ours)
    scale = np.abs(expected, where=finite, out=np.zeros_like(ours))
    tolerance = max(1e-4, 8 * float(np.finfo(dtype).eps)) * (scale + scale.max(initial=0) + 1e-2)
    differs = finite & (np.abs(ours - expected) > tolerance)
    if differs.any():  # cancellation, or a jump, can make much of the model's own rounding
        factor = 8 * float(np.finfo(dtype).eps)
        nodes = [
            replace(node, drift=node.drift + factor, error=node.error + factor * np.abs(node.bias))
            if isinstance(node, Linear)
            else node
            for node in graph.nodes
        ]
        nearby = Box(points - factor * np.abs(points), points + factor * np.abs(points))
        lower, upper = propagate(Graph(nodes), nearby, {}).bounds[graph.output]
        differs &= (expected < lower - tolerance) | (expected > upper + tolerance)
    if not differs.any():
        return None
    cell = tuple(np.argwhere(differs)[0])
    return f"output {cell[1]} comes out as {ours[cell]:.6g}, but onnxruntime gives {expected[cell]:.6g}"
