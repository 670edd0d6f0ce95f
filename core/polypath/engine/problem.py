"""What stages work on: one graph, regions of its input, and rows over its outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

import numpy as np

from polypath.bounds import Ball, Box
from polypath.engine.result import Variable
from polypath.graph import Graph
from polypath_specs import Disjuncts

# Given a disjunct and a point, a counterexample at or beside it that the model itself confirms.
Judge = Callable[[int, np.ndarray], tuple[Variable, ...] | None]
Row = tuple[int, Fraction, bool]  # an output, its limit, and whether that is strict


@dataclass(frozen=True)
class Problem:
    """Is there a disjunct d and a point of its region where, for all rows r,

    output[disjuncts.form[d, r]] <= disjuncts.limit[d, r]?
    """

    graph: Graph
    disjuncts: Disjuncts
    replay: Judge
    ball: Ball | None = field(default=None, kw_only=True)  # if only this part of a box counts

    @classmethod
    def any_below(
        cls, graph: Graph, region: Box, outputs: np.ndarray, limit: float, replay: Judge
    ) -> "Problem":
        """Does any of these outputs get down to `limit` in one region?"""
        shape = (len(outputs), 1)
        rows = (outputs[:, None], np.full(shape, limit), np.zeros(shape, bool))
        disjuncts = Disjuncts(region.lower, region.upper, np.zeros(len(outputs), int), *rows)
        return cls(graph, disjuncts, replay, ball=region if isinstance(region, Ball) else None)

    def region(self, boxes: np.ndarray) -> Box:
        lower, upper = self.disjuncts.lower[boxes], self.disjuncts.upper[boxes]
        return self.ball.within(lower, upper) if self.ball else Box(lower, upper)

    @cached_property
    def free_inputs(self) -> int:
        """The most inputs that vary within one box."""
        lower, upper = self.disjuncts.lower, self.disjuncts.upper
        return int(
            (upper - lower > 2e-7 * np.minimum(abs(lower), abs(upper))).sum(1).max(initial=0)
        )

    @property
    def variables(self) -> int:
        """How many the question had as it was asked."""
        return self.graph.inputs + self.graph.outputs

    def name_of(self, graph_input: int) -> str:
        return f"input {graph_input}"

    def why_unconfirmed(self, disjunct: int, failures: list[float]) -> str:
        """Any cause to give a disjunct up, after points with these violations were replayed."""
        return ""

    def exactly(self, disjunct: int) -> tuple[np.ndarray, np.ndarray, list[Row]]:
        """Its box and its rows, in rational numbers."""
        table, box = self.disjuncts, self.disjuncts.box[disjunct]
        lower, upper = (
            np.array(list(map(Fraction, end[box]))) for end in (table.lower, table.upper)
        )
        columns = (part[disjunct].tolist() for part in (table.form, table.limit, table.strict))
        rows = [
            (k, Fraction(c), strict) for k, c, strict in zip(*columns, strict=True) if c < np.inf
        ]
        return lower, upper, rows

    def refutes(self, which: np.ndarray, lower: np.ndarray) -> np.ndarray:
        """Whether lower bounds (count, rows) on their rows rule out each of these disjuncts."""
        limit, strict = self.disjuncts.limit[which], self.disjuncts.strict[which]
        return ((lower > limit) | (strict & (lower == limit))).any(1)

    def violation(self, which: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """(count, rows) by how much the outputs (count, outputs) miss each row."""
        values = np.take_along_axis(outputs, self.disjuncts.form[which], 1)
        return values - self.disjuncts.limit[which]

    def promising(
        self, which: np.ndarray, points: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best few of the points whose outputs satisfy their disjunct, or very nearly."""
        limit = self.disjuncts.limit[which]
        violation = self.violation(which, outputs)
        near = np.flatnonzero((violation <= 2e-7 * np.abs(limit) + 1e-9).all(1))
        best = near[np.argsort(violation[near].max(1))[:3]]
        return which[best], points[best]
