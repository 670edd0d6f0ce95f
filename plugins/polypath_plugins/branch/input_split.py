"""Branch and bound that halves the input box, after clipping it by the linear bounds."""

import math
from dataclasses import dataclass, replace

import numpy as np

from polypath.bounds import (
    Batch,
    Bounds,
    Box,
    Domain,
    Interval,
    Relaxed,
    checked_bound,
    join_bounds,
    propagate,
    split_bounds,
)
from polypath.graph import Graph
from polypath.kernels import breadth, constant
from polypath.options import component, require
from polypath.search import InputRule, Outcome, Search, Subproblems, run_search
from polypath.task import Budget, Declined, Lemma, Proposals, Task
from polypath_plugins.branch.open_pairs import Pairs, grouped
from polypath_plugins.structure import input_split_suitability

_GROUP = 32  # disjuncts over one box that share their sub-problems
_SMALL_WORK = 1 << 22  # multiply-adds in one pass over a batch, below which Python's overhead rules
_TIE = 3  # a margin within so many rounding errors of zero cannot be told from it
_FLOAT32_WIDTH = 1e-5  # relative to its ends; a narrower box is bounded in float64
_LEAST_WIDTH = 1e-9  # and a narrower one than this is not split at all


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
    resumes = True
    suitability = staticmethod(input_split_suitability)

    def __post_init__(self) -> None:
        require(
            hasattr(self.branching, "score_inputs"), "that branching rule does not split inputs"
        )
        require(self.steps >= 0 and min(self.batch, self.trial) > 0, "the numbers must be positive")

    def run(self, task: Task) -> None:
        if (key := repr(replace(self, trial=1))) not in task.memory:
            boxes = task.problem.disjuncts.box[task.open]
            if not task.problem.region(np.unique(boxes)).is_bounded:
                raise Declined("an input is unbounded")
            order = np.argsort(boxes, kind="stable")
            goals = task.open[order][grouped(boxes[order], _GROUP)]
            task.memory[key] = Search(_BoxSplitter(self, task), goals, self.batch)
        run_search(task, task.memory[key], self.trial)


@dataclass(frozen=True, kw_only=True)
class Boxes(Subproblems):
    """Each is a box, the disjuncts still open on it, and bounds on the neurons over it."""

    lower: np.ndarray  # (count, inputs)
    upper: np.ndarray
    neuron_lower: np.ndarray  # (count, the graph's bounded nodes side by side)
    neuron_upper: np.ndarray
    # (count,) Float32 serves until its error terms come near the margin that a box has to show.
    needs_float64: np.ndarray


