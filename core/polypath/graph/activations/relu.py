"""The ReLU, to which every piecewise-linear function is lowered."""

from dataclasses import dataclass

import numpy as np

from polypath import rounding
from polypath.graph.activations.function import Function, Lines, Path, Relaxation, row_dot


@dataclass(frozen=True)
class Triangle(Relaxation):
    """Below, any line through the origin with slope from 0 to 1. Above, the chord."""

    slope: np.ndarray
    offset: np.ndarray

    @property
    def steepest(self) -> np.ndarray:
        return self.most

    def alpha(self, path: Path) -> np.ndarray:
        if path == "parallel":
            return self.slope
        if path == "area":
            return np.rint(self.slope)
        if path in (0, 1):
            return self.most if path else self.least
        return np.clip(float(path), self.least, self.most)

    def lines(self, alpha: np.ndarray) -> Lines:
        return Lines(alpha, np.zeros_like(alpha), self.slope, self.offset)

    def band(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.slope, np.zeros_like(self.offset), self.offset

    def backward(self, a: np.ndarray, alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        negative = np.minimum(a, 0)
        constant = row_dot(negative, self.offset)
        coefficients = (a - negative) * alpha
        negative *= self.slope
        coefficients += negative
        return coefficients, constant

    def forward(
        self, a: np.ndarray, alpha: np.ndarray, z: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        value, above = z * alpha, z * self.slope
        above += self.offset
        above -= value
        above *= a < 0
        value += above
        return value, np.maximum(a, 0) * z

    def loss(self, a: np.ndarray) -> np.ndarray:
        """The chord costs its offset. A lower line passes through the kink, and costs little."""
        return np.maximum(-a, 1e-3 * a) * self.offset

    def rounding_error(self, magnitude: np.ndarray, source: np.ndarray, nodes: int) -> np.ndarray:
        dtype = magnitude.dtype
        products = (rounding.gamma(nodes, dtype) * magnitude + source) * self.most.max(0)
        return products + rounding.gamma(len(magnitude) + nodes, dtype) * self.offset.max(0)


class Relu(Function):
    name = "relu"
    is_exact = has_phases = True
    stable_above = 0.0

    def value(self, z: np.ndarray) -> np.ndarray:
        return np.maximum(z, 0)

    def gradient(self, z: np.ndarray, a: np.ndarray) -> np.ndarray:
        return a * (z > 0)

    def image(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.maximum(lower, 0), np.maximum(upper, 0)

    def relax(self, lower: np.ndarray, upper: np.ndarray) -> Triangle:
        below, above = np.maximum(-lower, 0), np.maximum(upper, 0)
        most = (upper > 0).astype(lower.dtype)
        least = most * (lower >= 0)
        slope = above / (above + below + (1 - most))  # the last term only keeps 0/0 away
        # Whatever rounding did to the slope, this line clears both ends of the interval.
        offset = np.maximum(slope * below, (1 - slope) * above)
        offset *= 1 + rounding.gamma(0, lower.dtype)
        offset += (most - least) * rounding.underflow(lower.dtype)
        return Triangle(least, most, slope, offset)

    def derivatives(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        triangle = self.relax(lower, upper)
        return triangle.least, triangle.most

    def unstable(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return (lower < 0) & (upper > 0)

    def split_point(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return np.zeros_like(lower)


RELU = Relu()
