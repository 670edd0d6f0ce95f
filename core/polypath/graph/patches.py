"""Applying an operator to many columns that are zero outside a small set of neurons."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from polypath.graph.operators import Operator, Sparse, distinct

_CACHE = 1 << 16  # numbers that are worked on at a time
_MOST_TILE_BYTES = 1 << 29  # beyond this, each patch cuts out its own part of the operator
_MOST_JUMPS = 2  # between the rows that a tile reads, if they are to be read in place
RUN = 160  # terms that BLAS sums at a time. A sum of such sums has a far smaller rounding error.


def _pieces(rows: int, columns: int) -> Iterator[slice]:
    """Runs of rows that fit the cache."""
    step = max(1, _CACHE // max(1, columns))
    return (slice(start, start + step) for start in range(0, rows, step))


class Patch(NamedTuple):
    """Some columns over a node's neurons, of which only the rows that may not be zero are kept."""

    neurons: np.ndarray  # (rows,) distinct
    matrix: np.ndarray  # (rows, columns); any further columns are zero

    def row_sums(self) -> np.ndarray:
        """(rows,) of absolute values, rounded in the matrix's type."""
        rows, columns = self.matrix.shape
        sums, ones = np.empty(rows, self.matrix.dtype), np.ones(columns, self.matrix.dtype)
        for part in _pieces(rows, columns):
            np.matmul(np.abs(self.matrix[part]), ones, sums[part])
        return sums

    def scale_rows(self, rows: np.ndarray, factor: np.ndarray, out: np.ndarray) -> None:
        """Write these rows to `out`, each times its neuron's `factor`."""
        for part in _pieces(*out.shape):
            scale = factor[self.neurons[rows[part]], None]
            np.multiply(self.matrix.take(rows[part], 0), scale, out[part])

    def positions(self, size: int) -> np.ndarray:
        """(size,) each neuron's row, or -1."""
        table = np.full(size, -1, np.int32)
        table[self.neurons] = np.arange(len(self.neurons))
        return table


def added(patches: Sequence[Patch], size: int) -> Patch:
    """The sum of patches over `size` neurons. Their matrices are used up."""
    if len(patches) == 1:
        return patches[0]
    total, *others = sorted(patches, key=lambda patch: -patch.matrix.size)
    neurons = distinct(np.concatenate([patch.neurons for patch in patches]), size)
    shape = len(neurons), max(patch.matrix.shape[1] for patch in patches)
    if total.matrix.shape != shape:
        total, others = Patch(neurons, np.zeros(shape, total.matrix.dtype)), list(patches)
    positions = total.positions(size)
    for patch in others:
        rows, width = positions[patch.neurons], patch.matrix.shape[1]
        for part in _pieces(len(rows), width):
            total.matrix[rows[part], :width] += patch.matrix[part]
    return total


class PatchOperator:
    """An operator, less the outputs that are not wanted and the inputs that are zero throughout.

    Behind a ReLU that leaves a fraction of the weights. They are cut into small dense tiles, such
    as one for each window of a convolution, and a patch meets only the tiles that it reaches.
    """

    def __init__(
        self, operator: Operator, is_wanted: np.ndarray, is_used: np.ndarray, dtype: Any
    ) -> None:
        self.operator, self.is_wanted, self.dtype = operator, is_wanted, dtype
        self.roundings = operator.terms  # the most that any one product goes through
        self.transposed = operator.T
        self.is_identity = isinstance(operator, Sparse) and operator.is_identity and is_wanted.all()
        density = is_wanted.mean() * is_used.mean()
        is_huge = operator.cost * density * np.dtype(dtype).itemsize > _MOST_TILE_BYTES
        self.is_tiled = not (isinstance(operator, Sparse) or is_huge)
        if self.is_tiled:
            self.tiles = operator.tiles(np.flatnonzero(is_wanted), is_used, dtype)
            longest = max((len(tile.columns) for tile in self.tiles), default=0)
            self.roundings = min(longest, RUN) + longest // RUN + _MOST_JUMPS
            self.tile_of = np.full(len(is_wanted), len(self.tiles), np.int32)  # by output
            for number, tile in enumerate(self.tiles):
                self.tile_of[tile.rows] = number

    def __call__(self, patch: Patch, may_use_up: bool = False) -> Patch:
        """A new patch. Weights and columns are rounded to the type, and so is each sum."""
        is_copy = bool(self.is_identity) and not may_use_up
        patch = Patch(patch.neurons, patch.matrix.astype(self.dtype, copy=is_copy))
        if self.is_identity:
            return patch
        if self.is_tiled:
            return self._by_tiles(patch)
        reached = self.transposed.support(patch.neurons)
        rows = reached[self.is_wanted[reached]]
        part = self.operator.restrict(rows, patch.neurons).map(
            lambda w: w.astype(self.dtype, copy=False)
        )
        return Patch(rows, np.ascontiguousarray(part(patch.matrix.T).T))

    def _by_tiles(self, patch: Patch) -> Patch:
        tiles = self.tiles
        if len(tiles) > 1:
            reached = self.transposed.support(patch.neurons)
            tiles = [tiles[k] for k in distinct(self.tile_of[reached], len(tiles)).tolist()]
        neurons = np.concatenate([np.zeros(0, int), *(tile.rows for tile in tiles)])
        matrix = np.empty((len(neurons), patch.matrix.shape[1]), self.dtype)
        positions, start = patch.positions(self.operator.shape[1]), 0
        for tile in tiles:
            rows, weights = positions.take(tile.columns), tile.weights
            if len(inside := (rows >= 0).nonzero()[0]) < len(rows):
                rows, weights = rows.take(inside), weights.take(inside, 0)
            out = matrix[start : start + len(tile.rows)]
            _multiply(weights, patch.matrix, rows, out)
            start += len(out)
        return Patch(neurons, matrix)


def _multiply(weights: np.ndarray, matrix: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """`weights.T @ matrix[rows]`, summed in runs.

    A window of 3 x 3 mostly reads three stretches of rows, which then need not be gathered.
    """
    jumps = (rows[1:] - rows[:-1] != 1).nonzero()[0] + 1
    is_in_place = len(rows) > RUN and len(jumps) <= _MOST_JUMPS
    edges = [0, *jumps.tolist(), len(rows)] if is_in_place else [0, len(rows)]
    for first, last in itertools.pairwise(edges):
        count = max(1, -(-(last - first) // RUN))
        for k in range(count):
            start, stop = (first + (last - first) * end // count for end in (k, k + 1))
            if is_in_place:
                part = matrix[rows[start] : rows[start] + stop - start]
            else:
                part = matrix.take(rows[start:stop], 0, mode="clip")
            if start:
                out += weights[start:stop].T @ part
            else:
                np.matmul(weights[:stop].T, part, out)
