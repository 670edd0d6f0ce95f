"""A query and its models, compiled into one graph, boxes, and rows over the graph's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from polypath.binding import Binding
from polypath.bounds import Box
from polypath.forms import lower_forms
from polypath.graph import Graph
from polypath.graph.cone import cone
from polypath.inputs import reduce_inputs
from polypath.model.fidelity import first_difference
from polypath.model.lowering import Lowering, lower
from polypath.model.tensor import Tensor, concatenate
from polypath.witness import Replay, flatten
from polypath_specs import Declaration, Disjuncts, InputError, Query, normal_form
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


def compile_problem(
    query: Query, bindings: Sequence[Binding], rules: Mapping[str, Lowering], rounding: bool = False
) -> Problem:
    """With `rounding`, the graph also covers the errors of the models' own float arithmetic."""
    original, forms = normal_form(query)
    empty = not len(original)
    if empty:  # the models are still checked, on some box
        box, rows = np.zeros((1, len(query.inputs))), np.zeros((1, 0), int)
        original = Disjuncts(box, box, np.zeros(1, int), rows, rows + 0.0, rows > 0)
    if not original.form.size:  # nothing is asked of the outputs: one row that always holds
        shape, forms = (len(original), 1), [()]
        original = replace(
            original, form=np.zeros(shape, int), limit=np.ones(shape), strict=np.zeros(shape, bool)
        )
    dtypes = [
        port.dtype.char
        for binding in bindings
        for port, _ in zip(binding.model.inputs, binding.shapes, strict=True)
    ]
    sizes = [declaration.size for binding in bindings for declaration in binding.inputs]
    inputs, disjuncts = reduce_inputs(original, forms, query.inputs, np.repeat(dtypes, sizes))
    tensor = inputs.tensor()
    tensor.builder.rounding = rounding
    variables = _lower_networks(query, bindings, tensor, rules)
    replay = Replay(query, bindings, original, inputs)
    _check_fidelity(replay, disjuncts, dict(zip(query.declarations, variables, strict=True)))
    graph = tensor.builder.graph(lower_forms(query, forms, disjuncts, variables))
    if sum(graph.costs) > 1 << 20:  # a query may ask about a few outputs of a large image
        part, _ = cone(graph, graph.output, np.arange(graph.outputs), np.arange(graph.inputs))
        graph = part if sum(part.costs) < 0.9 * sum(graph.costs) else graph
    possible = (disjuncts.lower <= disjuncts.upper).all(1)[disjuncts.box] & (not empty)
    if not possible.all():
        kept = np.flatnonzero(possible)
        disjuncts, replay.disjuncts = disjuncts.select(kept), original.select(kept)
    return Problem(graph, disjuncts, replay, forms)


def _check_fidelity(
    replay: Replay, disjuncts: Disjuncts, tensors: Mapping[Declaration, Tensor]
) -> None:
    lower, upper = (np.clip(end[0], -1e6, 1e6) for end in (disjuncts.lower, disjuncts.upper))
    fractions = np.modf(np.arange(3 * len(lower)).reshape(3, -1) ** 2 * 0.7548776662 + 0.4)[0]
    runs = [replay.run(replay.feeds(0, point)) for point in lower + fractions * (upper - lower)]
    given = [declaration for binding in replay.bindings for declaration in binding.inputs]
    points = np.array([replay.inputs.project(flatten(run, given)) for run in runs])
    for binding in replay.bindings:
        output = concatenate([tensors[declaration] for declaration in binding.computed], 0)
        expected = np.array([flatten(run, binding.computed) for run in runs])
        graph = output.builder.graph(output)
        if difference := first_difference(graph, points, expected, binding.model.precision):
            raise InputError(
                binding.model.source, f"polypath would misread this model: {difference}"
            )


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
