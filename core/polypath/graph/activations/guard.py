"""Keeping proofs away from values that may be undefined.

An undefined value can vanish from a graph: it is multiplied by zero, squeezed by a sigmoid, or
dropped with a dead ReLU. So each argument that could be out of range also feeds a guard, and the
guards are added straight to every output.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from polypath.graph.activations.function import Function
from polypath.graph.activations.line_family import LineFamily


@dataclass(frozen=True, eq=False)
class Guard(Function):
    """Zero, but without any bound on an interval that `undefined(lower, upper)` marks."""

    undefined: Callable[[np.ndarray, np.ndarray], np.ndarray]
    name = "guard"

    def value(self, z: np.ndarray) -> np.ndarray:
        return np.zeros_like(z)  # so that attacks still see the outputs that are defined

    def gradient(self, z: np.ndarray, a: np.ndarray) -> np.ndarray:
        return a * np.zeros_like(z)

    def unstable(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        marked = self.undefined(np.asarray(lower, float), np.asarray(upper, float))
        return np.asarray(marked, like=lower)

    def image(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        reach = np.where(self.unstable(lower, upper), np.inf, np.zeros_like(lower))
        return -reach, reach

    def derivatives(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.image(lower, upper)

    def relax(self, lower: np.ndarray, upper: np.ndarray) -> LineFamily:
        offsets = np.stack([np.stack([end] * 3) for end in self.image(lower, upper)])
        return LineFamily.of(
            np.zeros_like(offsets)[:, :, None], offsets, np.zeros_like(lower)[None]
        )


def _unbounded(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    return ~(np.isfinite(lower) & np.isfinite(upper))


FINITE = Guard(_unbounded)  # for a value that the model's arithmetic may have made infinite or NaN
