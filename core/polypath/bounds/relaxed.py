"""A graph whose activations are replaced by bounding lines, for a batch of regions.

It comes in two types. Walks over a `Relaxed` count their rounding error, and so give proofs. Walks
over a `Steering` do not. They choose slopes, multipliers and branches, and nothing that proves
takes one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from polypath import rounding
from polypath.bounds.region import Bounds, Box, Interval
from polypath.graph import Activation, Graph, Input, Linear, Relaxation
from polypath.graph.cone import Origin, cone
from polypath.graph.nodes import renumbered
from polypath.kernels import by_columns, take_columns, take_rows

_as_float32 = partial(by_columns, dtype=np.float32)


@dataclass
class RelaxedGraph:
    """What the two types have in common."""

    graph: Graph
    region: Box
    bounds: Bounds = field(default_factory=dict)
    relaxations: dict[int, Relaxation] = field(default_factory=dict)  # by activation

    @property
    def dtype(self) -> np.dtype:
        return self.region.lower.dtype

    def take(self, owners: np.ndarray, before: int | None = None) -> Self:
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

    def up_to(self, target: int) -> Self:
        """With this node as the output."""
        relaxations = {index: part for index, part in self.relaxations.items() if index < target}
        return replace(
            self,
            graph=Graph(self.graph.nodes[: target + 1], self.graph.is_folded),
            relaxations=relaxations,
        )


@dataclass
class Steering(RelaxedGraph):
    """It ignores rounding, and is mostly in float32."""

    @classmethod
    def of(cls, graph: Graph, region: Box, bounds: Bounds) -> "Steering":
        bounds = {node: interval.map(_as_float32) for node, interval in bounds.items()}
        relaxations = {i: n.function.relax(*bounds[n.source]) for i, n in graph.activations.items()}
        return cls(graph.float32, region.map(_as_float32), bounds, relaxations)


@dataclass
class Relaxed(RelaxedGraph):
    """Filled in node by node, so the first nodes can be used to bound the next."""

    # By node, each (neurons,) and for the whole batch: a bound on its size, and the rounding error
    # that a coefficient of size 1 can pick up from there back to the next activations.
    magnitudes: list[np.ndarray] = field(default_factory=list)
    errors: list[np.ndarray] = field(default_factory=list)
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

    def enter(self, index: int) -> None:
        """Take in the next node. An activation's source must have its bounds."""
        node = self.graph.nodes[index]
        count = len(self.graph.nodes)
        if isinstance(node, Linear):
            magnitude, error = node.size_and_error(self.magnitudes, count)
            for source, operator in node.terms:
                if isinstance(self.graph.nodes[source], Linear):
                    error += operator.absolute(self.errors[source])
        elif isinstance(node, Activation):
            lower, upper = self.bounds[source := node.source]
            self.relaxations[index] = relaxation = node.function.relax(lower, upper)
            hull = node.function.image(lower.min(0, keepdims=True), upper.max(0, keepdims=True))
            magnitude = Interval(*hull).magnitude
            error = relaxation.rounding_error(self.magnitudes[source], self.errors[source], count)
        else:
            magnitude, error = self.region.magnitude, np.zeros(node.size, self.dtype)
        self.magnitudes.append(magnitude)
        self.errors.append(error)

    def set_bounds(self, index: int, bounds: Interval) -> None:
        self.bounds[index] = bounds
        self.magnitudes[index] = np.fmin(self.magnitudes[index], bounds.magnitude)

    @property
    def underflow(self) -> Any:
        """What underflow in the coefficients can cost a whole walk."""
        sizes = np.concatenate(self.magnitudes)
        return 4 * len(sizes) * rounding.underflow(self.dtype) * (sizes.sum() + len(sizes))

    def unstable(self, node: int) -> np.ndarray:
        """(batch, neurons) those whose bounds are worth improving."""
        lower, upper = self.bounds[node]
        functions = self.graph.functions.get(node)
        if functions is None:  # the output, or a node that is copied into operands
            return upper - lower > 1e-9 * np.abs(upper)
        return reduce(np.logical_or, (function.unstable(lower, upper) for function in functions))

    def after(self, cut: int) -> "Relaxed":
        """The nodes from one of `graph.cuts` on, with its bounds as the region."""
        if not cut:
            return self
        first, numbers = self.graph.activations[cut], range(-cut, len(self.graph.nodes))
        later = (renumbered(node, numbers) for node in self.graph.nodes[cut + 1 :])
        return Relaxed(
            Graph([Input(first.size), *later]),
            Box(*first.function.image(*self.bounds[first.source])),
            {index - cut: ends for index, ends in self.bounds.items() if index > cut},
            {index - cut: lines for index, lines in self.relaxations.items() if index > cut},
            self.magnitudes[cut:],
            self.errors[cut:],
        )

    def moved(self, put: Callable[[np.ndarray], np.ndarray]) -> "Relaxed":
        """With all that walks need on a device."""
        relaxations = {index: part.map(put) for index, part in self.relaxations.items()}
        errors = list(map(put, self.errors))
        return replace(self, region=self.region.map(put), relaxations=relaxations, errors=errors)

    def steering(self, in_float32: bool = True) -> Steering:
        """The same lines, without their rounding errors."""
        if not in_float32:
            return Steering(self.graph, self.region, self.bounds, self.relaxations)
        relaxations = {index: part.map(_as_float32) for index, part in self.relaxations.items()}
        return Steering(self.graph.float32, self.region.map(_as_float32), {}, relaxations)

    def cone(self, target: int, neurons: np.ndarray) -> tuple["Relaxed", Origin]:
        """The part that these neurons depend on, less what is zero all over the batch."""
        graph, origin = cone(self.graph, target, neurons, np.zeros(1, int), self.magnitudes)
        part = Relaxed(graph, self.region.map(partial(take_columns, columns=origin[0][1])))
        for new, (old, kept) in origin.items():
            take = partial(take_columns, columns=kept)
            part.magnitudes.append(self.magnitudes[old][kept])
            part.errors.append(self.errors[old][kept])
            if old in self.relaxations:
                part.relaxations[new] = self.relaxations[old].map(take)
            if old in self.bounds:
                part.bounds[new] = self.bounds[old].map(take)
        return part, origin


def require_proof(relaxed: object) -> None:
    """For every function whose result counts as proved."""
    if not isinstance(relaxed, Relaxed):
        raise TypeError(f"a proof needs a Relaxed, and a {type(relaxed).__name__} only steers")
