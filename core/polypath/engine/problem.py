"""What stages work on: one graph, regions of its input, and rows over its outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from polypath.bounds import Ball, Box
from polypath.engine.result import Variable
from polypath.graph import Graph
from polypath_specs import Disjuncts

# Given a disjunct and a point, a counterexample at or beside it that the model itself confirms.
Judge = Callable[[int, np.ndarray], tuple[Variable, ...] | None]
Row = tuple[int, Fraction, bool]  # an output, its limit, and whether that is strict

_REPLAYS = 3  # from one batch of points
_FLOAT32_STEP = 2e-7  # from one number to the next, relative to their size
_SHOWN_ROWS = 3
_TIE = 1e-4


class Proposals(NamedTuple):
    """Points that a search offers as counterexamples, the best first."""

    disjuncts: np.ndarray  # (count,)
    points: np.ndarray  # (count, inputs)
    shortfall: float  # of the best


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
            (upper - lower > _FLOAT32_STEP * np.minimum(abs(lower), abs(upper)))
            .sum(1)
            .max(initial=0)
        )

    @property
    def variables(self) -> int:
        """How many the question had as it was asked."""
        return self.graph.inputs + self.graph.outputs

    def name_of(self, graph_input: int) -> str:
        return f"input {graph_input}"

    def describe(self, disjunct: int) -> str:
        """Its first few rows, as text."""
        table = self.disjuncts
        rows = np.flatnonzero(np.isfinite(table.limit[disjunct]))
        texts = [
            f"{self.name_of_output(table.form[disjunct, row])} "
            f"{'<' if table.strict[disjunct, row] else '<='} {table.limit[disjunct, row] + 0:.7g}"
            for row in rows[:_SHOWN_ROWS]
        ]
        return " and ".join([*texts, "..."] if len(rows) > len(texts) else texts)

    def name_of_output(self, output: int) -> str:
        return f"output {output}"

    def inputs_at(self, disjunct: int, point: np.ndarray) -> tuple[Variable, ...]:
        """A point of the graph's inputs, as the question had them."""
        return (Variable("input", "real", point),)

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

    def refutes(self, disjuncts: np.ndarray, lower: np.ndarray) -> np.ndarray:
        """Whether lower bounds (count, rows) on their rows rule out each of these disjuncts."""
        limit, strict = self.disjuncts.limit[disjuncts], self.disjuncts.strict[disjuncts]
        return ((lower > limit) | (strict & (lower == limit))).any(1)

    def violation(self, disjuncts: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """(count, rows) by how much the outputs (count, outputs) miss each row."""
        values = np.take_along_axis(outputs, self.disjuncts.form[disjuncts], 1)
        return values - self.disjuncts.limit[disjuncts]

    def margins(self, disjuncts: np.ndarray, lower: np.ndarray) -> np.ndarray:
        """(count,) the lower bounds on their violations that follow from those on their rows.

        One is positive just where `refutes` is true.
        """
        margins = np.fmax.reduce(lower - self.disjuncts.limit[disjuncts], 1, initial=-np.inf)
        tiniest = np.finfo(float).smallest_normal  # for a strict row that is met exactly
        return np.maximum(margins, np.where(self.refutes(disjuncts, lower), tiniest, -np.inf))

    def tie(self, disjunct: int) -> float:
        """A violation below this is within what float32 loses on the way through a network."""
        limit = self.disjuncts.limit[disjunct]
        return _TIE * (1 + np.abs(limit[np.isfinite(limit)]).max(initial=0))

    def shortfall(self, disjuncts: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """(count,) the violation, less a rounding error. Without any, a replay is worthwhile."""
        limit = self.disjuncts.limit[disjuncts]
        spare = np.where(np.isfinite(limit), _FLOAT32_STEP * np.abs(limit) + 1e-9, 0)
        return np.nan_to_num((self.violation(disjuncts, outputs) - spare).max(1), nan=np.inf)

    def promising(self, disjuncts: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """The places of the best few outputs that satisfy their disjunct, or very nearly."""
        shortfall = self.shortfall(disjuncts, outputs)
        best = np.argsort(shortfall)[:_REPLAYS]
        return best[np.flatnonzero(shortfall[best] <= 0)]

    def proposals(
        self,
        disjuncts: np.ndarray,
        points: np.ndarray,
        outputs: np.ndarray,
        restore: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> Proposals:
        """The best few of some points. `restore` brings those of a condensed graph back."""
        shortfall = self.shortfall(disjuncts, outputs)
        best = np.argsort(shortfall)[:_REPLAYS]
        chosen = np.asarray(points[best])
        least = float(next(iter(np.asarray(shortfall[best])), np.inf))
        return Proposals(np.asarray(disjuncts[best]), restore(chosen) if restore else chosen, least)
