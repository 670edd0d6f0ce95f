"""A matrix that is zero outside some dense blocks."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from polypath.graph.operators import (
    COPY_COST,
    Dense,
    Entries,
    Operator,
    Tile,
    distinct,
    renumbering,
)
from polypath.kernels import constant

_CELLS = 1 << 21  # in each tile of a whole matrix


class Tiled(Operator):
    """No two tiles share a cell.

    These are the largest arrays of a large network, so each is stored only once: the
    transpose and the absolute value are views, and float32 weights are widened a tile at a time.
    """

    def __init__(self, tiles: Sequence[Tile], shape: tuple[int, int], unsigned: bool = False):
        self.stored, self.shape, self.unsigned = tiles, shape, unsigned
        self._dtype = tiles[0].weights.dtype if tiles else np.dtype(np.float32)

    @classmethod
    def whole(cls, matrix: np.ndarray) -> "Tiled":
        """A dense matrix, in its own type and without a copy."""
        rows, columns = map(np.arange, matrix.shape)
        step = max(1, _CELLS // len(columns))
        spans = (slice(start, start + step) for start in range(0, len(rows), step))
        return cls([Tile(rows[s], columns, matrix[s].T) for s in spans], (len(rows), len(columns)))

    def _weights(self, weights: np.ndarray) -> np.ndarray:
        return np.abs(weights) if self.unsigned else weights

    @cached_property
    def _spans(self) -> list[tuple[Any, Any]]:
        return [(_as_slice(tile.rows), _as_slice(tile.columns)) for tile in self.stored]

    def _apply(self, x: np.ndarray) -> np.ndarray:
        dtype = np.promote_types(x.dtype, self._dtype)
        inputs = np.ascontiguousarray(x.T).astype(dtype, copy=False)
        outputs = np.zeros((self.shape[0], len(x)), dtype, like=x)
        for tile, span in zip(self.stored, self._spans, strict=True):
            rows, columns = (s if isinstance(s, slice) else constant(s, x) for s in span)
            read = inputs[columns] if isinstance(columns, slice) else inputs.take(columns, 0)
            weights = self._weights(constant(tile.weights, x)).astype(dtype, copy=False)
            outputs[rows] += weights.T @ read
        return outputs.T

    @cached_property
    def T(self) -> "Tiled":
        tiles = [Tile(tile.columns, tile.rows, tile.weights.T) for tile in self.stored]
        return Tiled(tiles, (self.shape[1], self.shape[0]), self.unsigned)

    @cached_property
    def absolute(self) -> "Tiled":
        return Tiled(self.stored, self.shape, unsigned=True)

    @cached_property
    def cost(self) -> int:
        return sum(t.weights.size + COPY_COST * sum(t.weights.shape) for t in self.stored)

    @cached_property
    def fan(self) -> int:
        by_row, by_column = (np.zeros(size, int) for size in self.shape)
        for tile, (rows, columns) in zip(self.stored, self._spans, strict=True):
            by_row[rows] += len(tile.columns)
            by_column[columns] += len(tile.rows)
        return int(max(by_row.max(initial=0), by_column.max(initial=0)))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Tiled":
        tiles = [t._replace(weights=function(self._weights(t.weights))) for t in self.stored]
        return Tiled(tiles, self.shape)

    def scaled(self, factor: np.ndarray) -> None:
        """Its weights may be too narrow to hold the products."""

    def _parts(self, rows: np.ndarray) -> Iterator[Tile]:
        """What each tile has of these rows, which are distinct, and numbered by their position."""
        positions = renumbering(rows, self.shape[0])
        for tile in self.stored:
            found = positions[tile.rows]
            if len(inside := np.flatnonzero(found < len(rows))) == len(found):
                yield tile._replace(rows=found)
            elif len(inside):
                yield Tile(found[inside], tile.columns, tile.weights.T[inside].T)

    def rows(self, rows: np.ndarray) -> np.ndarray:
        wanted, repeats = np.unique(np.asarray(rows), return_inverse=True)
        matrix = np.zeros((len(wanted), self.shape[1]), self._dtype)
        for tile in self._parts(wanted):
            columns = _as_slice(tile.columns)
            cells = (tile.rows if isinstance(columns, slice) else tile.rows[:, None], columns)
            matrix[cells] = self._weights(tile.weights.T)
        return np.asarray(matrix[repeats], like=rows)

    def entries(self, rows: np.ndarray) -> Entries:
        block = self.rows(rows)
        positions, columns = np.nonzero(block)
        return positions, columns, block[positions, columns].astype(float)

    def support(self, rows: np.ndarray) -> np.ndarray:
        reached = [t.columns[t.weights.any(1)] for t in self._parts(distinct(rows, self.shape[0]))]
        return distinct(np.concatenate([np.zeros(0, int), *reached]), self.shape[1])

    def restrict(self, rows: np.ndarray, columns: np.ndarray) -> Operator:
        if len(distinct(rows, self.shape[0])) < len(rows):
            return Dense(self.rows(rows).take(columns, 1).astype(float))
        narrowed = Tiled(list(self._parts(rows)), (len(rows), self.shape[1]))
        return Tiled(list(narrowed.T._parts(columns)), (len(columns), len(rows)), self.unsigned).T


def _as_slice(indices: np.ndarray) -> Any:
    """A slice needs no copy."""
    is_run = len(indices) and indices[-1] - indices[0] == len(indices) - 1
    is_run = is_run and (indices[1:] > indices[:-1]).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_run else indices
