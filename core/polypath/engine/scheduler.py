"""Sharing time between stages that take turns.

Time is handed out in rounds, each twice as long as the last. A stage's part of a round is in
proportion to how well it suits the problem's structure, and to the progress of its last turn. What
it does not use, or overdraws, is carried over.

A stage may have these, and none is required:

    suitability(task)  from 0 (leave it out) to 1, the default. It is asked once.
    resumes            true if it goes on where it stopped. Other stages start afresh, so each
                       of their turns is several times as long as the last.
    runs_to_its_end    true if a part of its work is worth little. It may borrow from later rounds.
    passes             its shortest useful turn, as a multiple of the slowest domain's time
    only_attacks       true if it never closes a disjunct
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polypath.engine.chain import Step
from polypath.engine.task import Task
from polypath.machine.budget import Budget

_FIRST_ROUND = 0.06  # seconds; most queries that need a search at all are decided in this time
_SHORTEST_TURN = 0.005  # seconds; less goes by in getting started
_LONG_ROUND = 8  # times a stage's shortest turn. By such a round it has had one, whatever its part.
_FRESH_START = 4  # how much longer each turn is, for a stage that cannot resume
_LOAN = 16  # how many times its credit a stage may take, in order to run to its end
_UNTRIED_PACE = 0.5
_IDLE_PACE = 0.1  # is added to every pace, as progress can come late and all at once
_NEARLY_DONE = 0.9  # a search with such a pace gets a second turn at once
_LONG_TURN = 1.5  # seconds; a longer one is worth interrupting for a look at its pace
_STALLED = 0.1  # of the pace that earned the turn
_LAST_SECONDS = 0.5  # the least that is still given to attacks, once no proof can be expected


class _Standing(NamedTuple):
    """How far a task is from being decided, in three ways. Each falls to zero."""

    open_disjuncts: float
    gap: float  # from the bounds on the open disjuncts to a proof
    miss: float  # from the nearest point to a counterexample

    @classmethod
    def of(cls, task: Task) -> "_Standing":
        miss = task.nearest_miss
        gap = -np.minimum(task.margins[task.open], 0).sum()
        return cls(len(task.open), float(gap), max(miss.violation, 0) if miss else math.inf)

    def progress_to(self, later: "_Standing") -> float:
        """The largest part of any of the distances that was covered."""
        pairs = zip(self, later, strict=True)
        return max([0, *(1 - new / old for old, new in pairs if 0 < old < math.inf)])


@dataclass
class _Entrant:
    step: Step
    suitability: float
    shortest_turn: float
    pace: float = _UNTRIED_PACE  # the part of its remaining work that its last turn did
    credit: float = 0.0  # seconds
    spent: float = 0.0
    finished_at: int | None = None  # the version of the bounds on which it ran to its end

    def has(self, trait: str) -> bool:
        return bool(getattr(self.step.stage, trait, False))

    @property
    def passes(self) -> float:
        return getattr(self.step.stage, "passes", 0.0)

    @property
    def weight(self) -> float:
        return self.suitability * (_IDLE_PACE + self.pace)

    def has_work(self, task: Task) -> bool:
        """Better bounds give new work to all but the domains, which are where those come from."""
        if self.spent >= self.step.limits.seconds:
            return False
        if self.finished_at is None:
            return True
        return self.finished_at != task.knowledge.version and not self.has("runs_to_its_end")


def share_time(
    task: Task, steps: Sequence[Step], prelude: float, run: Callable[[Step, Budget], None]
) -> None:
    """Until the task is decided, time is up, or no stage has work left.

    `prelude` is the seconds that the stages before have taken. They show how large the problem is.
    """
    budget, start = task.overall, time.monotonic() - prelude
    first_round = seconds = max(_FIRST_ROUND, prelude)
    entrants = _admitted(task, steps, first_round)
    while active := [entrant for entrant in entrants if entrant.has_work(task)]:
        # Where no proof can be expected, the rest gets as long again as it took to find that out.
        if task.is_tied or all(entrant.has("only_attacks") for entrant in active):
            budget = budget.within(max(_LAST_SECONDS, time.monotonic() - start))
        else:
            budget = task.overall
        if budget.expired():
            return
        total = sum(entrant.weight for entrant in active)
        for entrant in active:
            entrant.credit += seconds * entrant.weight / total
        for entrant in active:
            slowest = max([prelude, *(e.spent for e in entrants if e.has("runs_to_its_end"))])
            shortest = max(entrant.shortest_turn, slowest * entrant.passes)
            if not entrant.spent and seconds >= _LONG_ROUND * max(first_round / 2, shortest):
                entrant.credit = max(entrant.credit, shortest)
            if entrant.credit >= shortest and not budget.expired():
                version = task.knowledge.version
                _spend_credit(task, entrant, budget, run)
                if task.knowledge.version != version:
                    _refresh_searches(entrants, entrant.pace, seconds)
            if task.decided:
                return
        # Towards the end rounds get shorter again, so that no stage has all the time that is left.
        seconds = min(2 * seconds, max(budget.remaining() / 2, first_round))


def _admitted(task: Task, steps: Sequence[Step], first_round: float) -> list[_Entrant]:
    entrants = []
    for step in steps:
        suitability = step.suitability(task) * step.limits.share
        resumes = getattr(step.stage, "resumes", False)
        shortest = _SHORTEST_TURN if resumes else first_round / _FRESH_START
        if suitability > 0:
            entrants.append(_Entrant(step, suitability, shortest))
    return entrants


def _refresh_searches(entrants: Sequence[_Entrant], gain: float, seconds: float) -> None:
    """A search that had stalled may succeed on bounds that are better by `gain`, and soon."""
    for entrant in entrants:
        if entrant.has("resumes") and not entrant.has("only_attacks") and gain > entrant.pace:
            entrant.pace = gain
            entrant.credit = max(entrant.credit, 0) + seconds * entrant.weight / _FRESH_START


def _spend_credit(
    task: Task, entrant: _Entrant, budget: Budget, run: Callable[[Step, Budget], None]
) -> None:
    """A stage that resumes loses its turn once it stalls, and goes on if it is nearly done."""
    seconds, earlier_pace = entrant.credit, entrant.pace
    if entrant.has("resumes") and seconds > _LONG_TURN:
        _take_turn(task, entrant, seconds / 3, budget, run)
        if task.decided or entrant.credit <= 0 or entrant.pace < _STALLED * earlier_pace:
            entrant.credit = min(entrant.credit, 0.0)
            return
    _take_turn(task, entrant, entrant.credit, budget, run)
    if entrant.has("resumes") and entrant.pace > _NEARLY_DONE and not task.decided:
        _take_turn(task, entrant, seconds, budget, run)


def _take_turn(
    task: Task,
    entrant: _Entrant,
    seconds: float,
    budget: Budget,
    run: Callable[[Step, Budget], None],
) -> None:
    # With many boxes, each one that is done counts.
    if entrant.has("runs_to_its_end") and len(task.problem.disjuncts.lower) == 1:
        seconds = max(seconds, min(_LOAN * seconds, budget.remaining() / 2))
    turn = budget.within(min(seconds, entrant.step.limits.seconds - entrant.spent))
    start, before, task.pace = time.monotonic(), _Standing.of(task), None
    run(entrant.step, turn)
    used = time.monotonic() - start
    # A solver may stop just short of its limit.
    has_finished = turn.remaining() > 0.1 * seconds
    entrant.finished_at = task.knowledge.version if has_finished else None
    entrant.credit = 0.0 if has_finished else entrant.credit - used
    entrant.spent += used
    entrant.pace = max(before.progress_to(_Standing.of(task)), task.pace or 0.0)
    if not entrant.has("resumes"):
        entrant.shortest_turn = max(entrant.shortest_turn, _FRESH_START * used)
