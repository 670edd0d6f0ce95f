"""A graph whose activations are replaced by bounding lines, for a batch of regions."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from polypath import rounding
from polypath.bounds.region import Bounds, Box, Interval
from polypath.graph import Activation, Graph, Linear, Relaxation
from polypath.graph.cone import Origin, cone
from polypath.kernels import by_columns, take_columns, take_rows

_as_float32 = partial(by_columns, dtype=np.float32)


@dataclass
class Relaxed:
    """Filled in node by node, so the first nodes can be used to bound the next."""

    graph: Graph
    region: Box
    bounds: Bounds = field(default_factory=dict)
    relaxations: dict[int, Relaxation] = field(default_factory=dict)
    # Per node, over the whole batch: a bound on its size, and the rounding error that a coefficient
    # of size 1 can pick up from there back to the next activations. None if it proves nothing.
    magnitudes: list[np.ndarray] = field(default_factory=list)
    slack: list[np.ndarray] | None = field(default_factory=list)
    # How much of a forward bound is not linear in the input. Substituting back can gain no more.
    nonlinear_radius: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: Graph, region: Box, bounds: Bounds) -> "Relaxed":
        relaxed = cls(graph, region)
        for index in range(len(graph.nodes)):
            relaxed.enter(index)
            if index in bounds:
                relaxed.set_bounds(index, bounds[index])
        return relaxed

    @property
    def dtype(self) -> np.dtype:
        return self.region.lower.dtype

    def enter(self, index: int) -> None:
        """Take in the next node. An activation's source must have its bounds."""
        assert self.slack is not None
        node = self.graph.nodes[index]
        count = len(self.graph.nodes)
        if isinstance(node, Linear):
            magnitude, slack = node.size_and_error(self.magnitudes, count)
            for source, operator in node.terms:
                if isinstance(self.graph.nodes[source], Linear):
                    slack += operator.absolute(self.slack[source])
        elif isinstance(node, Activation):
            lower, upper = self.bounds[node.source]
            self.relaxations[index] = relaxation = node.function.relax(lower, upper)
            hull = node.function.image(lower.min(0, keepdims=True), upper.max(0, keepdims=True))
            magnitude = Interval(*hull).magnitude
            slack = relaxation.rounding_error(
                self.magnitudes[node.source], self.slack[node.source], count
            )
        else:
            magnitude, slack = self.region.magnitude, np.zeros(node.size, self.dtype)
        self.magnitudes.append(magnitude)
        self.slack.append(slack)

    def set_bounds(self, index: int, bounds: Interval) -> None:
        self.bounds[index] = bounds
        self.magnitudes[index] = np.fmin(self.magnitudes[index], bounds.magnitude)

    @property
    def underflow(self) -> Any:
        """What underflow in the coefficients can cost a whole walk."""
        sizes = np.concatenate(self.magnitudes)
        return 4 * len(sizes) * rounding.underflow(self.dtype) * (sizes.sum() + len(sizes))

    def take(self, owners: np.ndarray, before: int | None = None) -> "Relaxed":
        """One region for each row, for walks that start below the node `before`."""

        def take(array: np.ndarray) -> np.ndarray:
            return array if array.shape[-2] == 1 else take_rows(array, owners)  # or it broadcasts

        owners = np.asarray(owners, like=self.region.lower)
        relaxations = {
            index: relaxation.map(take)
            for index, relaxation in self.relaxations.items()
            if before is None or index < before
        }
        return replace(self, region=self.region.map(take), bounds={}, relaxations=relaxations)

    def moved(self, put: Callable[[np.ndarray], np.ndarray]) -> "Relaxed":
        """With all that walks need on a device."""
        relaxations = {index: part.map(put) for index, part in self.relaxations.items()}
        slack = self.slack and list(map(put, self.slack))
        return replace(self, region=self.region.map(put), relaxations=relaxations, slack=slack)

    def up_to(self, target: int) -> "Relaxed":
        """With this node as the output."""
        relaxations = {index: part for index, part in self.relaxations.items() if index < target}
        return replace(self, graph=Graph(self.graph.nodes[: target + 1]), relaxations=relaxations)

    def unchecked(self) -> "Relaxed":
        """A float32 copy that ignores rounding, for choosing slopes, multipliers and branches."""
        relaxations = {index: part.map(_as_float32) for index, part in self.relaxations.items()}
        return Relaxed(self.graph.float32, self.region.map(_as_float32), {}, relaxations, [], None)

    @classmethod
    def steering(cls, graph: Graph, region: Box, bounds: Bounds) -> "Relaxed":
        """What `Relaxed.of(...).unchecked()` gives, but sooner."""
        bounds = {node: interval.map(_as_float32) for node, interval in bounds.items()}
        relaxations = {i: n.function.relax(*bounds[n.source]) for i, n in graph.activations.items()}
        return cls(graph.float32, region.map(_as_float32), bounds, relaxations, [], None)

    def cone(self, target: int, neurons: np.ndarray) -> tuple["Relaxed", Origin]:
        """The part that these neurons depend on, less what is zero all over the batch."""
        graph, origin = cone(self.graph, target, neurons, np.zeros(1, int), self.magnitudes)
        part = Relaxed(graph, self.region.map(partial(take_columns, columns=origin[0][1])))
        assert self.slack is not None and part.slack is not None
        for new, (old, own) in origin.items():
            take = partial(take_columns, columns=own)
            part.magnitudes.append(self.magnitudes[old][own])
            part.slack.append(self.slack[old][own])
            if old in self.relaxations:
                part.relaxations[new] = self.relaxations[old].map(take)
            if old in self.bounds:
                part.bounds[new] = self.bounds[old].map(take)
        return part, origin
