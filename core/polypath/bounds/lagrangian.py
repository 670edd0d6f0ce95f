"""Bounding an objective under constraints, such as splits, with a multiplier for each."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np

from polypath import rounding
from polypath.bounds.backward import Walk, substitute
from polypath.bounds.relaxed import Relaxed, RelaxedGraph, Steering, require_proof
from polypath.graph import Graph
from polypath.graph.activations.function import Path
from polypath.kernels import by_columns

Tape = dict[int, np.ndarray]  # the coefficients that a walk brought to each activation


@dataclass(frozen=True)
class Lagrangian:
    """Each row is the function sum over k of multiplier[k] * (sign[k] * z[column[k]] - limit[k]).

    z is the bounded nodes side by side (`Graph.columns`). The first `leading` terms are the
    objective, with multipliers that add up to 1. The others are constraints: terms that are known
    not to be positive. Together with the alphas this is the whole certificate of a bound.
    """

    column: np.ndarray  # (rows, terms)
    sign: np.ndarray  # (rows, terms) 1 or -1, and 0 for padding
    limit: np.ndarray  # (rows, terms)
    multiplier: np.ndarray  # (rows, terms) not negative
    scale: np.ndarray  # (rows, terms) how large a multiplier is likely to get
    alphas: np.ndarray  # (rows, activations side by side)
    leading: int = field(default=1, kw_only=True)

    def __len__(self) -> int:
        return len(self.column)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return self.map(lambda array: array[rows])

    @property
    def last_column(self) -> int:
        """No walk need start above it."""
        return (self.column * (self.sign != 0)).max()

    @staticmethod
    def as_margin(bound: np.ndarray) -> np.ndarray:
        """A negative bound on a row, as one on its largest leading term.

        Their multipliers add up to 1 only within float32's rounding.
        """
        return (1 + 1e-5) * bound

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        arrays = (function(getattr(self, array.name)) for array in fields(self)[:-1])
        return type(self)(*arrays, leading=self.leading)


def side_by_side(graph: Graph, parts: dict[int, np.ndarray], rows: int = 1) -> np.ndarray:
    """Arrays for each activation, laid out as alphas are."""
    blocks = [
        np.broadcast_to(parts[i], (rows, graph.nodes[i].size)) for i in graph.alphas if i in parts
    ]
    return np.concatenate([np.zeros((rows, 0), np.float32), *blocks], 1)


def start_alphas(relaxed: RelaxedGraph, rows: int, path: Path = "area") -> np.ndarray:
    alphas = {index: relaxation.alpha(path) for index, relaxation in relaxed.relaxations.items()}
    return side_by_side(relaxed.graph, alphas, rows)


def objectives(column: np.ndarray, sign: np.ndarray, alphas: np.ndarray) -> Lagrangian:
    """Rows that each bound one neuron, with a sign, under no constraint."""
    ones = np.ones((len(column), 1), np.float32)
    return Lagrangian(column[:, None], sign[:, None], np.zeros(ones.shape), ones, ones, alphas)


def conjunction(
    relaxed: RelaxedGraph, form: np.ndarray, limit: np.ndarray, lower: np.ndarray
) -> Lagrangian:
    """For disjuncts with these rows (disjuncts, rows), a mixture that is positive where they fail.

    Rows can be impossible together although each is possible. The mixture starts on the row whose
    known lower bound comes closest to its limit.
    """
    count, rows = form.shape
    best = np.nan_to_num(lower - limit, nan=-np.inf).argmax(1)[:, None]
    padding = np.isinf(limit)
    best = np.where(np.take_along_axis(padding, best, 1), padding.argmin(1)[:, None], best)
    form, limit = (np.where(padding, np.take_along_axis(a, best, 1), a) for a in (form, limit))
    return Lagrangian(
        form + relaxed.graph.columns[relaxed.graph.output].start,
        np.ones((count, rows), np.int8),
        limit,
        (np.arange(rows) == best).astype(np.float32),
        np.full((count, rows), 0.5, np.float32),
        start_alphas(relaxed, count),
        leading=rows,
    )


def width(graph: Graph) -> int:
    """Of the bounded nodes side by side."""
    return graph.columns[graph.output].stop


def _walk(
    relaxed: RelaxedGraph, rows: Lagrangian, alphas: Tape, multiplier: np.ndarray, tape: Tape | None
) -> Walk:
    """The backward walk of each row. There is one region a row, or one for all."""
    graph, count, last = relaxed.graph, len(rows), rows.last_column
    seeds = np.zeros(width(graph) * count, relaxed.dtype, like=rows.alphas)
    places = rows.column * count + np.arange(count, like=rows.alphas)[:, None]
    np.add.at(seeds, places, multiplier * rows.sign)
    seeds = by_columns(seeds.reshape(-1, count).T)
    pending = {node: seeds[:, part] for node, part in graph.columns.items() if part.start <= last}
    coefficients, constant, error = substitute(relaxed, pending, alphas, tape)
    return Walk(coefficients, constant - (multiplier * rows.limit).sum(1), error)


def proved_walk(relaxed: Relaxed, rows: Lagrangian) -> Walk:
    """What steering produced is not trusted to be in range."""
    require_proof(relaxed)
    graph, alphas = relaxed.graph, {}
    multiplier = np.where(rows.sign == 0, 0, np.maximum(rows.multiplier.astype(relaxed.dtype), 0))
    for index, relaxation in relaxed.relaxations.items():
        chosen = rows.alphas[:, graph.alphas[index]]
        alphas[index] = np.fmin(np.fmax(chosen, relaxation.least), relaxation.most)
    walk = _walk(relaxed, rows, alphas, multiplier, None)
    sizes = np.concatenate([relaxed.magnitudes[node] for node in graph.bounded])[rows.column]
    total = np.where(rows.sign == 0, 0, multiplier * (sizes + np.abs(rows.limit))).sum(1)
    factor = rounding.gamma(rows.column.shape[1] + len(graph.nodes), relaxed.dtype)
    return walk._replace(error=walk.error + factor * total)


def proved_form(relaxed: Relaxed, rows: Lagrangian) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients (rows, inputs) and constants (rows,) of linear forms below the rows."""
    return proved_walk(relaxed, rows).at_input(relaxed, (len(rows),))


def guide_form(
    steering: Steering, rows: Lagrangian, tape: Tape | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The same without any rounding error, so that they may lie a little above the rows."""
    alphas = {index: rows.alphas[:, part] for index, part in steering.graph.alphas.items()}
    walk = _walk(steering, rows, alphas, rows.multiplier.astype(steering.dtype), tape)
    return walk.at_input(steering, (len(rows),))


def lower_bounds(relaxed: Relaxed, rows: Lagrangian) -> np.ndarray:
    """(rows,) proved over the regions."""
    return relaxed.region.minimum(*proved_form(relaxed, rows))
