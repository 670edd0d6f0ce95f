"""Asking onnxruntime about the likeliest points, before a verdict of `unsat` is given.

A proof over the real numbers says nothing of the model's own rounding, and (x + 1e8) - 1e8 is 8 at
x = 5. So a few points are always run: centres, corners and the nearest misses. If onnxruntime
differs from the graph there by enough to matter beside the margin, many more are.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from polypath.bounds import Box
from polypath.compile.forms import forms_graph
from polypath.compile.query_problem import QueryProblem
from polypath.engine.result import Variable
from polypath.engine.task import Miss
from polypath.machine.budget import Budget

_NEAREST = 4  # disjuncts whose worst corner is found, and points that are confirmed
_CAUTION = 1000  # rounding may matter if it is more than one part in so many of the margin
_MOST_POINTS = 2048  # of one kind; with 11 free inputs these are all the corners
_MOST_WORK = 1 << 30  # multiply-adds for the points of one kind, some tens of milliseconds
_MOST_BOXES_WORK = 1 << 34  # for ranking the boxes, each of which has cost a proof far more

Points = tuple[np.ndarray, np.ndarray]  # the box of each (count,), and the points (count, inputs)


@dataclass(frozen=True)
class Look:
    witness: tuple[Variable, ...] = ()
    is_disputed: bool = False  # a point fails the exact reading, but passes the checker's
    margin: float = np.inf  # by how much the nearest point missed its disjunct
    rounding: float = 0.0  # the largest difference that the model's own rounding made to a row


def second_look(problem: QueryProblem, misses: list[Miss], budget: Budget) -> Look:
    if not len(problem.disjuncts):
        return Look()
    runs = _Runs(problem)
    boxes, points = _likeliest(problem, misses)
    violation = runs.run(boxes, points)
    if not runs.look.witness and not _CAUTION * runs.look.rounding < runs.look.margin:
        order = np.argsort(violation)[:_NEAREST]
        more = _many(problem, boxes[order], points[order])
        for points_of_a_kind, fit in itertools.product(more, ("nearest", "inside")):
            if runs.look.witness or budget.expired():
                break
            runs.run(*points_of_a_kind, fit)
    return runs.look


def _finite(problem: QueryProblem, boxes: np.ndarray) -> Box:
    """An unbounded side has no corner, so the box ends near zero there."""
    lower, upper = problem.disjuncts.lower[boxes], problem.disjuncts.upper[boxes]
    lower = np.where(np.isinf(lower), np.minimum(upper, 0) - 1, lower)
    return Box(lower, np.where(np.isinf(upper), np.maximum(lower, 0) + 1, upper))


def _landmarks(region: Box) -> list[np.ndarray]:
    """The centre, two opposite corners, and the corner where numbers are coarsest."""
    farthest = np.where(np.abs(region.lower) > np.abs(region.upper), region.lower, region.upper)
    return [region.middle, region.lower, region.upper, farthest]


def _affordable(problem: QueryProblem, work: int) -> int:
    return max(_NEAREST, work // (sum(problem.graph.costs) + 100 * problem.variables))


def _likeliest(problem: QueryProblem, misses: list[Miss]) -> Points:
    """By the graph: the landmarks of the nearest boxes, corners down the gradient, and `misses`."""
    graph, table = problem.graph, problem.disjuncts
    stride = -(-len(table.lower) // _affordable(problem, _MOST_BOXES_WORK))
    centres = _finite(problem, np.arange(0, len(table.lower), stride)).middle
    step = max(1, (1 << 22) // sum(node.size for node in graph.nodes))
    parts = [graph.evaluate(centres[k : k + step])[-1] for k in range(0, len(centres), step)]
    which = np.flatnonzero(table.box % stride == 0)
    violation = np.vstack(parts)[table.box[which, None] // stride, table.form[which]]
    violation -= table.limit[which]
    nearest = np.argsort(violation.max(1))[:_NEAREST]
    which, row = which[nearest], violation[nearest].argmax(1)
    region, rows = _finite(problem, table.box[which]), np.zeros((len(which), graph.outputs))
    rows[np.arange(len(which)), table.form[which, row]] = 1
    gradient = graph.gradient(graph.evaluate(region.middle), rows)
    distinct = np.unique(table.box[which])
    landmarks = _landmarks(_finite(problem, distinct))
    boxes = [np.tile(distinct, len(landmarks)), table.box[which]]
    points = [*landmarks, np.where(gradient > 0, region.lower, region.upper)]
    boxes += [table.box[[miss.disjunct]] for miss in misses]
    points += [miss.point[None] for miss in misses]
    return np.concatenate(boxes), np.vstack(points)


def _many(problem: QueryProblem, boxes: np.ndarray, nearest: np.ndarray) -> list[Points]:
    """The corners of the nearest box, every box's landmarks, and points around the `nearest`."""
    count, random = min(_MOST_POINTS, _affordable(problem, _MOST_WORK)), np.random.default_rng(0)
    region = _finite(problem, boxes[:1])
    free = np.flatnonzero(region.upper[0] > region.lower[0])
    if 2 ** len(free) <= count:
        is_high = np.zeros((2 ** len(free), problem.graph.inputs), bool)
        is_high[:, free] = np.arange(len(is_high))[:, None] >> np.arange(len(free)) & 1
    else:
        is_high = random.random((count, problem.graph.inputs)) < 0.5
    found = [(boxes[:1].repeat(len(is_high)), np.where(is_high, region.upper, region.lower))]
    if len(problem.disjuncts.lower) > 1:
        every = np.sort(random.permutation(len(problem.disjuncts.lower))[:count])
        found += [(every, points) for points in _landmarks(_finite(problem, every))]
    # Rounding is like noise, so neighbours at every distance each get a draw of their own.
    owner = np.arange(max(_NEAREST, count // 8)) % len(boxes)
    around = _finite(problem, boxes[owner])
    reach = (around.upper - around.lower) * 10 ** random.uniform(-7, 0, (len(owner), 1))
    points = nearest[owner] + reach * random.uniform(-1, 1, reach.shape)
    return [*found, (boxes[owner], around.nearest(points))]


class _Runs:
    """Runs points in onnxruntime, and keeps what they have shown."""

    def __init__(self, problem: QueryProblem) -> None:
        self.problem, self.look = problem, Look()
        self.forms = forms_graph(problem.replay.query, problem.forms, problem.disjuncts)
        self.by_box = np.argsort(problem.disjuncts.box, kind="stable")

    def run(self, boxes: np.ndarray, points: np.ndarray, fit: str = "nearest") -> np.ndarray:
        """(count,) by how much each point misses the nearest disjunct of its box."""
        problem, replay, table = self.problem, self.problem.replay, self.problem.disjuncts
        # Pair each point with every disjunct of its box.
        starts, stops = np.searchsorted(table.box[self.by_box], [boxes, boxes + 1])
        owner = np.repeat(np.arange(len(boxes)), stops - starts)
        which = self.by_box[np.arange(len(owner)) + (stops - np.cumsum(stops - starts))[owner]]
        values = replay.values(self.by_box[starts], points, fit)
        ideal = problem.declared.evaluate(replay.inputs.project(values[:, replay.query.inputs]))[-1]
        actual, ideal = self.forms.evaluate(values)[-1], self.forms.evaluate(ideal)[-1]
        cells, limit = (owner[:, None], table.form[which]), table.limit[which]
        violation = np.nan_to_num((actual[cells] - limit).max(1), nan=np.inf)
        # The checker rounds the query's numbers and sums too, and may turn a miss into a tie.
        spare = 2.0**-22 * np.where(np.isfinite(limit), np.abs(limit), 0).max(1)
        spare += 2.0**-22 * np.abs(values).max(1)[owner]
        witness: tuple[Variable, ...] = ()
        is_disputed = self.look.is_disputed
        for pair in np.argsort(violation)[: 4 * _NEAREST]:
            if not witness and violation[pair] <= spare[pair]:
                witness = replay(which[pair], points[owner[pair]]) or ()
                is_disputed |= replay.passes_checker(which[pair], points[owner[pair]], fit)
        rounding = np.nan_to_num(np.abs(actual - ideal), nan=0).max()
        margin, rounding = min(self.look.margin, violation.min()), max(self.look.rounding, rounding)
        self.look = Look(witness, is_disputed, margin, rounding)
        least = np.full(len(boxes), np.inf)
        np.minimum.at(least, owner, violation)
        return least
