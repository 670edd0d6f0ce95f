"""Branch and bound that halves the input box, after clipping it by the linear bounds."""

import math
from dataclasses import dataclass, replace

import numpy as np

from polypath.bounds import Batch, Bounds, Box, Domain, Interval, propagate
from polypath.bounds.region import join, split
from polypath.engine.task import Declined, Task, checked_bound
from polypath.graph import Graph
from polypath.kernels import breadth, constant
from polypath.machine.budget import Budget
from polypath.options import component, require
from polypath.search import Frontier, InputRule, Outcome, Search, pick, run_search
from polypath_plugins.branch.open_pairs import Pairs, grouped

_ENDS = ("lower", "upper", "below", "above")  # of the box, and of the neurons over it
_GROUP = 32  # disjuncts over one box that share their sub-problems
_SMALL_WORK = 1 << 22  # multiply-adds in one pass over a batch, below which Python's overhead rules


@dataclass(frozen=True)
class InputSplit:
    """Complete search over the input box. It suits up to some tens of free inputs."""

    domain: Domain = component(
        "domains", {"name": "multipath", "screen": True, "paths": ["area", 0]}
    )
    branching: InputRule = component("branching_rules", "influence")
    steps: int = 3
    batch: int = 4096
    trial: float = math.inf

    def __post_init__(self) -> None:
        require(
            hasattr(self.branching, "score_inputs"), "that branching rule does not split inputs"
        )
        require(self.steps >= 0 and min(self.batch, self.trial) > 0, "the numbers must be positive")

    def run(self, task: Task) -> None:
        region = task.problem.region(np.unique(task.problem.disjuncts.box[task.open]))
        if not region.is_bounded:
            raise Declined("an input is unbounded")
        if (key := repr(replace(self, trial=1))) not in task.memory:
            boxes = task.problem.disjuncts.box[task.open]
            order = np.argsort(boxes, kind="stable")
            roots = task.open[order][grouped(boxes[order], _GROUP)]
            task.memory[key] = Search(_Boxes(self, task), roots, self.batch), task.open
        search, disjuncts = task.memory[key]
        run_search(task, search, disjuncts, self.trial)


