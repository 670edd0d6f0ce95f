"""Making sure that a graph computes what onnxruntime computes, before anything is proved of it."""

from collections.abc import Callable

import numpy as np

from polypath.bounds import Box, propagate
from polypath.graph import Graph
from polypath.model.files import Model
from polypath_specs import InputError


def check_fidelity(
    model: Model,
    ours: np.ndarray,
    expected: np.ndarray,
    points: np.ndarray,
    rounded: Callable[[], Graph],
) -> None:
    """Refuse the model unless our outputs at `points` (count, inputs) are the `expected` ones.

    Cancellation, or a jump, can make much of the model's own rounding. So a difference counts only
    if it also escapes the bounds of a graph that covers that rounding, which `rounded` makes. Where
    only one side is a number, those bounds must hold onnxruntime's, or say nothing if it has none.
    """
    if ours.shape != expected.shape:
        sizes = f"it has {ours.shape[-1]} outputs, but onnxruntime gives {expected.shape[-1]}"
        raise InputError(model.source, f"polypath would misread this model: {sizes}")
    finite = np.isfinite(expected)
    scale = np.abs(np.where(finite, expected, 0))
    tolerance = 1e-4 * (scale + scale.max(initial=0) + 1e-2)
    differs = (finite | np.isfinite(ours)) & ~(np.abs(ours - expected) <= tolerance)
    if differs.any():
        graph = rounded()
        lower, upper = propagate(graph, Box(points, points), {}).bounds[graph.output]
        escapes = (expected < lower - tolerance) | (expected > upper + tolerance)
        differs &= np.where(finite, escapes, np.isfinite(upper - lower))
    if differs.any():
        cell = tuple(np.argwhere(differs)[0])
        values = f"output {cell[1]} is {ours[cell]:.6g}, but onnxruntime gives {expected[cell]:.6g}"
        raise InputError(model.source, f"polypath would misread this model: {values}")
