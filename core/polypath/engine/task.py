"""The open part of a problem, as the stages of a chain hand it on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from polypath.bounds import (
    Batch,
    Bounds,
    Box,
    Condensed,
    Domain,
    Estimate,
    Interval,
    Relaxed,
    condense,
    propagate,
)
from polypath.engine.problem import Problem
from polypath.engine.result import Variable
from polypath.graph import Graph
from polypath.machine.budget import Budget

_MISSES = 4  # that are kept


class Declined(Exception):
    """Raised by a stage that does not suit the problem. Its text says why."""


class Abandoned(Exception):
    """Interrupts a stage, as one of its disjuncts can be neither refuted nor confirmed."""


class Miss(NamedTuple):
    """A point that came close to being a counterexample."""

    violation: float  # by how much the worst row of its disjunct fails
    disjunct: int
    point: np.ndarray  # (inputs,)


class Stage(Protocol):
    def run(self, task: "Task") -> None:
        """Close disjuncts, tighten bounds or propose points, until `task.budget` runs out."""


@dataclass
class Task:
    problem: Problem
    budget: Budget
    report: Callable[[str], None] = lambda note: None  # shows a stage's progress
    open: np.ndarray = field(init=False)  # the disjuncts that may still hold
    overall: Budget = field(init=False)  # of the whole chain; `budget` is this stage's
    witness: tuple[Variable, ...] = ()
    rests_on: set[str] = field(default_factory=set)
    stuck: bool = False  # a search met a point that it could neither refute nor confirm
    memory: dict[str, Any] = field(default_factory=dict)  # for a stage to resume where it stopped
    misses: list[Miss] = field(default_factory=list)  # the nearest first, one for each disjunct
    abandoned: dict[int, str] = field(default_factory=dict)  # neither open nor closed, and why
    _failures: dict[int, list[float]] = field(default_factory=dict)  # violations replayed in vain
    _known: dict[int, Bounds] = field(default_factory=dict)  # by box
    _condensed: tuple[object, Condensed] | None = None  # the last one, and what it was made from
    _versions: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.open, self.overall = np.arange(len(self.problem.disjuncts)), self.budget

    @property
    def graph(self) -> Graph:
        return self.problem.graph

    @property
    def decided(self) -> bool:
        return bool(self.witness) or not len(self.open)

    def asking(self, problem: Problem, budget: Budget) -> "Task":
        """A task with other rows over the same graph and boxes, which keeps what was learnt."""
        learnt = {"_known": self._known, "_condensed": self._condensed, "_versions": self._versions}
        return Task(problem, budget, rests_on=self.rests_on, **learnt)  # type: ignore[arg-type]

    def snapshot(self) -> tuple[Any, ...]:
        return self.open, dict(self._known)

    def restore(self, snapshot: tuple[Any, ...]) -> None:
        self.open, self._known = snapshot
        self.open = self.open[~np.isin(self.open, list(self.abandoned))]
        self._condensed = None
        self.memory.clear()

    def close(self, which: np.ndarray, trusting: str | None = None) -> None:
        """Record that these disjuncts cannot hold, and anything unchecked that the proof trusts."""
        self.open = self.open[~np.isin(self.open, which)]
        if trusting and len(which):
            self.rests_on.add(trusting)

    def propose(self, which: np.ndarray, points: np.ndarray) -> bool:
        """Offer a point (count, inputs) for each of these disjuncts. True once one is confirmed."""
        outputs = self.graph.evaluate(points.astype(float))[-1]
        violation = self.problem.violation(which, outputs).max(1)
        self._note_misses(which, points, violation)
        which, best = self.problem.promising(which, np.arange(len(which)), outputs)
        for disjunct, k in zip(which.tolist(), best, strict=True):
            self.witness = self.witness or self.problem.replay(disjunct, points[k]) or ()
            self._failures.setdefault(disjunct, []).append(violation[k])
        for disjunct in [] if self.witness else np.intersect1d(which, self.open).tolist():
            if reason := self.problem.why_unconfirmed(disjunct, self._failures[disjunct]):
                self.abandoned[disjunct] = reason
                self.open = self.open[self.open != disjunct]
                raise Abandoned
        return bool(self.witness)

    def _note_misses(self, which: np.ndarray, points: np.ndarray, violation: np.ndarray) -> None:
        new = [
            Miss(float(violation[k]), int(which[k]), points[k].astype(float))
            for k in np.argsort(violation)[:_MISSES]
            if np.isfinite(violation[k])
        ]
        nearest: dict[int, Miss] = {}
        for miss in sorted(self.misses + new, key=lambda miss: miss.violation):
            nearest.setdefault(miss.disjunct, miss)
        self.misses = list(nearest.values())[:_MISSES]

    def by_box(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each box that has open disjuncts, with those disjuncts."""
        boxes = self.problem.disjuncts.box[self.open]
        order = np.argsort(boxes, kind="stable")
        used, starts = np.unique(boxes[order], return_index=True)
        return zip(used.tolist(), np.split(self.open[order], starts[1:]), strict=False)

    def known(self, boxes: np.ndarray) -> Bounds:
        """What earlier stages proved about the neurons over these boxes."""
        stored = [self._known.get(box, {}) for box in boxes.tolist()]
        return {
            node: Interval(*(np.vstack([own[node][side] for own in stored]) for side in (0, 1)))
            for node in stored[0]
            if all(node in own for own in stored)
        }

    def version(self, box: int) -> object:
        """Changes whenever something is learnt about the box."""
        return self._versions.get(box)

    def learn(self, boxes: np.ndarray, bounds: Bounds) -> None:
        """Keep bounds (boxes, neurons) for later stages. They must hold all over each box."""
        size = 16 * sum(self.graph.nodes[node].size for node in bounds) + 500 * len(bounds)
        if (
            len(self.problem.disjuncts.lower) > 1
            and size * len(self.problem.disjuncts.lower) > 1 << 26
        ):
            return  # many boxes are small ones, which are cheaper to bound again than to store
        for row, box in enumerate(boxes.tolist()):
            own = self._known[box] = dict(self._known.get(box, {}))
            self._versions[box] = self._versions.get(box, 0) + 1
            for node, (lower, upper) in bounds.items():
                own[node] = Interval(lower[row : row + 1], upper[row : row + 1]).meet(own.get(node))

    def relaxed(self, box: int) -> Relaxed:
        """The graph relaxed on one box, with the best bounds so far."""
        boxes = np.array([box])
        return self._relaxed(self.problem.region(boxes), self.known(boxes))

    def _relaxed(self, region: Box, known: Bounds) -> Relaxed:
        if known.keys() >= set(self.graph.bounded):
            return Relaxed.of(self.graph, region, known)
        return propagate(self.graph, region, known)

    def condensed(self, box: int, fallback: Domain | None = None) -> Condensed:
        """The same, condensed. If no earlier stage has bounded the box, `fallback` does so first.

        Later stages need this too, so it may take longer than one stage has.
        """
        boxes, outputs = np.array([box]), np.arange(self.graph.outputs)
        if self._condensed is None or self._condensed[0] != (box, self.version(box)):
            region, known = self.problem.region(boxes), self.known(boxes)
            if fallback and not known:
                known = checked_bound(
                    fallback, self.graph, Batch(region, outputs[None], {}, self.overall)
                ).bounds
                self.learn(boxes, known)
            small = condense(self._relaxed(region, known), outputs, self.overall)
            self._condensed = (box, self.version(box)), small
        return self._condensed[1]

    def refute(self, which: np.ndarray, lower: np.ndarray) -> None:
        """Close those disjuncts that lower bounds (count or 1, outputs) on the outputs rule out."""
        rows = np.take_along_axis(lower, self.problem.disjuncts.form[which], 1)
        self.close(which[self.problem.refutes(which, rows)])


