"""A problem that was compiled from a query, and can still look up what the query said."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from polypath.compile.witness import Replay
from polypath.engine.problem import Problem, Row
from polypath.engine.result import Variable
from polypath.graph import Graph
from polypath_specs.normal_form import Form, signed, written_limits
from polypath_specs.query import Inexact, Or, Polynomial

_SHOWN_TERMS = 4
_THIN = 2.0**-22  # a range this narrow, relative to its ends, holds a few float32 numbers at most
_PATIENCE = 200  # solutions that are replayed in vain


@dataclass(frozen=True)
class QueryProblem(Problem):
    """The graph's inputs are those of the query that it does not pin."""

    replay: Replay
    forms: Sequence[Form]  # what each output stands for
    declared: Graph  # from the same inputs to all the query's variables

    @property
    def variables(self) -> int:
        return self.replay.query.size

    def name_of(self, graph_input: int) -> str:
        query = self.replay.query
        return query.name_of(query.inputs[self.replay.inputs.free[graph_input]])

    def name_of_output(self, output: int) -> str:
        form = self.forms[output]
        if isinstance(form, Or):
            return "the least violation in an or"
        polynomial, text = form.polynomial if isinstance(form, Inexact) else form, ""
        for monomial, factor in polynomial[:_SHOWN_TERMS]:
            size = "" if abs(factor) == 1 else f"{float(abs(factor)):.7g} "
            names = " ".join(map(self.replay.query.name_of, monomial))
            text += f" {'-' if factor < 0 else '+'} {size}{names}"
        text += " + ..." if len(polynomial) > _SHOWN_TERMS else ""
        return f"-{text[3:]}" if text.startswith(" -") else text[3:] or "0"

    def inputs_at(self, disjunct: int, point: np.ndarray) -> tuple[Variable, ...]:
        feeds = self.replay.feeds(disjunct, point).items()
        return tuple(Variable(declared.name, value.dtype.name, value) for declared, value in feeds)

    def on_inputs_alone(self) -> Problem | None:
        """Without the rows that mention outputs. None unless every disjunct has some left."""
        inputs, table = set(self.replay.query.inputs.tolist()), self.disjuncts
        is_on_inputs = [
            isinstance(f, tuple) and bool(f) and all(inputs.issuperset(m) for m, _ in f)
            for f in self.forms
        ]
        limit = np.where(np.array(is_on_inputs)[table.form], table.limit, np.inf)
        kept = np.isfinite(limit).any(1).all()
        return replace(self, disjuncts=replace(table, limit=limit)) if kept else None

    def why_unconfirmed(self, disjunct: int, failures: list[float]) -> str:
        """Where the graph has solutions and the model none, a search would go on for ever."""
        limit = self.disjuncts.limit[disjunct]
        size = 1 + np.abs(limit[np.isfinite(limit)]).max(initial=0)
        depths = -np.array(failures) / size
        solutions = np.count_nonzero(depths > 1e-12)  # beyond the error of evaluating the graph
        if solutions > _PATIENCE and depths.max() < _THIN:
            return "the property is within rounding error of failing; try a small margin"
        if solutions > 50 * _PATIENCE:  # the room may hold some whole numbers, or floats
            return "the property fails over the reals, but on no input that onnxruntime was given"
        return self._unmet_equality(disjunct, len(failures))

    def _unmet_equality(self, disjunct: int, failures: int) -> str:
        table = self.disjuncts
        rows = zip(table.form[disjunct].tolist(), table.limit[disjunct].tolist(), strict=True)
        limits: dict[Form, float] = {}
        for number, limit in rows:
            limits[self.forms[number]] = min(limit, limits.get(self.forms[number], np.inf))
        for form, most in limits.items():
            if not isinstance(form, tuple) or not form:
                continue
            least = -limits.get(tuple((monomial, -factor) for monomial, factor in form), np.inf)
            if not most - least <= _THIN * max(abs(least), abs(most)) < np.inf:
                continue
            advice = "allow a small tolerance in its place"
            if name := self._beyond_its_type(form, least, most):
                return f"no input meets the equality on {name}; {advice}"
            if failures > _PATIENCE:
                return f"no input was found that meets an equality exactly; {advice}"
        return ""

    def _beyond_its_type(self, form: Polynomial, least: float, most: float) -> str:
        """If the form is one variable whose type has no number in this range, that in words."""
        ((variable, *more), factor), *others = form
        dtype = self.replay.dtype_of(variable)
        if more or others or dtype is None or dtype.itemsize == 8 or dtype.kind != "f":
            return ""
        nearest, query = float(dtype.type(least / 2 + most / 2)), self.replay.query
        if least <= nearest <= most or query.is_typed:
            return ""
        number = float(factor) * (least / 2 + most / 2)
        return f"{query.name_of(variable)}, as no {dtype} number is {number:.12g}"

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
