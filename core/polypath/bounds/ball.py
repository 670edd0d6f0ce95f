"""L1 and L2 balls, cut by a box."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from polypath import rounding
from polypath.bounds.region import Box
from polypath.graph.activations.function import row_dot
from polypath.graph.nodes import NEURON_COST


def neighbourhood(centre: np.ndarray, radius: float, norm: float, limits: Box) -> Box:
    """The points within `limits` that are at most `radius` from `centre` (batch, inputs)."""
    if not radius:
        return Box(centre, centre)
    lower = np.maximum(np.nextafter(centre - radius, -np.inf), limits.lower)
    upper = np.minimum(np.nextafter(centre + radius, np.inf), limits.upper)
    return Box(lower, upper) if norm == np.inf else Ball(lower, upper, centre, radius, int(norm))


def dual_norm(coefficients: np.ndarray, norm: float) -> np.ndarray:
    """How fast linear forms (..., inputs) can change over a distance in `norm`."""
    if norm == 2:
        return np.sqrt(np.einsum("...n,...n->...", coefficients, coefficients))
    sizes = np.abs(coefficients)
    return sizes.max(-1) if norm == 1 else sizes.sum(-1)


@dataclass(frozen=True)
class Ball(Box):
    """The part of each box within `radius` of `centre`. Whatever holds on the box holds here."""

    centre: np.ndarray  # (batch or 1, inputs)
    radius: float
    norm: int  # 1 or 2

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Ball":
        lower, upper, centre = map(function, (self.lower, self.upper, self.centre))
        return replace(self, lower=lower, upper=upper, centre=centre)

    def within(self, lower: np.ndarray, upper: np.ndarray) -> "Ball":
        """Each box shrinks to what the others of its inputs leave of the radius."""
        apart = np.maximum(np.maximum(lower - self.centre, self.centre - upper), 0) ** self.norm
        whole = self.radius**self.norm
        total = apart.sum(1, keepdims=True)
        left = rounding.up(whole - total + apart, whole + total + apart, apart.shape[1] + 4)
        reach = np.where(left < 0, -1, rounding.up(np.abs(left) ** (1 / self.norm)))
        least = rounding.cast_down(rounding.down(self.centre - reach), lower.dtype)
        most = rounding.cast_up(rounding.up(self.centre + reach), lower.dtype)
        return replace(self, lower=np.maximum(lower, least), upper=np.minimum(upper, most))

    @property
    def cost(self) -> int:
        return 15 * NEURON_COST * self.lower.shape[1]

    @cached_property
    def middle(self) -> np.ndarray:
        return np.clip(self.centre, self.lower, self.upper).astype(self.lower.dtype)

    @cached_property
    def _offsets(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From the centre to the box's two ends, and to its nearest point."""
        low, high = rounding.down(self.lower - self.centre), rounding.up(self.upper - self.centre)
        return low, high, np.minimum(np.maximum(low, 0), high)

    def minimum(self, coefficients: np.ndarray, constant: np.ndarray) -> np.ndarray:
        """For any price, add price * (|step|^p - radius^p) / p and minimise input by input."""
        coefficients = coefficients.astype(coefficients.dtype, "C", copy=False)
        step, price = self._cheapest(coefficients)
        spent, whole = (np.abs(step) ** self.norm).sum(-1), self.radius**self.norm
        price = price[..., 0] / self.norm
        value = row_dot(coefficients, self.centre + step) + price * (spent - whole) + constant
        size = row_dot(np.abs(coefficients), np.abs(self.centre) + np.abs(step))
        size = size + price * (spent + whole + 1e-20) + np.abs(constant)
        bound = rounding.down(value, size, 2 * coefficients.shape[-1] + 8)
        return rounding.cast_down(bound, np.result_type(coefficients, constant))

    def corner(self, coefficients: np.ndarray) -> np.ndarray:
        step, price = self._cheapest(coefficients)
        if self.norm == 1:  # the inputs that are just worth their price share what is left
            low, high, near = self._offsets
            more = (np.where(coefficients > 0, low, high) - near) * (np.abs(coefficients) == price)
            left = np.maximum(self.radius - np.abs(step).sum(-1, keepdims=True), 0)
            step = step + more * np.minimum(left / (np.abs(more).sum(-1, keepdims=True) + 1e-30), 1)
        return self._short_of(step).astype(coefficients.dtype, copy=False)

    def nearest(self, points: np.ndarray) -> np.ndarray:
        return self._short_of(super().nearest(points) - self.centre)

    def _short_of(self, step: np.ndarray) -> np.ndarray:
        """Where a step from the centre ends, or leaves the ball."""
        length = (np.abs(step) ** self.norm).sum(-1, keepdims=True) ** (1 / self.norm)
        return self.centre + step / np.maximum(length / self.radius, 1)

    def _cheapest(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A price (..., 1) at which about the radius is spent, and the best step at that price."""
        low, high, near = self._offsets
        if self.norm == 2:
            stretch = self.radius / (dual_norm(coefficients, 2)[..., None] + 1e-15)
            for _ in range(2 if low.shape[-1] > 32 else 5):
                free = coefficients * -stretch
                step = np.minimum(np.maximum(free, low), high)
                moving = row_dot(step * (step == free), step)[..., None] / self.radius**2
                stopped = row_dot(step, step)[..., None] / self.radius**2 - moving
                stretch = stretch * np.sqrt(np.maximum(1 - stopped, 0.01) / (moving + 1e-4))
            price = 1 / stretch
            return np.minimum(np.maximum(coefficients / -price, low), high), price
        end = np.where(coefficients > 0, low, high)
        room, sizes = np.abs(end - near), np.abs(coefficients)
        gain = sizes * (room > 1e-9 * self.radius)
        # The radius goes to the steepest inputs, and seldom reaches more than a few.
        count = int(min(low.shape[-1], 16 + 4 * self.radius / (np.abs(high - low).mean() + 1e-30)))
        top = np.argpartition(-gain, count - 1, -1)[..., :count]
        top = np.take_along_axis(top, np.argsort(-np.take_along_axis(gain, top, -1), -1), -1)
        spent = np.take_along_axis(room, top, -1).cumsum(-1) + np.abs(near).sum(-1, keepdims=True)
        unaffordable = spent >= self.radius
        unaffordable[..., -1] |= count < low.shape[-1]
        price = (np.take_along_axis(gain, top, -1) * unaffordable).max(-1, keepdims=True)
        return np.where(sizes > price, end, near), price
