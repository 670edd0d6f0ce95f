"""A problem that was compiled from a query, and can still look up what the query said."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from polypath.problem import Problem, Row
from polypath.witness import Replay
from polypath_specs.normal_form import Form, signed, written_limits


@dataclass(frozen=True)
class QueryProblem(Problem):
    """The graph's inputs are those of the query that it does not pin."""

    replay: Replay
    forms: Sequence[Form]  # what each output stands for

    @property
    def variables(self) -> int:
        return self.replay.query.size

    def name_of(self, graph_input: int) -> str:
        query = self.replay.query
        return query.name_of(query.inputs[self.replay.inputs.free[graph_input]])

    def on_inputs_alone(self) -> Problem | None:
        """Without the rows that mention outputs. None unless every disjunct has some left."""
        inputs, table = set(self.replay.query.inputs.tolist()), self.disjuncts
        own = [
            isinstance(f, tuple) and bool(f) and all(inputs.issuperset(m) for m, _ in f)
            for f in self.forms
        ]
        limit = np.where(np.array(own)[table.form], table.limit, np.inf)
        kept = np.isfinite(limit).any(1).all()
        return replace(self, disjuncts=replace(table, limit=limit)) if kept else None

    @cached_property
    def _written(self) -> dict[tuple[Form, float], Fraction]:
        return written_limits(self.replay.query)

    def exactly(self, disjunct: int) -> tuple[np.ndarray, np.ndarray, list[Row]]:
        """With decimals as they were written, and not rounded outwards."""
        lower, upper, rows = super().exactly(disjunct)
        query, stated, inputs = self.replay.query, self.replay.disjuncts, self.replay.inputs
        if inputs.anchor.max() >= 0:  # tied inputs have other bounds than were written
            return lower, upper, rows
        for sign, ends, stated_ends in ((-1, lower, stated.lower), (1, upper, stated.upper)):
            for i, column in enumerate(inputs.free):
                limit = sign * stated_ends[stated.box[disjunct], column]
                written = self._written.get((signed(int(query.inputs[column]), sign), limit))
                if sign * ends[i] == limit and written is not None:
                    # The box was widened to the nearest number of the input's type.
                    nearest = Fraction(float(np.asarray(limit).astype(inputs.dtypes[column])))
                    ends[i] = sign * min(sign * ends[i], max(written, nearest))
        rows = [(k, self._written.get((self.forms[k], float(c)), c), s) for k, c, s in rows]
        return lower, upper, rows
