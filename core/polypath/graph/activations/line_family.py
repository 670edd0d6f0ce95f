"""The relaxation of every function but the ReLU: three lines on each side, and all between."""

from dataclasses import dataclass

import numpy as np

from polypath import rounding
from polypath.graph.activations.function import Lines, Path, Relaxation, row_dot


@dataclass(frozen=True)
class LineFamily(Relaxation):
    """Lines at the alphas 0, 1/2 and 1. A mixture of two bounding lines is again one.

    The middle line is the tightest on average. Both fields start with the axes (side, line), the
    lower side first.
    """

    slopes: np.ndarray  # (2, 3, operands, batch, neurons)
    offsets: np.ndarray  # (2, 3, batch, neurons)
    gap: np.ndarray  # (batch, neurons) between the middle lines, at the centre

    @classmethod
    def of(cls, slopes: np.ndarray, offsets: np.ndarray, centre: np.ndarray) -> "LineFamily":
        """`centre` is (operands, batch, neurons)."""
        below, above = offsets[:, 1] + (slopes[:, 1] * centre).sum(1)
        zeros = np.zeros_like(below)
        return cls(zeros, zeros + 1, slopes, offsets, np.maximum(above - below, 0))

    @property
    def steepest(self) -> np.ndarray:
        return np.concatenate(np.abs(self.slopes).max((0, 1)), -1)

    def alpha(self, path: Path) -> np.ndarray:
        return self.least + 0.5  # the outer lines pay only where an optimiser picks them

    def _line(self, side: int, alpha: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        if (alpha == 0.5).all():
            return list(self.slopes[side, 1]), self.offsets[side, 1]
        left, right = np.maximum(1 - 2 * alpha, 0), np.maximum(2 * alpha - 1, 0)

        def mix(three: np.ndarray) -> np.ndarray:
            return three[1] + left * (three[0] - three[1]) + right * (three[2] - three[1])

        return [mix(three) for three in self.slopes[side].swapaxes(0, 1)], mix(self.offsets[side])

    def lines(self, alpha: np.ndarray) -> Lines:
        """Exact at the alphas 0, 1/2 and 1, to which others are rounded."""
        which = np.rint(2 * alpha).astype(int)
        parts = []
        for slopes, offsets in zip(self.slopes, self.offsets, strict=True):
            parts += [np.concatenate(np.choose(which, slopes), -1), np.choose(which, offsets)]
        return Lines(*parts)

    def band(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, ...]:
        slopes, offsets = self.slopes[:, 1], self.offsets[:, 1]
        slope = slopes[0] / 2 + slopes[1] / 2
        ends = np.stack([np.split(end, len(slope), -1) for end in (lower, upper)])
        tilt = (slopes - slope)[:, None] * ends  # (side, end, operands, batch, neurons)
        size = np.abs(offsets) + np.abs(tilt).max(1).sum(1)
        low = rounding.down(offsets[0] + tilt[0].min(0).sum(0), size[0], 4)
        high = rounding.up(offsets[1] + tilt[1].max(0).sum(0), size[1], 4)
        return np.concatenate(slope, -1), low, high

    def backward(self, a: np.ndarray, alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (below, low), (above, high) = self._line(0, alpha), self._line(1, alpha)
        positive, negative = np.maximum(a, 0), np.minimum(a, 0)
        parts = [positive * p + negative * q for p, q in zip(below, above, strict=True)]
        coefficients = parts[0] if len(parts) == 1 else np.concatenate(parts, -1)
        return coefficients, row_dot(positive, low) + row_dot(negative, high)

    def forward(
        self, a: np.ndarray, alpha: np.ndarray, z: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        values = self.offsets
        for k, operand in enumerate(np.split(z, self.slopes.shape[2], -1)):
            values = values + self.slopes[:, :, k] * operand
        first, middle, last = np.where(a < 0, values[1], values[0])
        rate = 2 * np.where(alpha < 0.5, middle - first, last - middle)
        return middle + rate * (alpha - 0.5), a * rate

    def loss(self, a: np.ndarray) -> np.ndarray:
        return np.abs(a) * self.gap

    def rounding_error(self, magnitude: np.ndarray, source: np.ndarray, nodes: int) -> np.ndarray:
        dtype, count = magnitude.dtype, self.gap.shape[-1]
        mixing = 12  # the roundings in `_line`, each relative to the largest of three lines
        each = rounding.gamma(nodes + mixing, dtype) * magnitude + source
        error = (np.abs(self.slopes).max((0, 1, 3)) * each.reshape(-1, count)).sum(0)
        offsets = np.abs(self.offsets).max((0, 1, 2))
        error += rounding.gamma(nodes + mixing + 2 * count, dtype) * offsets
        return error + mixing * rounding.underflow(dtype) * (
            1 + magnitude.reshape(-1, count).sum(0)
        )
