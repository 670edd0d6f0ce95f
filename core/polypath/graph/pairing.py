"""Keeping the relation between two like networks on related inputs.

Relaxed on their own, two ReLUs on nearly the same value can come apart by the whole gap of their
triangles. So the second is written as the first plus their difference, which lies between zero and
the difference of their inputs (the idea of ReluDiff).
"""

import itertools

import numpy as np

from polypath import rounding
from polypath.graph.activations.function import Function
from polypath.graph.activations.line_family import LineFamily
from polypath.graph.activations.relu import RELU
from polypath.graph.nodes import Activation, Graph, Linear, Node, renumbered
from polypath.graph.operators import Sparse


class ReluDifference(Function):
    """relu(w) - relu(z), with the operands z, w and d, where d is always w - z."""

    name = "relu difference"
    arity = 3

    def value(self, z: np.ndarray) -> np.ndarray:
        first, second, _ = np.split(z, 3, -1)
        return RELU.value(second) - RELU.value(first)

    def gradient(self, z: np.ndarray, a: np.ndarray) -> np.ndarray:
        first, second, _ = np.split(z, 3, -1)
        return np.concatenate([-a * (first > 0), a * (second > 0), 0 * a], -1)

    def image(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (z, w, d), (zu, wu, du) = np.split(lower, 3, -1), np.split(upper, 3, -1)
        least = rounding.down(RELU.value(w) - RELU.value(zu))
        most = rounding.up(RELU.value(wu) - RELU.value(z))
        return np.fmax(least, np.minimum(d, 0)), np.fmin(most, np.maximum(du, 0))

    def relax(self, lower: np.ndarray, upper: np.ndarray) -> LineFamily:
        """On each side: a line in d, a line from the two triangles, and the better one between."""
        lower, upper = (np.stack(np.split(end, 3, -1)) for end in (lower, upper))
        triangles, centre = RELU.relax(lower, upper), lower / 2 + upper / 2
        alpha, _, chord, offset = triangles.lines(triangles.alpha("area"))
        flipped, zero = RELU.relax(-upper[2], -lower[2]), np.zeros_like(offset[0])
        # min(d, 0) = -relu(-d) <= relu(w) - relu(z) <= relu(d)
        slopes = np.array(
            [
                [[zero, zero, flipped.slope], [-chord[0], alpha[1], zero]],
                [[zero, zero, chord[2]], [-alpha[0], chord[1], zero]],
            ]
        )
        offsets = np.array([[-flipped.offset, -offset[0]], [offset[2], offset[1]]])
        heights = offsets + (slopes * centre).sum(2)
        by_difference = np.array([heights[0, 0] > heights[0, 1], heights[1, 0] < heights[1, 1]])
        slopes = np.insert(
            slopes, 1, np.where(by_difference[:, None], slopes[:, 0], slopes[:, 1]), 1
        )
        return LineFamily.of(
            slopes,
            np.insert(offsets, 1, np.where(by_difference, offsets[:, 0], offsets[:, 1]), 1),
            centre,
        )

    def unstable(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        crossing = np.split(RELU.unstable(lower, upper), 3, -1)
        open_ = crossing[0] | crossing[1]
        wide = np.split(super().unstable(lower, upper), 3, -1)[2]
        return np.concatenate([crossing[0], crossing[1], open_ & wide], -1)

    def split_point(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return np.where(RELU.unstable(lower, upper), 0, super().split_point(lower, upper))


DIFFERENCE = ReluDifference()


def _partners(graph: Graph, points: np.ndarray) -> dict[int, int]:
    """For each ReLU layer that nearly repeats an earlier one at these points, that one."""
    values, partners = graph.evaluate(points), {}
    layers = [
        (i, values[node.source])
        for i, node in graph.activations.items()
        if node.function.has_phases
    ]
    for (first, z), (second, w) in itertools.combinations(layers, 2):
        alike = z.shape == w.shape and np.abs(w - z).mean() < 0.5 * z.std(0).mean()
        if alike and first not in partners and second not in partners:
            partners[second] = first
    return partners


def pair_networks(graph: Graph, lower: np.ndarray, upper: np.ndarray) -> Graph:
    """The same function, with like layers paired. `lower` and `upper` are a typical box."""
    partners = _partners(graph, np.random.default_rng(0).uniform(lower, upper, (32, len(lower))))
    nodes: list[Node] = []
    new: dict[int, int] = {}

    def add_sum(size: int, *terms: tuple[int, list[float]]) -> int:
        """Each term is a node, and its weight in each block of `size` neurons."""
        operators = []
        for source, weights in terms:
            gather = Sparse.gather(np.tile(np.arange(size), len(weights)), size)
            operators.append((source, gather.scaled(np.repeat(np.array(weights, float), size))))
        nodes.append(Linear(tuple(operators), *np.zeros((2, operators[0][1].shape[0]))))
        return len(nodes) - 1

    for index, node in enumerate(graph.nodes):
        if isinstance(node, Activation) and index in partners:
            partner, size = partners[index], node.size
            operands = add_sum(
                size,
                (new[graph.activations[partner].source], [1, 0, -1]),
                (new[node.source], [0, 1, 1]),
            )
            nodes.append(Activation(operands, DIFFERENCE, size))
            add_sum(size, (new[partner], [1]), (len(nodes) - 1, [1]))
        else:
            nodes.append(renumbered(node, new))
        new[index] = len(nodes) - 1
    return Graph(nodes)
