"""Settling ties in rational arithmetic.

A bound that includes its rounding error cannot show that `relu(z) < 0` is impossible. So the
backward walk is repeated without rounding, and a tiny network's linear pieces are enumerated.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from polypath import rounding
from polypath.bounds import Relaxed, linear_bounds
from polypath.graph import Activation, Guard, Linear
from polypath.task import Budget, Declined, InRationals, Row, Task
from polypath_plugins.solvers.simplex import maximise

Form = np.ndarray  # of Fractions: a coefficient for each input, and then a constant

_PATHS = (0.0, "area", 1.0)
_NEAR = 1e-6  # of the largest value in the graph; float64 loses far less
_MOST_DISJUNCTS = 100  # each takes milliseconds at best
_MOST_POINTS = 8  # solutions that are replayed

rational = np.vectorize(Fraction, otypes=[object])


@dataclass(frozen=True)
class Exact:
    """Rational arithmetic, for properties that hold with no margin at all."""

    max_products: int = 20_000
    max_unstable: int = 16
    max_variables: int = 20_000

    def run(self, task: Task) -> None:
        if len(task.open) > _MOST_DISJUNCTS or task.problem.variables > self.max_variables:
            raise Declined("the query is too large")
        for box, members in task.by_box():
            relaxed = task.relaxed(box)
            _check_finite(relaxed)
            for disjunct in members:
                task.budget.check()
                self._decide(task, relaxed, disjunct)
                if task.witness:
                    return

    def _decide(self, task: Task, relaxed: Relaxed, disjunct: int) -> None:
        table, is_tiny = task.problem.disjuncts, self._is_tiny(relaxed)
        near = _near_a_tie(relaxed, table.form[disjunct], table.limit[disjunct])
        if not (near or is_tiny):
            return
        which, (lower, upper, rows) = np.array([disjunct]), task.problem.exactly(disjunct)
        walks = (self._refutes(relaxed, lower, upper, r, task.budget) for r in rows if r[0] in near)
        if (lower > upper).any() or any(walks):
            task.close(which, InRationals(disjunct))
        elif is_tiny:
            solutions = _solutions(relaxed, lower, upper, rows, task.budget)
            if not (points := list(itertools.islice(solutions, _MOST_POINTS))):
                task.close(which, InRationals(disjunct))
            elif not any(task.propose(which, point[None].astype(float)) for point in points):
                task.stuck.add(int(disjunct))

    def _refutes(
        self, relaxed: Relaxed, lower: np.ndarray, upper: np.ndarray, row: Row, budget: Budget
    ) -> bool:
        output, limit, strict = row
        for path in _PATHS:
            budget.check()
            try:
                bound = _substitute(relaxed, lower, upper, output, path, self.max_products)
            except (OverflowError, ValueError):  # too much work, or an infinite bound
                continue
            if bound > limit or (strict and bound == limit):
                return True
        return False

    def _is_tiny(self, relaxed: Relaxed) -> bool:
        graph = relaxed.graph
        is_inexact = any(isinstance(n, Linear) and (n.drift or n.error.any()) for n in graph.nodes)
        if is_inexact or not graph.is_piecewise_linear:
            return False
        nodes = graph.activations.values()
        unstable = sum(n.function.unstable(*relaxed.bounds[n.source]).sum() for n in nodes)
        products = graph.inputs * sum(graph.costs) // 5  # costs count the moving of numbers too
        return unstable <= self.max_unstable and products <= self.max_products


def _check_finite(relaxed: Relaxed) -> None:
    """Rational arithmetic would not notice these."""
    if not relaxed.region.is_bounded:
        raise Declined("an input is unbounded")
    for index, node in enumerate(relaxed.graph.nodes):
        has_ceiling = isinstance(node, Linear) and node.ceiling < np.inf
        if has_ceiling and not np.isfinite(relaxed.errors[index]).all():
            raise Declined("the model's own arithmetic may overflow")
        is_guard = isinstance(node, Activation) and isinstance(node.function, Guard)
        if is_guard and relaxed.magnitudes[index].any():
            raise Declined("a value may be undefined")


def _near_a_tie(relaxed: Relaxed, outputs: np.ndarray, limit: np.ndarray) -> set[int]:
    """The outputs whose walks in float64 miss their limit by no more than rounding can explain."""
    outputs, limit = outputs[np.isfinite(limit)], limit[np.isfinite(limit)]
    # The walk in rationals has other lines for curves.
    if not (relaxed.graph.is_piecewise_linear and len(outputs)):
        return set(outputs.tolist())
    bound = relaxed.region.minimum(*linear_bounds(relaxed, outputs[None], _PATHS)).max(0)[:, 0]
    size = np.concatenate(relaxed.magnitudes).max(initial=0)
    is_far = np.isfinite(bound) & (bound < limit - _NEAR * (np.abs(limit) + size))
    return set(outputs[~is_far].tolist())


def _substitute(
    relaxed: Relaxed,
    lower: np.ndarray,
    upper: np.ndarray,
    output: int,
    path: str | float,
    allowance: int,
) -> Fraction:
    """One backward walk over the non-zero coefficients, which pays only for declared errors."""
    graph, total = relaxed.graph, Fraction(0)
    pending: dict[int, dict[int, Fraction]] = {index: {} for index in range(len(graph.nodes))}
    pending[graph.output][output] = Fraction(1)

    def add(node: int, neuron: int, value: Fraction) -> None:
        pending[node][neuron] = pending[node].get(neuron, 0) + value

    for index in range(graph.output, 0, -1):
        node, terms = graph.nodes[index], [(j, a) for j, a in pending[index].items() if a]
        if terms and isinstance(node, Linear):
            neurons = np.array([j for j, _ in terms])
            error = node.error
            if node.drift:
                error = rounding.up(error + 2 * node.drift * node.combine(relaxed.magnitudes, True))
            total += sum(a * Fraction(node.bias[j]) - abs(a) * Fraction(error[j]) for j, a in terms)
            for source, operator in node.terms:
                entries = operator.entries(neurons)
                if (allowance := allowance - len(entries[0])) < 0:
                    raise OverflowError
                for position, column, weight in zip(
                    *(part.tolist() for part in entries), strict=True
                ):
                    add(source, column, terms[position][1] * Fraction(weight))
        elif terms and isinstance(node, Activation):
            relaxation = relaxed.relaxations[index]
            lines = [part[0] for part in relaxation.lines(relaxation.alpha(path))]
            if (
                not node.function.has_phases and path == 0
            ):  # its range, which may be exact, as a flat line
                least, most = (end[0] for end in node.function.image(*relaxed.bounds[node.source]))
                lines = [np.zeros_like(lines[0]), least, np.zeros_like(lines[0]), most]
            for j, a in terms:
                slopes, offsets = lines[:2] if a > 0 else lines[2:]
                total += a * Fraction(offsets[j])
                for operand in range(j, len(slopes), node.size):
                    add(node.source, operand, a * Fraction(slopes[operand]))
    return total + sum(a * (lower[i] if a > 0 else upper[i]) for i, a in pending[0].items())


def _solutions(
    relaxed: Relaxed, lower: np.ndarray, upper: np.ndarray, rows: list[Row], budget: Budget
) -> Iterator[np.ndarray]:
    """A point that satisfies the rows, from each linear piece that has one."""
    graph, count = relaxed.graph, len(lower)
    matrices = {
        index: [(source, rational(op.rows(np.arange(node.size)))) for source, op in node.terms]
        for index, node in enumerate(graph.nodes)
        if isinstance(node, Linear)
    }
    one = np.append(np.zeros(count, int), 1).astype(object)
    inputs = np.column_stack([np.diag(upper - lower), lower])  # over the unit cube

    def room(closed: list[Form], strict: list[Form]) -> np.ndarray | None:
        """A point where the closed forms are at most zero, and the strict ones below it."""
        budget.check()
        forms = [(form, 0) for form in closed] + [(form, 1) for form in strict]
        matrix = [[*form[:-1], gap] for form, gap in forms] + np.eye(count + 1, dtype=int).tolist()
        point = maximise(matrix, [-form[-1] for form, _ in forms] + [1] * (count + 1))
        return None if point is None or not point[-1] else inputs @ np.array([*point[:-1], 1])

    def visit(values: list[np.ndarray], phases: list[Form], done: int) -> Iterator[np.ndarray]:
        """`done` neurons of the last of `values` have their phase."""
        index = len(values) - 1
        if isinstance(node := graph.nodes[index], Activation) and done < node.size:
            below, above = (end[0, done:] for end in relaxed.bounds[node.source])
            current = values[-1].copy()
            current[done:][above <= 0] = 0
            if not len(open_ := done + np.flatnonzero(node.function.unstable(below, above))):
                yield from visit([*values[:-1], current], phases, node.size)
                return
            form = current[open_[0]]
            for sign in (1, -1):
                if room(fixed := [*phases, sign * form], []) is not None:
                    split = current.copy()
                    split[open_[0]] = form * (sign < 0)
                    yield from visit([*values[:-1], split], fixed, open_[0] + 1)
        elif index == graph.output:
            forms = [(values[-1][output] - limit * one, strict) for output, limit, strict in rows]
            closed = phases + [form for form, strict in forms if not strict]
            for inner in ([form for form, _ in forms], [form for form, strict in forms if strict]):
                if (point := room(closed, inner)) is not None:  # with a margin, if there is any
                    yield point
                    break
        elif isinstance(node := graph.nodes[index + 1], Linear):
            products = sum(matrix @ values[source] for source, matrix in matrices[index + 1])
            yield from visit([*values, products + np.outer(rational(node.bias), one)], phases, 0)
        else:
            yield from visit([*values, values[node.sources[0]]], phases, 0)  # type: ignore[misc]

    return visit([inputs], [], 0)
