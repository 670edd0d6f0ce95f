"""Batches of sub-problems, and the compact form in which they wait for their turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from polypath.kernels import on_device

_WIDE = 512  # numbers in a row, below which finding the differences costs more than it saves
_SPARSE = 0.7  # the share of its columns that an array may differ in, and still be stored as such


@dataclass(frozen=True, kw_only=True)
class Subproblems:
    """A batch of sub-problems. A subclass adds its own arrays, each with a row for every one.

    A *goal* is what a sub-problem has to refute: in most searches, a disjunct. A sub-problem with
    fewer goals than others repeats its last. Any other array that is narrower than in another batch
    is filled up with zeros.
    """

    goals: np.ndarray  # (count, most goals)
    margin: np.ndarray  # (count, most goals) a proved lower bound on each goal's violation
    share: np.ndarray  # (count,) its part of the whole that its root stood for

    @classmethod
    def roots(cls, goals: np.ndarray, **arrays: np.ndarray) -> Self:
        """One for each row of `goals`. An array with a single row serves them all."""
        rows = {name: np.broadcast_to(a, (len(goals), *a.shape[1:])) for name, a in arrays.items()}
        margin = np.full(goals.shape, -np.inf)
        return cls(goals=goals, margin=margin, share=np.ones(len(goals)), **rows)

    def __len__(self) -> int:
        return len(self.goals)

    def __getitem__(self, which: Any) -> Self:
        return self.map(lambda array: array[which])

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return type(self)(**{name: function(array) for name, array in vars(self).items()})

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in vars(self).values())

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        if len(batches) == 1:
            return batches[0]
        joined = {}
        for name in vars(batches[0]):
            arrays = [getattr(batch, name) for batch in batches]
            if len({array.shape[1:] for array in arrays}) > 1:
                width = max(array.shape[1] for array in arrays)
                arrays = [_widened(array, width, name in ("goals", "margin")) for array in arrays]
            joined[name] = np.concatenate(arrays)
        return type(batches[0])(**joined)


def _widened(array: np.ndarray, width: int, repeats_last: bool) -> np.ndarray:
    filler = array[:, -1:] if repeats_last else np.zeros_like(array[:, -1:])
    return np.hstack([array, np.repeat(filler, width - array.shape[1], 1)])


Kind = TypeVar("Kind", bound=Subproblems)  # the subclass that a search works with


@dataclass(frozen=True)
class Stored(Generic[Kind]):
    """A batch whose wide arrays keep only the columns in which it differs from the search's root.

    In a large network most neurons are stable from the start, and no split ever touches them.
    """

    batch: Kind
    columns: dict[str, np.ndarray]  # by the name of an array, those that are kept

    @classmethod
    def of(cls, batch: Kind, root: Kind) -> "Stored[Kind]":
        columns, narrowed = {}, {}
        for name, array in vars(batch).items():
            base = getattr(root, name)
            is_wide = array.ndim == 2 and _WIDE <= array.shape[1] == base.shape[1]
            if is_wide and name not in ("goals", "margin") and not on_device(array):
                changed = np.flatnonzero((array != base).any(0))
                if len(changed) < _SPARSE * array.shape[1]:
                    columns[name], narrowed[name] = changed, array.take(changed, 1)
        return cls(replace(batch, **narrowed), columns)

    def restored(self, root: Kind) -> Kind:
        arrays = {}
        for name, changed in self.columns.items():
            values = getattr(self.batch, name)
            arrays[name] = np.repeat(getattr(root, name).astype(values.dtype), len(self), 0)
            arrays[name][:, changed] = values
        return replace(self.batch, **arrays)

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, which: Any) -> "Stored[Kind]":
        return Stored(self.batch[which], self.columns)