class _Boxes:
    """A sub-problem is a box, the disjuncts still open on it, and bounds on the neurons over it."""

    def __init__(self, settings: InputSplit, task: Task) -> None:
        self.settings, self.task, self.problem = settings, task, task.problem
        self.graph, self.condensed = task.graph, None
        boxes = np.unique(self.problem.disjuncts.box[task.open])
        if len(boxes) == 1:
            self.condensed = task.condensed(boxes[0])
            self.graph = self.condensed.graph
        self.whole = self.condensed.region if self.condensed else self.problem.region(boxes[:1])

    def roots(self, disjuncts: np.ndarray) -> Frontier:
        if self.condensed:
            region, known = self.condensed.region, self.condensed.bounds
        else:
            boxes = self.problem.disjuncts.box[disjuncts[:, 0]]
            region, known = self.problem.region(boxes), self.task.known(boxes)
        if self.problem.ball:  # bounds on it would contradict those on a box's outer corners
            known = {}
        precise = np.array([not getattr(self.settings.domain, "single_precision", False)])
        arrays = (region.lower, region.upper, *self._joined(known, len(region)), precise)
        rows = (np.broadcast_to(array, (len(disjuncts), *array.shape[1:])) for array in arrays)
        return dict(zip((*_ENDS, "precise"), rows, strict=True), disjunct=disjuncts)

    def _joined(self, bounds: Bounds, count: int) -> Interval:
        """Side by side, with infinite bounds for any node that has none."""
        for node in self.graph.columns.keys() - bounds.keys():
            bounds = bounds | {node: Interval.everything((count, self.graph.nodes[node].size))}
        return join(self.graph, bounds)

    def expand(self, batch: Frontier, room: int, budget: Budget) -> Outcome:
        """Float32 serves until its error terms come near the margin that a box has to show."""
        precise = batch["precise"]
        if precise.any() and not precise.all():
            parts = (pick(batch, which) for which in (precise, ~precise))
            return Outcome.of([self.expand(part, 0, budget) for part in parts])
        graph, dtype = (self.graph, np.float64) if precise[0] else (self.graph.float32, np.float32)
        region = Box(*Interval(batch["lower"], batch["upper"]).outwards(dtype))
        known = split(graph, Interval(batch["below"], batch["above"]).outwards(dtype))
        forms = constant(self.problem.disjuncts.form, precise)
        wanted = forms[batch["disjunct"]].reshape(len(region), -1)
        estimate = checked_bound(self.settings.domain, graph, Batch(region, wanted, known, budget))
        lower = np.take_along_axis(estimate.bounds[graph.output].lower, wanted, 1)
        pairs = Pairs.of(self.problem, batch["disjunct"], region, lower, estimate.forms)
        if len(pairs):
            relaxed = estimate.relaxed or propagate(graph, region, estimate.bounds)
            pairs = pairs.optimised(self.problem, relaxed, self.whole, self.settings.steps, budget)
        if not len(pairs):
            return Outcome(pick(batch, slice(0)))
        proposals, violation = self._probe(pairs, graph)
        tied = ~(np.maximum(violation, -pairs.margin) > 3 * pairs.error)
        # No split beats float64's rounding error. A pole or an overflow, though, may be cut away.
        hopeless = tied & precise[0] & np.isfinite(pairs.error)
        stuck = pairs.disjunct[hopeless]
        if hopeless.all():
            return Outcome(pick(batch, slice(0)), stuck, proposals)
        pairs, violation, tied = pairs[~hopeless], violation[~hopeless], tied[~hopeless]
        members = grouped(pairs.owner)
        members = members[np.argsort(-violation[members].min(1))]  # nearest a counterexample last
        worst = pairs[members[np.arange(len(members)), pairs.margin[members].argmin(1)]]
        below, above = self._joined(relaxed.bounds, len(region))
        parents = {
            "disjunct": pairs.disjunct[members],
            "lower": np.maximum(pairs.lower[members].min(1), batch["lower"][worst.owner]),
            "upper": np.minimum(pairs.upper[members].max(1), batch["upper"][worst.owner]),
            "below": below[worst.owner],
            "above": above[worst.owner],
            "precise": precise[0] | tied[members].any(1),
        }
        rows = np.zeros((len(worst), graph.outputs), dtype, like=precise)
        cells = (np.arange(len(worst))[:, None], forms[worst.disjunct])
        np.add.at(rows, cells, worst.weights)
        steering = replace(relaxed.take(worst.owner), region=worst.region, slack=None)
        scores = np.nan_to_num(self.settings.branching.score_inputs(steering, rows))
        room = min(room, _SMALL_WORK * breadth(precise) // sum(graph.costs))
        children, tiny = _halve(parents, scores.astype(float), room)
        return Outcome(children, np.append(stuck, tiny), proposals)

    def _probe(
        self, pairs: Pairs, graph: Graph
    ) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        """Try each centre and minimising corner: the proposals, and each pair's least violation."""
        region, which = self.whole.within(pairs.lower, pairs.upper), np.tile(pairs.disjunct, 2)
        points = np.vstack([region.middle, region.corner(pairs.slope)])
        outputs = graph.evaluate(points)[-1]
        violation = self.problem.violation(which, outputs).max(1).reshape(2, -1).min(0)
        which, points = self.problem.promising(which, points, outputs)
        return (which, self.condensed.restore(points) if self.condensed else points), violation


def _halve(parents: Frontier, scores: np.ndarray, room: int) -> tuple[Frontier, np.ndarray]:
    """Children and stuck disjuncts. A batch with room to spare is split several times over."""
    lower, upper = parents["lower"], parents["upper"]
    width, size = upper - lower, np.maximum(np.abs(lower), np.abs(upper)) + 1e-20
    wide = width > 1e-9 * size
    scores, share = (a / (a.sum(1, keepdims=True) + 1e-300) for a in (scores, width))
    scores = np.where(wide, scores + 1e-6 * share, -1)  # with nothing else to go by, the widest
    going = wide.any(1) | ~parents["precise"]
    parents = parents | {"precise": parents["precise"] | ~(width > 1e-5 * size).any(1)}
    origin = np.flatnonzero(going)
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
    return children, parents["disjunct"][~going]
