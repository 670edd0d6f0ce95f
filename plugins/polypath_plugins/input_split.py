"""Branch and bound that halves the input box, after clipping it by the linear bounds."""

from dataclasses import dataclass

import numpy as np

from polypath import rounding
from polypath.bounds import Batch, Box, Domain, Estimate, Forms, Interval, Relaxed, condense
from polypath.bounds.region import join, split
from polypath.options import component, require
from polypath.resources import Budget
from polypath.search import Frontier, InputRule, Outcome, Search, pick, run_search
from polypath.task import Declined, Task, checked_bound


@dataclass(frozen=True)
class InputSplit:
    """Complete search over the input box. It suits up to some tens of free inputs."""

    domain: Domain = component("domains", {"name": "multipath", "screen": True})
    branching: InputRule = component("branching_rules", "influence")
    clip: bool = True

    def __post_init__(self) -> None:
        require(
            hasattr(self.branching, "score_inputs"), "that branching rule does not split inputs"
        )

    def run(self, task: Task) -> None:
        region = task.problem.region(np.unique(task.problem.disjuncts.box[task.open]))
        if not np.isfinite(region.upper - region.lower).all():
            raise Declined("an input is unbounded")
        if (key := repr(self)) not in task.memory:
            task.memory[key] = Search(_Boxes(self, task), task.open), task.open
        run_search(task, *task.memory[key])


class _Boxes:
    """A sub-problem is one disjunct, a box, and bounds on the neurons over that box."""

    def __init__(self, settings: InputSplit, task: Task) -> None:
        self.settings, self.task, self.problem = settings, task, task.problem
        self.graph, self.condensed = task.graph, None
        boxes = np.unique(self.problem.disjuncts.box[task.open])
        if len(boxes) == 1:
            outputs = np.arange(task.graph.outputs)
            self.condensed = condense(task.relaxed(boxes[0]), outputs, task.budget)
            self.graph = self.condensed.graph

    def roots(self, disjuncts: np.ndarray) -> Frontier:
        if self.condensed:
            region, known = self.condensed.region, self.condensed.bounds
        else:
            boxes = self.problem.disjuncts.box[disjuncts]
            region, known = self.problem.region(boxes), self.task.known(boxes)
        arrays = (region.lower, region.upper, *self._joined(known, len(region)))
        columns = (np.broadcast_to(array, (len(disjuncts), array.shape[1])) for array in arrays)
        return dict(
            zip(("lower", "upper", "below", "above"), columns, strict=True), disjunct=disjuncts
        )

    def _joined(self, bounds: dict[int, Interval], count: int) -> Interval:
        """Side by side, with infinite bounds for any node that the domain left out."""
        for node in self.graph.columns.keys() - bounds.keys():
            nothing = np.full((count, self.graph.nodes[node].size), np.inf)
            bounds = bounds | {node: Interval(-nothing, nothing)}
        return join(self.graph, bounds)

    def expand(self, batch: Frontier, room: int, budget: Budget) -> Outcome:
        which, region = batch["disjunct"], Box(batch["lower"], batch["upper"])
        wanted, limit = self.problem.disjuncts.form[which], self.problem.disjuncts.limit[which]
        known = split(self.graph, Interval(batch["below"], batch["above"]))
        estimate = checked_bound(
            self.settings.domain, self.graph, Batch(region, wanted, known, budget)
        )
        lower = np.take_along_axis(estimate.bounds[self.graph.output].lower, wanted, 1)
        alive = ~self.problem.refutes(which, lower)
        if estimate.forms and self.settings.clip:
            region = _clip(region, estimate.forms, limit)
            alive &= (region.lower <= region.upper).all(1)
        kept = np.flatnonzero(alive)
        if not len(kept):
            return Outcome(pick(batch, kept))
        kept = kept[np.argsort(-(lower - limit).max(1)[kept])]  # the least hopeless come first
        region, row = region.map(lambda end: end[kept]), (lower - limit).argmax(1)[kept]
        rows = np.zeros((len(kept), self.graph.outputs))
        rows[np.arange(len(kept)), wanted[kept, row]] = 1
        below, above = self._joined(estimate.bounds, len(which)).map(lambda end: end[kept])
        parents = {"disjunct": which[kept], "lower": region.lower, "upper": region.upper}
        parents |= {"below": below, "above": above}
        if estimate.relaxed:
            relaxed = estimate.relaxed.take(kept)
            relaxed = Relaxed(self.graph, region, {}, relaxed.relaxations, [], None)
        else:
            relaxed = Relaxed.of(self.graph, region, split(self.graph, Interval(below, above)))
        scores = self.settings.branching.score_inputs(relaxed, rows)
        children, stuck = _halve(parents, np.nan_to_num(scores), min(room, 64))
        return Outcome(children, stuck, self._proposals(which[kept], region, estimate, kept, row))

    def _proposals(
        self, which: np.ndarray, region: Box, estimate: Estimate, kept: np.ndarray, row: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        points = region.ball[0]
        if estimate.forms:
            corners = region.corner(estimate.forms.coefficients[0, row, kept])
            which, points = np.tile(which, 2), np.vstack([points, corners])
        outputs = self.graph.single.evaluate(points.astype(np.float32))[-1]
        which, points = self.problem.promising(which, points, outputs)
        return which, self.condensed.restore(points) if self.condensed else points


def _clip(region: Box, forms: Forms, limit: np.ndarray) -> Box:
    """Cut away where a form, and so its row, is above the row's limit."""
    coefficients = forms.coefficients.reshape(-1, *region.lower.shape)
    for _ in range(2):
        room = rounding.up(limit.T - region.minimum(*forms)).reshape(coefficients.shape[:2])
        region = region.clip(coefficients, room)
    return region


def _halve(parents: Frontier, scores: np.ndarray, room: int) -> tuple[Frontier, np.ndarray]:
    """Children and stuck disjuncts. A batch with room to spare is split several times over."""
    lower, upper = parents["lower"], parents["upper"]
    wide = upper - lower > 1e-9 * np.maximum(np.abs(lower), np.abs(upper)) + 1e-30
    scores = np.where(wide, np.maximum(scores, 1e-300), 0)
    origin = np.flatnonzero(wide.any(1))
    lower, upper, scores = lower[origin], upper[origin], scores[origin]
    while len(origin):
        origin, lower, upper, scores = (np.repeat(a, 2, 0) for a in (origin, lower, upper, scores))
        rows, axis = np.arange(len(origin)), scores.argmax(1)
        middle = lower[rows, axis] / 2 + upper[rows, axis] / 2
        upper[rows[::2], axis[::2]], lower[rows[1::2], axis[1::2]] = middle[::2], middle[1::2]
        scores[rows, axis] /= 2
        if 2 * len(origin) > room:
            break
    children = pick(parents, origin) | {"lower": lower, "upper": upper}
    return children, parents["disjunct"][~wide.any(1)]