class _BoxSplitter:
    suits_device = True

    def __init__(self, settings: InputSplit, task: Task) -> None:
        self.settings, self.task, self.problem = settings, task, task.problem
        boxes = np.unique(self.problem.disjuncts.box[task.open])
        self.condensed = task.condensed(boxes[0]) if len(boxes) == 1 else None
        self.graph = self.condensed.graph if self.condensed else task.graph
        self.whole = self.condensed.region if self.condensed else self.problem.region(boxes[:1])

    def roots(self, goals: np.ndarray) -> Boxes:
        if self.condensed:
            region, known = self.condensed.region, self.condensed.bounds
        else:
            boxes = self.problem.disjuncts.box[goals[:, 0]]
            region, known = self.problem.region(boxes), self.task.known(boxes)
        if self.problem.ball:  # bounds on it would contradict those on a box's outer corners
            known = {}
        neurons = self._side_by_side(known, len(region))
        return Boxes.roots(
            goals,
            lower=region.lower,
            upper=region.upper,
            neuron_lower=neurons.lower,
            neuron_upper=neurons.upper,
            needs_float64=np.array([not getattr(self.settings.domain, "single_precision", False)]),
        )

    def _side_by_side(self, bounds: Bounds, count: int) -> Interval:
        """With infinite bounds for any node that has none."""
        for node in self.graph.columns.keys() - bounds.keys():
            bounds = bounds | {node: Interval.everything((count, self.graph.nodes[node].size))}
        return join_bounds(self.graph, bounds)

    def expand(self, batch: Boxes, room: int, budget: Budget) -> Outcome[Boxes]:
        if batch.needs_float64.any() and not batch.needs_float64.all():
            halves = (batch[batch.needs_float64], batch[~batch.needs_float64])
            return Outcome.join([self.expand(half, 0, budget) for half in halves])
        is_float64 = bool(batch.needs_float64[0])
        graph = self.graph if is_float64 else self.graph.float32
        lemmas: list[Lemma] | None = None if self.task.evidence is None else []
        pairs, relaxed = self._bound(batch, graph, budget, lemmas)
        if relaxed is None or not len(pairs):
            return Outcome(batch[:0], lemmas=lemmas or ())
        proposals, violation = self._probe(pairs, graph)
        is_tied = ~(np.maximum(violation, -pairs.margin) > _TIE * pairs.error)
        # No split beats float64's rounding error. A pole or an overflow, though, may be cut away.
        hopeless = is_tied & is_float64 & np.isfinite(pairs.error)
        children, stuck = batch[:0], pairs.disjunct[hopeless]
        if not hopeless.all():
            pairs, violation, is_tied = pairs[~hopeless], violation[~hopeless], is_tied[~hopeless]
            parents, worst = self._regroup(batch, pairs, relaxed, violation, is_tied)
            room = min(room, _SMALL_WORK * breadth(batch.goals) // sum(graph.costs))
            children, too_small = _halve(parents, self._scores(worst, relaxed), room)
            stuck = np.append(stuck, too_small)
        return Outcome(children, stuck, proposals, lemmas or ())

    def _bound(
        self, batch: Boxes, graph: Graph, budget: Budget, lemmas: list[Lemma] | None
    ) -> tuple[Pairs, Relaxed | None]:
        """What is left after the domain's bounds, and then after optimised ones."""
        dtype = np.float64 if graph is self.graph else np.float32
        region = Box(*Interval(batch.lower, batch.upper).outwards(dtype))
        known = split_bounds(
            graph, Interval(batch.neuron_lower, batch.neuron_upper).outwards(dtype)
        )
        wanted = constant(self.problem.disjuncts.form, batch.goals)[batch.goals]
        wanted = wanted.reshape(len(batch), -1)
        estimate = checked_bound(self.settings.domain, graph, Batch(region, wanted, known, budget))
        if lemmas is not None:
            lemmas.append(Lemma(region, estimate.bounds))
        lower = np.take_along_axis(estimate.bounds[graph.output].lower, wanted, 1)
        pairs = Pairs.of(self.problem, batch.goals, batch.margin, region, lower, estimate.forms)
        if not len(pairs):
            return pairs, None
        relaxed = estimate.relaxed or propagate(graph, region, estimate.bounds)
        steps = self.settings.steps
        return pairs.optimised(self.problem, relaxed, self.whole, steps, budget, lemmas), relaxed

    def _probe(self, pairs: Pairs, graph: Graph) -> tuple[Proposals, np.ndarray]:
        """Try each centre and minimising corner: the proposals, and each pair's least violation."""
        region, disjuncts = self.whole.within(pairs.lower, pairs.upper), np.tile(pairs.disjunct, 2)
        points = np.vstack([region.middle, region.corner(pairs.slope)])
        outputs = graph.evaluate(points)[-1]
        violation = self.problem.violation(disjuncts, outputs).max(1).reshape(2, -1).min(0)
        restore = self.condensed.restore if self.condensed else None
        return self.problem.proposals(disjuncts, points, outputs, restore), violation

    def _regroup(
        self,
        batch: Boxes,
        pairs: Pairs,
        relaxed: Relaxed,
        violation: np.ndarray,
        is_tied: np.ndarray,
    ) -> tuple[Boxes, Pairs]:
        """Each box that has pairs left, shrunk to hold just those, and its worst pair."""
        members = grouped(pairs.owner)
        members = members[np.argsort(-violation[members].min(1))]  # nearest a counterexample last
        worst = pairs[members[np.arange(len(members)), pairs.margin[members].argmin(1)]]
        old_lower, old_upper = batch.lower[worst.owner], batch.upper[worst.owner]
        lower = np.maximum(pairs.lower[members].min(1), old_lower)
        upper = np.minimum(pairs.upper[members].max(1), old_upper)
        kept = np.where(old_upper > old_lower, (upper - lower) / (old_upper - old_lower), 1)
        neurons = self._side_by_side(relaxed.bounds, len(batch))
        parents = Boxes(
            goals=pairs.disjunct[members],
            margin=pairs.margin[members],
            share=batch.share[worst.owner] * np.exp(np.log(np.maximum(kept, 0)).sum(1)),
            lower=lower,
            upper=upper,
            neuron_lower=neurons.lower[worst.owner],
            neuron_upper=neurons.upper[worst.owner],
            needs_float64=batch.needs_float64[0] | is_tied[members].any(1),
        )
        return parents, worst

    def _scores(self, worst: Pairs, relaxed: Relaxed) -> np.ndarray:
        """(boxes, inputs) by the branching rule, for the mixture of rows that is furthest off."""
        rows = np.zeros((len(worst), relaxed.graph.outputs), relaxed.dtype, like=worst.owner)
        forms = constant(self.problem.disjuncts.form, worst.owner)[worst.disjunct]
        np.add.at(rows, (np.arange(len(worst))[:, None], forms), worst.weights)
        steering = replace(relaxed.take(worst.owner), region=worst.region).steering(
            in_float32=False
        )
        return np.nan_to_num(self.settings.branching.score_inputs(steering, rows)).astype(float)


def _halve(parents: Boxes, scores: np.ndarray, room: int) -> tuple[Boxes, np.ndarray]:
    """The children, and the disjuncts of boxes that are too small to split.

    A batch with room to spare is split several times over.
    """
    width = parents.upper - parents.lower
    size = np.maximum(np.abs(parents.lower), np.abs(parents.upper)) + 1e-20
    is_wide = width > _LEAST_WIDTH * size
    scores, widths = (a / (a.sum(1, keepdims=True) + 1e-300) for a in (scores, width))
    scores = np.where(is_wide, scores + 1e-6 * widths, -1)  # with nothing else to go by, the widest
    goes_on = is_wide.any(1) | ~parents.needs_float64
    is_narrow = ~(width > _FLOAT32_WIDTH * size).any(1)
    parents = replace(parents, needs_float64=parents.needs_float64 | is_narrow)
    origin, pieces = np.flatnonzero(goes_on), 1
    lower, upper, scores = parents.lower[origin], parents.upper[origin], scores[origin]
    while len(origin):
        origin, lower, upper, scores = (np.repeat(a, 2, 0) for a in (origin, lower, upper, scores))
        rows, axis, pieces = np.arange(len(origin)), scores.argmax(1), 2 * pieces
        middle = lower[rows, axis] / 2 + upper[rows, axis] / 2
        upper[rows[::2], axis[::2]], lower[rows[1::2], axis[1::2]] = middle[::2], middle[1::2]
        scores[rows, axis] /= 2
        if 2 * len(origin) > room:
            break
    children = parents[origin]
    children = replace(children, lower=lower, upper=upper, share=children.share / pieces)
    return children, parents.goals[~goes_on]
