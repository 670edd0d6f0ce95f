"""The open part of a problem, as the stages of a chain hand it on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from polypath.bounds import Batch, Bounds, Condensed, Domain, Relaxed, checked_bound
from polypath.bounds.domain import check_bounds
from polypath.engine.evidence import ByBounds, Evidence
from polypath.engine.knowledge import Knowledge
from polypath.engine.problem import Problem
from polypath.engine.result import Variable
from polypath.graph import Graph
from polypath.machine.budget import Budget

_MISSES = 4  # that are kept


class Declined(Exception):
    """Raised by a stage that does not suit the problem. Its text says why."""


class Abandoned(BaseException):
    """Interrupts a stage, as one of its disjuncts can be neither refuted nor confirmed.

    It is no `Exception`, so that a stage which catches its own errors lets it through.
    """


class Miss(NamedTuple):
    """A point that came close to being a counterexample."""

    violation: float  # by how much the worst row of its disjunct fails
    disjunct: int
    point: np.ndarray  # (inputs,)


class Stage(Protocol):
    """`polypath.engine.scheduler` describes what a stage may add, to get suitable turns."""

    def run(self, task: "Task") -> None:
        """Close disjuncts, tighten bounds or propose points, until `task.budget` runs out."""


@dataclass
class Task:
    """A disjunct's *violation* at a point is the most by which any of its rows exceeds its limit.

    A point with none is a counterexample, and a positive lower bound on it refutes the disjunct.
    """

    problem: Problem
    budget: Budget  # of this stage
    report: Callable[[str], None] = lambda note: None  # shows a stage's progress
    evidence: list[Evidence] | None = None  # all that was shown, if a list is given to keep it
    knowledge: Knowledge = field(default_factory=Knowledge)
    rests_on: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        count = len(self.problem.disjuncts)
        self.overall = self.budget  # of the whole chain
        self.open = np.arange(count)  # the disjuncts that may still hold
        self.abandoned: dict[int, str] = {}  # those that are neither open nor closed, and why
        self.witness: tuple[Variable, ...] = ()
        self.stuck: set[int] = set()  # these have a point that is neither refuted nor confirmed
        self.memory: dict[str, Any] = {}  # for a stage to resume where it stopped
        self.misses: list[Miss] = []  # the nearest first, at most one for each disjunct
        # By disjunct: lower bounds on its violation, without splitting and with it, and the share
        # of its region that a search has refuted.
        self.margins, self.searched_margins = np.full((2, count), -np.inf)
        self.proved_shares = np.zeros(count)
        self.visited = 0  # the sub-problems of all searches
        self.pace: float | None = None  # of the running stage, if it knows: see `report_pace`
        self._failures: dict[int, list[float]] = {}  # the violations of points replayed in vain

    @property
    def graph(self) -> Graph:
        return self.problem.graph

    @property
    def decided(self) -> bool:
        """Whether there is nothing left for a stage to do."""
        return bool(self.witness) or not len(self.open)

    def asking(self, problem: Problem, budget: Budget) -> "Task":
        """A task with other rows over the same graph and boxes, which keeps what was learnt."""
        return Task(problem, budget, knowledge=self.knowledge, rests_on=self.rests_on)

    def by_box(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each box that has open disjuncts, with those disjuncts."""
        boxes = self.problem.disjuncts.box[self.open]
        order = np.argsort(boxes, kind="stable")
        used, starts = np.unique(boxes[order], return_index=True)
        return zip(used.tolist(), np.split(self.open[order], starts[1:]), strict=False)

    def known(self, boxes: np.ndarray) -> Bounds:
        """What earlier stages proved about the neurons over these boxes."""
        return self.knowledge.bounds(boxes)

    def relaxed(self, box: int) -> Relaxed:
        """The graph relaxed on one box, with the best bounds so far."""
        return self.knowledge.relaxed(self.problem, box)

    def condensed(self, box: int, fallback: Domain | None = None) -> Condensed:
        """The same, condensed. If no earlier stage has bounded the box, `fallback` does so first.

        Later stages need this too, so it may take longer than one stage has.
        """
        boxes, outputs = np.array([box]), np.arange(self.graph.outputs)
        if fallback and not self.known(boxes):
            batch = Batch(self.problem.region(boxes), outputs[None], {}, self.overall)
            self.learn(ByBounds(boxes, checked_bound(fallback, self.graph, batch)))
        return self.knowledge.condensed(self.problem, box, self.overall)

    def close(self, disjuncts: np.ndarray, evidence: Evidence) -> None:
        """Close those of the disjuncts that the evidence refutes."""
        if not isinstance(evidence, Evidence):
            raise TypeError(f"closing a disjunct takes Evidence, not a {type(evidence).__name__}")
        disjuncts = np.asarray(disjuncts, int)
        margins = evidence.margins(self.problem, disjuncts)
        self.margins[disjuncts] = np.fmax(self.margins[disjuncts], margins)
        if len(refuted := disjuncts[margins > 0]):
            self.open = self.open[~np.isin(self.open, refuted)]
            self.rests_on.update([evidence.trusts] if evidence.trusts else [])
            self._keep(evidence)

    def learn(self, evidence: ByBounds) -> None:
        """Keep bounds on neurons for later stages."""
        if not isinstance(evidence, ByBounds):
            raise TypeError(f"learning bounds takes ByBounds, not a {type(evidence).__name__}")
        check_bounds(self.graph, evidence.bounds, len(evidence.boxes))
        self.knowledge.add(self.problem, evidence.boxes, evidence.bounds)
        self._keep(evidence)

    def _keep(self, evidence: Evidence) -> None:
        if self.evidence is not None and not (self.evidence and self.evidence[-1] is evidence):
            self.evidence.append(evidence)

    def report_pace(self, share: float) -> None:
        """Tell the scheduler how much of its remaining work, from 0 to 1, this turn has done."""
        self.pace = max(share, self.pace or 0.0)

    def propose(self, disjuncts: np.ndarray, points: np.ndarray) -> bool:
        """Offer a point (count, inputs) for each of these disjuncts. True once one is confirmed."""
        outputs = self.graph.evaluate(points.astype(float))[-1]
        violation = self.problem.violation(disjuncts, outputs).max(1)
        self._note_misses(disjuncts, points, violation)
        tried = self.problem.promising(disjuncts, outputs).tolist()
        for k in tried:
            if not self.witness:
                self.witness = self.problem.replay(disjuncts[k], points[k]) or ()
                self._failures.setdefault(int(disjuncts[k]), []).append(violation[k])
        for disjunct in (
            [] if self.witness else np.intersect1d(disjuncts[tried], self.open).tolist()
        ):
            if reason := self.problem.why_unconfirmed(disjunct, self._failures[disjunct]):
                self.abandoned[disjunct] = reason
                self.open = self.open[self.open != disjunct]
                raise Abandoned
        return bool(self.witness)

    def _note_misses(
        self, disjuncts: np.ndarray, points: np.ndarray, violation: np.ndarray
    ) -> None:
        new = [
            Miss(float(violation[k]), int(disjuncts[k]), points[k].astype(float))
            for k in np.argsort(violation)[:_MISSES]
            if np.isfinite(violation[k])
        ]
        nearest: dict[int, Miss] = {}
        for miss in sorted(self.misses + new, key=lambda miss: miss.violation):
            nearest.setdefault(miss.disjunct, miss)
        self.misses = list(nearest.values())[:_MISSES]

    @property
    def nearest_miss(self) -> Miss | None:
        """Among the disjuncts that are not closed."""
        left = (m for m in self.misses if m.disjunct in self.open or m.disjunct in self.abandoned)
        return next(left, None)

    @property
    def is_tied(self) -> bool:
        """Whether a search is stuck on every open disjunct, and one of them all but holds."""
        miss = self.nearest_miss
        is_near = miss is not None and miss.violation < self.problem.tie(miss.disjunct)
        return (
            is_near and len(self.open) <= len(self.stuck) and self.stuck >= set(self.open.tolist())
        )

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back all that is proved from now on."""
        was_open, knowledge = self.open, self.knowledge.copy()
        arrays = [a.copy() for a in (self.margins, self.searched_margins, self.proved_shares)]
        rests_on, kept = set(self.rests_on), len(self.evidence or ())

        def take_back() -> None:
            self.open = was_open[~np.isin(was_open, list(self.abandoned))]
            self.knowledge = knowledge
            self.margins, self.searched_margins, self.proved_shares = arrays
            self.rests_on &= rests_on
            del (self.evidence or [])[kept:]
            self.memory.clear()

        return take_back
