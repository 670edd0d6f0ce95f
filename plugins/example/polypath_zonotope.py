"""Zonotopes as a polypath domain. docs/plugins.md walks through this file.

A zonotope is the set centre + sum over k of e_k * generator_k, with each e_k from -1 to 1. Linear
layers map it exactly, and each unstable neuron adds one generator.
"""

from dataclasses import dataclass

import numpy as np

from polypath import hookimpl, rounding
from polypath.bounds import Batch, Bounds, Estimate, Interval
from polypath.graph import Activation, Graph, Linear

POLYPATH_API = 1


@dataclass(frozen=True)
class Shape:
    terms: np.ndarray  # (1 + generators, batch, neurons), the centre first
    error: np.ndarray  # (batch, neurons) a box added on, for rounding and for dropped generators

    def size(self) -> np.ndarray:
        return np.abs(self.terms).sum(0) + self.error

    def interval(self) -> Interval:
        radius = np.abs(self.terms[1:]).sum(0) + self.error
        size = self.size()
        count = len(self.terms)
        centre = self.terms[0]
        return Interval(
            rounding.down(centre - radius, size, count), rounding.up(centre + radius, size, count)
        )


@dataclass(frozen=True)
class Zonotope:
    """Zonotopes, with a new generator for each of the loosest neurons."""

    new_generators: int = 100  # for the input and for each layer; the rest join the box

    def bound(self, graph: Graph, batch: Batch) -> Estimate:
        centre, radius = batch.region.ball
        shapes = [self.widened(Shape(centre[None], np.zeros_like(radius)), radius, 1)]
        bounds: Bounds = {}
        for index, node in enumerate(graph.nodes):
            count = max(len(shape.terms) for shape in shapes)
            if isinstance(node, Linear):
                shapes.append(through_linear(node, shapes, count))
                if index in graph.bounded:
                    bounds[index] = shapes[-1].interval().meet(batch.known.get(index))
            elif isinstance(node, Activation):
                shape, radius = through_activation(node, shapes[node.source], bounds[node.source])
                shapes.append(self.widened(shape, radius, count))
        return Estimate(bounds)

    def widened(self, shape: Shape, radius: np.ndarray, used: int) -> Shape:
        """Add a box to the shape. Its generators come after the `used` terms of all others."""
        neurons = np.argsort(-radius.max(0))[: min(self.new_generators, radius.any(0).sum())]
        new = np.zeros((len(neurons), *radius.shape))
        new[np.arange(len(neurons)), :, neurons] = radius[:, neurons].T
        rest = radius - new.sum(0)
        return Shape(
            np.concatenate([padded(shape.terms, used), new]), rounding.up(shape.error + rest)
        )


def padded(terms: np.ndarray, count: int) -> np.ndarray:
    return np.pad(terms, ((0, count - len(terms)), (0, 0), (0, 0)))


def through_linear(node: Linear, shapes: list[Shape], count: int) -> Shape:
    sources = {index: shapes[index] for index in (0, *node.sources)}
    terms = node.combine({index: padded(shape.terms, count) for index, shape in sources.items()})
    terms[0] += node.bias
    error = node.combine({index: shape.error for index, shape in sources.items()}, absolute=True)
    # The node knows how much rounding it can cause, given the sizes of what goes in.
    _, rounding_error = node.size_and_error(
        {index: shape.size() for index, shape in sources.items()}, count
    )
    return Shape(terms, error + rounding_error)


def through_activation(
    node: Activation, shape: Shape, bounds: Interval
) -> tuple[Shape, np.ndarray]:
    """f(z) lies from `low` to `high` above slope * z: the shape of the middle, and the radius."""
    slope, low, high = node.function.relax(*bounds).band(*bounds)
    middle, radius = rounding.centre_radius(low, high)

    def scaled(array: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """A product has two operands, which lie one after the other."""
        return (array * factor).reshape(*array.shape[:-1], node.function.arity, node.size).sum(-2)

    terms = scaled(shape.terms, slope)
    terms[0] += middle
    size = scaled(shape.size(), np.abs(slope)) + np.abs(middle)
    return Shape(terms, rounding.up(scaled(shape.error, np.abs(slope)), size, len(terms))), radius


@hookimpl
def polypath_domains() -> dict[str, type]:
    return {"zonotope": Zonotope}
