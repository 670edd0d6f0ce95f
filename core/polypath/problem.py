"""A query and its models, compiled into one graph, boxes, and rows over the graph's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from polypath import rounding
from polypath.binding import Binding
from polypath.bounds import Box
from polypath.forms import lower_forms
from polypath.graph import Graph
from polypath.model.lowering import Lowering, lower
from polypath.model.tensor import Builder, Tensor
from polypath.witness import Replay
from polypath_specs import Disjuncts, Query, normal_form


@dataclass(frozen=True)
class Problem:
    """Is there a disjunct d and a point of its box where, for all rows r,

        output[disjuncts.form[d, r]] <= disjuncts.limit[d, r]?

    Boxes are over the graph's inputs, which are the query's inputs that it does not pin.
    """

    graph: Graph
    disjuncts: Disjuncts
    replay: Replay

    def region(self, boxes: np.ndarray) -> Box:
        return Box(self.disjuncts.lower[boxes], self.disjuncts.upper[boxes])

    @cached_property
    def free_inputs(self) -> int:
        """The most inputs that vary within one box."""
        lower, upper = self.disjuncts.lower, self.disjuncts.upper
        return int(
            (upper - lower > 2e-7 * np.minimum(abs(lower), abs(upper))).sum(1).max(initial=0)
        )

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


def compile_problem(
    query: Query, bindings: Sequence[Binding], rules: Mapping[str, Lowering]
) -> Problem:
    disjuncts, forms = normal_form(query)
    if not forms:  # nothing is asked of the outputs: one row that always holds
        shape, forms = (len(disjuncts), 1), [()]
        rows = (np.zeros(shape, int), np.ones(shape), np.zeros(shape, bool))
        disjuncts = Disjuncts(disjuncts.lower, disjuncts.upper, disjuncts.box, *rows)
    types = [port.dtype for binding in bindings for port in binding.model.inputs]
    sizes = [d.size for d in query.declarations if d.role == "input"]
    lower_, upper_ = _widen(disjuncts.lower, disjuncts.upper, types, sizes)
    least, most = disjuncts.lower.min(0, initial=np.inf), disjuncts.upper.max(0, initial=-np.inf)
    pinned = (most <= np.nextafter(np.nextafter(least, np.inf), np.inf)) & (len(disjuncts) > 0)
    pinned[0] &= not pinned.all()
    free = np.flatnonzero(~pinned)
    builder = Builder(len(free))
    inputs = builder.tensor(0)
    centre = np.zeros(len(pinned))
    if pinned.any():
        centre, radius = rounding.centre_radius(lower_.min(0), upper_.max(0))
        expression = builder.gather(0, np.where(pinned, -1, np.cumsum(~pinned) - 1))
        expression = replace(
            expression, bias=np.where(pinned, centre, 0), error=np.where(pinned, radius, 0)
        )
        inputs = Tensor(builder, expression, np.arange(len(pinned)))
    variables = _lower_networks(query, bindings, inputs, rules)
    graph = builder.graph(lower_forms(query, forms, variables))
    replay = Replay(query, bindings, disjuncts, free, centre)
    return Problem(graph, replace(disjuncts, lower=lower_[:, free], upper=upper_[:, free]), replay)


def _widen(
    lower: np.ndarray, upper: np.ndarray, types: list[np.dtype], sizes: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Take in each bound's nearest number of the input's type, since a witness may lie there."""
    lower, upper = lower.copy(), upper.copy()
    for dtype, stop, size in zip(types, np.cumsum(sizes), sizes, strict=True):
        if dtype.kind == "f":
            part = np.s_[:, stop - size : stop]
            lower[part] = np.minimum(lower[part], lower[part].astype(dtype))
            upper[part] = np.maximum(upper[part], upper[part].astype(dtype))
    return lower, upper


def _lower_networks(
    query: Query, bindings: Sequence[Binding], inputs: Tensor, rules: Mapping[str, Lowering]
) -> list[Tensor]:
    """A flat tensor for each of the query's declarations."""
    tensors, start = {}, 0
    for binding in bindings:
        feeds = []
        for declaration, shape in zip(binding.inputs, binding.shapes, strict=True):
            tensors[declaration] = inputs[start : (start := start + declaration.size)]
            feeds.append(tensors[declaration].reshape(shape))
        results = lower(binding.model, feeds, binding.tensors, rules)
        for declaration, result in zip(binding.computed, results, strict=True):
            binding.check_result(declaration, result.shape)
            tensors[declaration] = result.reshape(-1)
    return [tensors[declaration] for declaration in query.declarations]
