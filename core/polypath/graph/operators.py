"""Linear operators. Each applies to the last axis of an array and knows its transpose.

Arrays are always indexed (..., rows, neurons), but may be laid out in memory with either axis
innermost. Gathers and convolutions are much faster with rows innermost and return that layout.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from polypath.kernels import constant, on_device, take_columns

COPY_COST = 15  # moving one number takes about as long as this many multiply-adds in BLAS
_ENTRY_COST = 10  # and so does one entry of a sparse product
_HUGE = 1 << 17  # rows, from which the memory for indices counts
_WORTH_SCIPY = 1 << 17  # cells; a smaller sparse matrix does not earn the time to import SciPy
# On a device a sparse product is one gather for each term of a row. A dense product is quicker if
# the matrix is small, or if it would take many gathers and the matrix still fits in memory.
_DEVICE_SMALL, _DEVICE_LARGE, _DEVICE_GATHERS = 1 << 20, 1 << 27, 32

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]  # rows, columns, weights


class Tile(NamedTuple):
    """A dense block of a matrix."""

    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray  # (columns, rows)


def renumbering(kept: np.ndarray, size: int) -> np.ndarray:
    """Maps each of `kept` to its position, and everything else up to `size` to `len(kept)`."""
    table = np.full(size + 1, len(kept), np.int32)
    table[kept] = np.arange(len(kept))
    return table


def distinct(indices: np.ndarray, size: int) -> np.ndarray:
    """The indices below `size` that occur, in order."""
    seen = np.zeros(size + 1, bool)
    seen[indices] = True
    return np.flatnonzero(seen[:size])


def is_everything(indices: np.ndarray, size: int) -> bool:
    """Whether these are all the indices below `size`, in order."""
    return len(indices) == size and bool((indices == np.arange(size)).all())


class Operator(ABC):
    shape: tuple[int, int]  # outputs, inputs

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """(..., inputs) to a new array (..., outputs)."""
        if x.ndim == 2:
            return self._apply(x)
        flat = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return self._apply(flat).reshape(*x.shape[:-1], self.shape[0])

    @abstractmethod
    def _apply(self, x: np.ndarray) -> np.ndarray: ...

    @property
    @abstractmethod
    def T(self) -> "Operator": ...

    @property
    @abstractmethod
    def cost(self) -> int:
        """The time to apply it to one row, in multiply-adds."""

    @property
    @abstractmethod
    def fan(self) -> int:
        """The most terms in any one sum, here or in the transpose."""

    @property
    def terms(self) -> int:
        """The most terms in the sum for one output."""
        return min(self.fan, self.shape[1])

    @abstractmethod
    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Operator":
        """The operator with `function`, which must keep zero, applied to its weights."""

    @abstractmethod
    def scaled(self, factor: np.ndarray) -> "Operator | None":
        """The operator with each output scaled, if that can be had in the same form."""

    @abstractmethod
    def entries(self, rows: np.ndarray) -> Entries:
        """The non-zero weights of these rows, which are numbered by position in `rows`."""

    @abstractmethod
    def restrict(self, rows: np.ndarray, columns: np.ndarray) -> "Operator":
        """The sub-matrix, in whichever form is fastest. Columns are distinct."""

    def of_rows(self, rows: np.ndarray) -> "Operator":
        """The sub-matrix with these rows and all columns."""
        return self.restrict(rows, np.arange(self.shape[1]))

    def support(self, rows: np.ndarray) -> np.ndarray:
        """The inputs that these outputs depend on."""
        return distinct(self.entries(rows)[1], self.shape[1])

    def rows(self, rows: np.ndarray) -> np.ndarray:
        """These rows of the matrix, dense."""
        positions, columns, weights = self.entries(np.asarray(rows))
        matrix = np.zeros((len(rows), self.shape[1]), weights.dtype, like=rows)
        matrix[positions, columns] = weights
        return matrix

    def tiles(self, rows: np.ndarray, is_used: np.ndarray, dtype: Any) -> list[Tile]:
        """These rows over the columns that are used, with each row in at most one tile."""
        columns = np.flatnonzero(is_used)
        weights = self.rows(rows).take(columns, 1).astype(dtype, copy=False)
        return [Tile(rows, columns, np.ascontiguousarray(weights.T))]

    @cached_property
    def absolute(self) -> "Operator":
        return self.map(np.abs)


class Dense(Operator):
    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix
        self.shape = (matrix.shape[0], matrix.shape[1])

    def _apply(self, x: np.ndarray) -> np.ndarray:
        matrix = constant(self.matrix, x)
        return x @ matrix.T if x.flags.c_contiguous else (matrix @ x.T).T

    @cached_property
    def T(self) -> "Dense":
        return Dense(self.matrix.T)

    @property
    def cost(self) -> int:
        return self.matrix.size

    @property
    def fan(self) -> int:
        return max(self.shape)

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Dense":
        return Dense(function(self.matrix))

    def scaled(self, factor: np.ndarray) -> "Dense":
        return Dense(self.matrix * factor[:, None])

    def entries(self, rows: np.ndarray) -> Entries:
        block = self.matrix[rows]
        positions, columns = np.nonzero(block)
        return positions, columns, block[positions, columns]

    def restrict(self, rows: np.ndarray, columns: np.ndarray) -> "Dense":
        is_whole = is_everything(rows, self.shape[0]) and is_everything(columns, self.shape[1])
        if is_whole and self.matrix.flags.c_contiguous:
            return self
        return Dense(self.matrix[rows].take(columns, 1))

    def support(self, rows: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self.matrix[rows].any(0))

    def rows(self, rows: np.ndarray) -> np.ndarray:
        return constant(self.matrix, rows)[rows]


class Sparse(Operator):
    """A matrix given by its entries, no two of them in the same place."""

    def __init__(self, entries: Entries, shape: tuple[int, int]) -> None:
        rows, columns, weights = entries
        if (rows[1:] < rows[:-1]).any():
            order = np.argsort(rows, kind="stable")
            rows, columns, weights = rows[order], columns[order], weights[order]
        self.row, self.column, self.weight = map(np.ascontiguousarray, (rows, columns, weights))
        self.shape = shape
        self.counts = np.bincount(self.row, minlength=shape[0])
        if shape[0] > _HUGE and len(rows) < 1 << 31:
            self.counts = self.counts.astype(np.int32)
        self.is_gather = bool(self.counts.max(initial=0) <= 1)  # no sums at all

    @classmethod
    def gather(cls, columns: np.ndarray, size: int) -> "Sparse":
        """Output i is input `columns[i]`, or zero where that is negative."""
        rows = np.flatnonzero(columns >= 0)
        return cls((rows, columns[rows], np.ones(len(rows))), (len(columns), size))

    @property
    def _sparse_cost(self) -> int:
        return COPY_COST * self.shape[0] + (0 if self.is_gather else _ENTRY_COST * len(self.weight))

    @property
    def cost(self) -> int:
        return min(self._sparse_cost, self.shape[0] * self.shape[1])

    @cached_property
    def _kernel(self) -> Callable[[np.ndarray], np.ndarray]:
        size = self.shape[0] * self.shape[1]
        if self.is_gather and len(self.weight):
            columns, weights = self.column, self.weight
            if len(weights) < self.shape[0]:
                columns = np.zeros(self.shape[0], np.intp)
                weights = np.zeros(self.shape[0], self.weight.dtype)
                columns[self.row], weights[self.row] = self.column, self.weight
            if is_everything(columns, self.shape[1]):
                return lambda x: x * constant(weights, x)
            return lambda x: take_columns(x, constant(columns, x)) * constant(weights, x)
        spares_import = size <= _WORTH_SCIPY and "scipy.sparse" not in sys.modules
        if size <= self._sparse_cost or spares_import:
            return self._dense
        return lambda x: (self.compressed @ x.T).T

    @cached_property
    def compressed(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array((self.weight, self.column, np.append(0, self._stops)), self.shape)

    @cached_property
    def is_identity(self) -> bool:
        square = self.shape[0] == self.shape[1] == len(self.weight)
        return square and bool((self.row == self.column).all() and (self.weight == 1).all())

    def _apply(self, x: np.ndarray) -> np.ndarray:
        return self._gathered(x) if on_device(x) and not self.is_gather else self._kernel(x)

    @cached_property
    def _slots(self) -> list[Entries]:
        """The entries, in groups that have each row at most once."""
        rank = np.arange(len(self.row)) - (self._stops - self.counts)[self.row]
        groups = (rank == k for k in range(self.counts.max()))
        return [(self.row[group], self.column[group], self.weight[group]) for group in groups]

    @cached_property
    def _dense(self) -> Dense:
        return Dense(self.rows(np.arange(self.shape[0])))

    def _gathered(self, x: np.ndarray) -> np.ndarray:
        """Without SciPy, which knows no devices."""
        cells = self.shape[0] * self.shape[1]
        if cells <= _DEVICE_SMALL or (self.fan > _DEVICE_GATHERS and cells <= _DEVICE_LARGE):
            return self._dense(x)
        result = np.zeros((len(x), self.shape[0]), np.result_type(x, self.weight), like=x)
        for slot in self._slots:
            rows, columns, weights = (constant(part, x) for part in slot)
            result[:, rows] += x[:, columns] * weights
        return result

    @cached_property
    def T(self) -> "Sparse":
        return Sparse((self.column, self.row, self.weight), (self.shape[1], self.shape[0]))

    @cached_property
    def fan(self) -> int:
        return int(max(self.counts.max(initial=0), np.bincount(self.column).max(initial=0)))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Sparse":
        return Sparse((self.row, self.column, function(self.weight)), self.shape)

    @cached_property
    def _signless(self) -> "Sparse | None":
        return self.map(np.abs) if (self.weight < 0).any() else None

    @property
    def absolute(self) -> "Sparse":
        return self._signless or self

    def scaled(self, factor: np.ndarray) -> "Sparse":
        kept = factor[self.row] != 0
        rows = self.row[kept]
        return Sparse((rows, self.column[kept], self.weight[kept] * factor[rows]), self.shape)

    @cached_property
    def _stops(self) -> np.ndarray:
        return self.counts.cumsum(dtype=self.counts.dtype)

    def entries(self, rows: np.ndarray) -> Entries:
        counts = self.counts[rows]
        if self.is_gather:  # at most one entry a row, which is quicker to find
            positions = np.flatnonzero(counts)
            which = self._stops[rows[positions]] - 1
            return positions, self.column[which], self.weight[which]
        which = np.arange(counts.sum()) + np.repeat(self._stops[rows] - counts.cumsum(), counts)
        return np.repeat(np.arange(len(rows)), counts), self.column[which], self.weight[which]

    def restrict(self, rows: np.ndarray, columns: np.ndarray) -> "Sparse":
        if is_everything(columns, self.shape[1]):
            return self.of_rows(rows)
        positions, old, weights = self.entries(rows)
        new = renumbering(columns, self.shape[1])[old].astype(np.intp)
        kept = new < len(columns)
        return Sparse((positions[kept], new[kept], weights[kept]), (len(rows), len(columns)))

    def of_rows(self, rows: np.ndarray) -> "Sparse":
        if is_everything(rows, self.shape[0]):
            return self
        return Sparse(self.entries(rows), (len(rows), self.shape[1]))
