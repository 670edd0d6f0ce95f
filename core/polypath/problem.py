"""A query and its models, compiled into one graph, boxes, and rows over the graph's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from polypath.bounds import Box
from polypath.graph import Graph
from polypath.witness import Replay
from polypath_specs import Disjuncts
from polypath_specs.normal_form import Form, signed, written_limits


@dataclass(frozen=True)
class Problem:
    """Is there a disjunct d and a point of its box where, for all rows r,

        output[disjuncts.form[d, r]] <= disjuncts.limit[d, r]?

    Boxes are over the graph's inputs, which are the query's inputs that it does not pin.
    """

    graph: Graph
    disjuncts: Disjuncts
    replay: Replay
    forms: Sequence[Form]  # what each output stands for

    def region(self, boxes: np.ndarray) -> Box:
        return Box(self.disjuncts.lower[boxes], self.disjuncts.upper[boxes])

    @cached_property
    def free_inputs(self) -> int:
        """The most inputs that vary within one box."""
        lower, upper = self.disjuncts.lower, self.disjuncts.upper
        return int(
            (upper - lower > 2e-7 * np.minimum(abs(lower), abs(upper))).sum(1).max(initial=0)
        )

    def on_inputs_alone(self) -> "Problem | None":
        """Without the rows that mention outputs. None unless every disjunct has some left."""
        inputs, table = set(self.replay.query.inputs.tolist()), self.disjuncts
        own = [
            isinstance(f, tuple) and bool(f) and all(inputs.issuperset(m) for m, _ in f)
            for f in self.forms
        ]
        limit = np.where(np.array(own)[table.form], table.limit, np.inf)
        kept = np.isfinite(limit).any(1).all()
        return replace(self, disjuncts=replace(table, limit=limit)) if kept else None

    def refutes(self, which: np.ndarray, lower: np.ndarray) -> np.ndarray:
        """Whether lower bounds (count, rows) on their rows rule out each of these disjuncts."""
        limit, strict = self.disjuncts.limit[which], self.disjuncts.strict[which]
        return ((lower > limit) | (strict & (lower == limit))).any(1)

    @cached_property
    def _written(self) -> dict[tuple[Form, float], Fraction]:
        return written_limits(self.replay.query)

    def exactly(
        self, disjunct: int
    ) -> tuple[np.ndarray, np.ndarray, list[tuple[int, Fraction, bool]]]:
        """Its box, and its rows as (output, limit, strict), with decimals as they were written."""
        table, replay, ends = self.disjuncts, self.replay, []
        box, free = table.box[disjunct], replay.inputs.free
        stated = (replay.disjuncts.lower, replay.disjuncts.upper)
        for sign, own, query_ends in zip((-1, 1), (table.lower, table.upper), stated, strict=True):
            end = [Fraction(value) for value in sign * own[box]]
            for i, column in enumerate(free):
                key = (
                    signed(int(replay.query.inputs[column]), sign),
                    sign * query_ends[replay.disjuncts.box[disjunct], column],
                )
                if replay.inputs.anchor.max() < 0 and end[i] == key[1] and key in self._written:
                    nearest = np.asarray(key[1]).astype(
                        replay.inputs.dtypes[column]
                    )  # see `_widen`
                    end[i] = min(end[i], max(self._written[key], Fraction(float(nearest))))
            ends.append(sign * np.array(end))
        rows = zip(
            *(part[disjunct].tolist() for part in (table.form, table.limit, table.strict)),
            strict=True,
        )
        written = self._written if replay.inputs.anchor.max() < 0 else {}
        limits = [
            (k, written.get((self.forms[k], limit), limit), strict) for k, limit, strict in rows
        ]
        return ends[0], ends[1], [(k, Fraction(c), strict) for k, c, strict in limits if c < np.inf]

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
