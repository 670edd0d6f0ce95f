"""Intervals on neurons, and boxes of inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from polypath import rounding
from polypath.graph import Graph
from polypath.graph.activations.function import row_dot
from polypath.graph.cone import Origin


class Interval(NamedTuple):
    lower: np.ndarray  # (batch, neurons)
    upper: np.ndarray

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Interval":
        return Interval(function(self.lower), function(self.upper))

    def meet(self, other: "Interval | None") -> "Interval":
        """The intersection. NaN says nothing, so the other side stands."""
        if other is None:
            return self
        return Interval(np.fmax(self.lower, other.lower), np.fmin(self.upper, other.upper))

    def outwards(self, dtype: Any) -> "Interval":
        return Interval(rounding.cast_down(self.lower, dtype), rounding.cast_up(self.upper, dtype))

    @classmethod
    def everything(cls, shape: tuple[int, ...], dtype: Any = float, like: Any = None) -> "Interval":
        return cls(*(np.full(shape, end, dtype, like=like) for end in (-np.inf, np.inf)))

    @property
    def magnitude(self) -> np.ndarray:
        """(neurons,) the largest absolute value in the whole batch."""
        return np.maximum(np.abs(self.lower), np.abs(self.upper)).max(0)


Bounds = dict[int, Interval]  # by node


def stacked_bounds(each: Sequence[Bounds]) -> Bounds:
    """Those of several regions as one batch, for the nodes that they all have."""
    return {
        node: Interval(*map(np.vstack, zip(*(bounds[node] for bounds in each), strict=True)))
        for node in each[0]
        if all(node in bounds for bounds in each)
    }


def taken_bounds(bounds: Bounds, origin: Origin) -> Bounds:
    """Those of a graph, for the nodes of another that was cut from it."""
    return {
        new: Interval(*(end[:, neurons] for end in bounds[old]))
        for new, (old, neurons) in origin.items()
        if old in bounds
    }


def join_bounds(graph: Graph, bounds: Bounds) -> Interval:
    """All of a graph's bounds side by side, as `graph.columns` lays them out."""
    return Interval(*(np.hstack([bounds[node][side] for node in graph.bounded]) for side in (0, 1)))


def split_bounds(graph: Graph, joined: Interval) -> Bounds:
    lower, upper = joined
    return {node: Interval(lower[:, part], upper[:, part]) for node, part in graph.columns.items()}


@dataclass(frozen=True)
class Box:
    lower: np.ndarray  # (batch, inputs)
    upper: np.ndarray

    def __len__(self) -> int:
        return len(self.lower)

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Box":
        return Box(function(self.lower), function(self.upper))

    def within(self, lower: np.ndarray, upper: np.ndarray) -> "Box":
        """What these smaller boxes hold of a single region. An empty one has crossed ends."""
        return Box(lower, upper)

    @property
    def cost(self) -> int:
        """The time to minimise one form, in multiply-adds beyond what an input costs anyway."""
        return 0

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.upper - self.lower).all())

    @property
    def middle(self) -> np.ndarray:
        """A point well inside each region."""
        return self.ball[0]

    def nearest(self, points: np.ndarray) -> np.ndarray:
        """A point of each region that is close to the given one. It is for steering."""
        return np.clip(points, self.lower, self.upper)

    @cached_property
    def ball(self) -> tuple[np.ndarray, np.ndarray]:
        """Centre and radius."""
        return rounding.centre_radius(self.lower, self.upper)

    @cached_property
    def magnitude(self) -> np.ndarray:
        return Interval(self.lower, self.upper).magnitude

    @cached_property
    def _reach(self) -> np.ndarray:
        centre, radius = self.ball
        factor = rounding.gamma(centre.shape[1], centre.dtype)
        return radius + factor * (np.abs(centre) + radius)

    def minimum(self, coefficients: np.ndarray, constant: np.ndarray) -> np.ndarray:
        """Lower bounds on linear forms (..., batch, inputs) over the boxes."""
        value = row_dot(coefficients, self.ball[0]) - row_dot(np.abs(coefficients), self._reach)
        lost = 2 * coefficients.shape[-1] * rounding.underflow(value.dtype)
        return rounding.down(value + constant) - lost

    def corner(self, coefficients: np.ndarray) -> np.ndarray:
        """Where the forms are least. It is for steering, and may be a rounding error outside."""
        centre, radius = self.ball
        return centre - np.sign(coefficients) * radius

    def clip(self, coefficients: np.ndarray, room: np.ndarray) -> "Box":
        """Boxes that keep every point where some forms are at most `room` above their minimum.

        `coefficients` is (forms, batch, inputs), and `room` (forms, batch) is rounded up.
        """
        step = rounding.up(room[..., None] / np.abs(coefficients))
        rising = np.where(coefficients > 0, step, np.inf).min(0, initial=np.inf)
        falling = np.where(coefficients < 0, step, np.inf).min(0, initial=np.inf)
        return Box(
            np.maximum(self.lower, rounding.down(self.upper - falling)),
            np.minimum(self.upper, rounding.up(self.lower + rising)),
        )
