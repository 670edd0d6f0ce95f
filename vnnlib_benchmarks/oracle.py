"""The exact optimum of a small ReLU network over a box, in rationals.

The box is cut along every neuron's hyperplane in turn. On each piece the network is affine, so the
optimum lies at a vertex of one of them. No code is shared with polypath.
"""

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

Layers = Sequence[tuple[np.ndarray, np.ndarray]]  # weights (inputs, outputs) and biases


class Vertex(NamedTuple):
    point: np.ndarray  # of Fractions
    values: np.ndarray  # of the current layer
    faces: frozenset[object]  # the hyperplanes that it lies on


def rational(array: np.ndarray) -> np.ndarray:
    return np.vectorize(Fraction, otypes=[object])(np.asarray(array, float))


def _cut(piece: list[Vertex], heights: list[Fraction], face: object) -> Iterator[list[Vertex]]:
    """The parts on both sides of a hyperplane. Surplus points inside a part do no harm."""
    if min(heights) >= 0 or max(heights) <= 0:
        yield piece
        return
    pairs = list(zip(piece, heights, strict=True))
    on = [vertex._replace(faces=vertex.faces | {face}) for vertex, height in pairs if height == 0]
    for (a, above), (b, below) in itertools.product(pairs, pairs):
        if above > 0 > below and len(shared := a.faces & b.faces) >= len(a.point) - 1:
            t = above / (above - below)
            on.append(
                Vertex(
                    a.point + t * (b.point - a.point),
                    a.values + t * (b.values - a.values),
                    shared | {face},
                )
            )
    for sign in (1, -1):
        yield on + [vertex for vertex, height in pairs if sign * height > 0]


def linear_pieces(layers: Layers, lower: np.ndarray, upper: np.ndarray) -> list[list[Vertex]]:
    """The pieces, with the outputs at their vertices. The box's ends are Fractions."""
    corners = {}
    for point in itertools.product(*zip(lower, upper, strict=True)):
        faces = frozenset((axis, end) for axis, end in enumerate(point))
        corners[point] = Vertex(np.array(point), np.array(point), faces)
    pieces = [list(corners.values())]
    for depth, (weight, bias) in enumerate(layers):
        weight, bias = rational(weight), rational(bias)
        pieces = [[v._replace(values=v.values @ weight + bias) for v in piece] for piece in pieces]
        if depth < len(layers) - 1:
            for k in range(len(bias)):
                cuts = (
                    _cut(piece, [v.values[k] for v in piece], ("relu", depth, k))
                    for piece in pieces
                )
                pieces = [part for parts in cuts for part in parts]
            pieces = [
                [v._replace(values=np.maximum(v.values, 0)) for v in piece] for piece in pieces
            ]
    return pieces


def least_maximum(pieces: list[list[Vertex]], rows: np.ndarray) -> Fraction:
    """The least that the largest of `rows @ outputs` can be. There are one or two rows."""
    rows = rational(rows)
    if len(rows) == 2:
        cuts = (
            _cut(piece, [(rows[0] - rows[1]) @ v.values for v in piece], "rows") for piece in pieces
        )
        pieces = [part for parts in cuts for part in parts]
    return min(max(rows @ vertex.values) for piece in pieces for vertex in piece)
