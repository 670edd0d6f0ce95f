"""The elementwise product of two tensors."""

import numpy as np

from polypath import rounding
from polypath.graph.activations.function import Function
from polypath.graph.activations.line_family import LineFamily


def _corners(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The four products of the ends (2, ...) of two intervals."""
    return np.concatenate([x[0] * y, x[1] * y])


class Product(Function):
    name = "product"
    arity = 2

    def value(self, z: np.ndarray) -> np.ndarray:
        x, y = np.split(z, 2, -1)
        return x * y

    def gradient(self, z: np.ndarray, a: np.ndarray) -> np.ndarray:
        x, y = np.split(z, 2, -1)
        return np.concatenate([a * y, a * x], -1)

    def image(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        corners = _corners(*np.split(np.stack([lower, upper]), 2, -1))
        return rounding.down(corners.min(0)), rounding.up(corners.max(0))

    def derivatives(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        half = lower.shape[-1] // 2
        return np.roll(lower, half, -1), np.roll(upper, half, -1)

    def relax(self, lower: np.ndarray, upper: np.ndarray) -> LineFamily:
        """McCormick's planes, and the plane halfway between each pair.

        For any p and q, xy = qx + py - pq + (x - p)(y - q), and the last term is extreme at a
        corner of the box.
        """
        x, y = np.split(np.stack([lower, lower / 2 + upper / 2, upper]), 2, -1)
        p, q = np.stack([x, x]), np.stack([y, y[::-1]])  # (side, line, batch, neurons)
        rest = np.zeros_like(p)  # zero for McCormick's planes, whose p and q are at a corner
        corners = _corners(x[::2] - x[1], y[::2] - y[1])
        rest[0, 1], rest[1, 1] = corners.min(0), corners.max(0)
        offsets, size = rest - p * q, np.abs(rest) + np.abs(p * q)
        offsets = np.stack(
            [rounding.down(offsets[0], size[0], 2), rounding.up(offsets[1], size[1], 2)]
        )
        return LineFamily.of(np.stack([q, p], 2), offsets, np.stack([x[1], y[1]]))


PRODUCT = Product()
