"""What a stage must show in order to close a disjunct, or to teach later stages a bound.

Each kind says by itself which disjuncts it refutes. None can be made from a `Steering`, whose
numbers ignore rounding. A task drops its evidence after use, unless it was asked to keep it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polypath.bounds import Bounds, Box, Estimate, Lagrangian, Relaxed, lower_bounds
from polypath.bounds.domain import check_bounds
from polypath.engine.problem import Problem
from polypath.graph import Graph


@dataclass(frozen=True)
class Lemma:
    """Bounds on neurons over some regions, and the splits, slopes and multipliers built on them."""

    region: Box
    bounds: Bounds
    rows: Lagrangian | None = None  # one for each region; without, `bounds` are all that it says

    def lower(self, graph: Graph) -> np.ndarray:
        """(rows,) what the rows prove, computed afresh. A positive bound refutes its region."""
        assert self.rows is not None
        return lower_bounds(Relaxed.of(graph, self.region, self.bounds), self.rows)


class Evidence(ABC):
    trusts = ""  # what the proof rests on, beyond checked arithmetic

    @abstractmethod
    def margins(self, problem: Problem, disjuncts: np.ndarray) -> np.ndarray:
        """(disjuncts,) a lower bound on each one's violation. A positive one refutes it."""


class ByBounds(Evidence):
    """Bounds on neurons and outputs that hold all over some of the problem's boxes."""

    def __init__(
        self, boxes: Sequence[int] | np.ndarray, proved: Estimate | Relaxed, lemmas: Sequence = ()
    ) -> None:
        """`proved` has a row for each of `boxes`. `lemmas` may say how it was found."""
        if not isinstance(proved, Estimate | Relaxed):
            raise TypeError(f"a {type(proved).__name__} proves nothing; bounds come from a domain")
        self.boxes, self.bounds, self.lemmas = np.asarray(boxes), proved.bounds, lemmas

    def margins(self, problem: Problem, disjuncts: np.ndarray) -> np.ndarray:
        check_bounds(problem.graph, self.bounds, len(self.boxes))
        table, order = problem.disjuncts, np.argsort(self.boxes)
        places = np.searchsorted(self.boxes[order], table.box[disjuncts])
        rows = order[np.minimum(places, len(order) - 1)]
        if problem.graph.output not in self.bounds:
            return np.full(len(disjuncts), -np.inf)
        lower = self.bounds[problem.graph.output].lower[rows[:, None], table.form[disjuncts]]
        margins = problem.margins(disjuncts, lower)
        return np.where(self.boxes[rows] == table.box[disjuncts], margins, -np.inf)


@dataclass(frozen=True)
class _OfOne(Evidence):
    disjunct: int

    @property
    def margin(self) -> float:
        return np.inf

    def margins(self, problem: Problem, disjuncts: np.ndarray) -> np.ndarray:
        return np.where(disjuncts == self.disjunct, self.margin, -np.inf)


@dataclass(frozen=True)
class ByDuals(_OfOne):
    """The duals of a linear program, and the bound that they give once its rounding is counted."""

    bound: float
    duals: np.ndarray | None

    @property
    def margin(self) -> float:
        return self.bound


@dataclass(frozen=True)
class InRationals(_OfOne):
    """A disjunct was refuted in exact arithmetic."""


@dataclass(frozen=True)
class BySubtask(_OfOne):
    """Another problem was refuted, which has a counterexample for each one of the disjunct."""

    problem: Problem
    shown: Sequence[Evidence] = ()  # what refuted it


@dataclass(frozen=True)
class BySearch(Evidence):
    """A search has no sub-problem left of these disjuncts."""

    finished: np.ndarray
    lemmas: Sequence[Lemma] = ()

    def margins(self, problem: Problem, disjuncts: np.ndarray) -> np.ndarray:
        return np.where(np.isin(disjuncts, self.finished), np.inf, -np.inf)


@dataclass(frozen=True)
class Trusted(Evidence):
    """The word of something that polypath cannot check. The result names it in `rests_on`."""

    trusts: str

    def margins(self, problem: Problem, disjuncts: np.ndarray) -> np.ndarray:
        return np.full(len(disjuncts), np.inf)