def checked_bound(domain: Domain, graph: Graph, batch: Batch) -> Estimate:
    """A domain's estimate, met with what was known, after making sure that it is well formed."""
    estimate = domain.bound(graph, batch)
    if graph.output not in estimate.bounds:
        raise ValueError("the domain gave no bounds for the output")
    bounds = dict(batch.known)
    for node in estimate.bounds.keys() & graph.columns.keys():
        lower, upper = estimate.bounds[node]
        if not lower.shape == upper.shape == (len(batch.region), graph.nodes[node].size):
            raise ValueError(f"the domain gave bounds of shape {lower.shape} for node {node}")
        bounds[node] = Interval(lower, upper).meet(batch.known.get(node))
        if not (np.all(lower <= upper) and np.all(bounds[node].lower <= bounds[node].upper)):
            raise ValueError(f"the domain gave NaN or crossed bounds for node {node}")
        if np.isposinf(lower).any() or np.isneginf(upper).any():
            raise ValueError(f"the domain gave an empty range for node {node}")
    return Estimate(bounds, estimate.forms, estimate.relaxed)


@dataclass(frozen=True)
class DomainStage:
    """Any domain as a stage: bound each box once."""

    domain: Domain

    def run(self, task: Task) -> None:
        disjuncts, groups = task.problem.disjuncts, list(task.by_box())
        step = max(1, min(1024, (1 << 19) // sum(node.size for node in task.graph.nodes)))
        for start in range(0, len(groups), step):
            task.budget.check()
            boxes, members = zip(*groups[start : start + step], strict=True)
            numbers, which = np.array(boxes), np.concatenate(members)
            owners = np.repeat(np.arange(len(boxes)), [len(own) for own in members])
            needed = np.zeros((len(boxes), task.graph.outputs), bool)
            needed[owners[:, None], disjuncts.form[which]] = True
            wanted = np.argsort(~needed, 1, kind="stable")[:, : needed.sum(1).max()]
            batch = Batch(task.problem.region(numbers), wanted, task.known(numbers), task.budget)
            bounds = checked_bound(self.domain, task.graph, batch).bounds
            task.learn(numbers, bounds)
            lower = bounds[task.graph.output].lower
            task.refute(which, lower[owners] if len(boxes) > 1 else lower)
