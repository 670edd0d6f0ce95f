"""Running a search for a task: here at first, and on a device or all cores once it lasts."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from polypath.kernels import HOST
from polypath.machine.budget import OutOfTime
from polypath.machine.worker import can_fork
from polypath.search.frontier import Remainder
from polypath.search.loop import Search
from polypath.search.team import Team
from polypath.task import BySearch, Proposals, Task

_ALONE_SECONDS = 0.06  # a shorter search does not repay starting workers
_TEAM_SECONDS = 0.1  # nor does a shorter rest of a turn
_EACH_WORKER = 4  # open sub-problems that it needs to start with
_DEVICE_LEAST = 96  # open sub-problems; fewer would leave a device waiting for Python
_NOTE_SECONDS = 0.1  # between two accounts of what is left
_NOTE_COST = 30  # which take at most one part in so many of the time
# From so many open sub-problems for each visited one, a search gets so many times its trial.
_PATIENCE = ((0.7, 0.25), (0.1, 1), (0, 3))


def run_search(task: Task, search: Search, trial: float = math.inf) -> None:
    """Search until `task.budget` runs out, and close the disjuncts that are finished.

    A `trial` of so many sub-problems ends sooner if hardly any are being refuted, and later if few
    are left. The search can be taken up again afterwards.
    """
    search.keep(task.open)
    watch, budget = _Watch(task, search, trial), task.budget
    # A step, once begun, is finished if the whole chain has the time.
    steps = replace(budget, deadline=task.overall.deadline)

    suits_device = getattr(search.splitter, "suits_device", False)

    def propose(proposals: Proposals) -> bool:
        return task.propose(proposals.disjuncts, proposals.points)

    def is_lasting() -> bool:
        return search.seconds > _ALONE_SECONDS and len(search) >= _EACH_WORKER * budget.cores

    def wants_team() -> bool:
        has_cores = budget.device == HOST and budget.cores > 1
        return has_cores and is_lasting() and budget.remaining() > _TEAM_SECONDS and can_fork()

    def going_on_alone() -> bool:
        is_worth_it = is_lasting() and len(search) >= _DEVICE_LEAST
        if suits_device and not search.on_device and budget.offloads(is_worth_it):
            search.offload()
        return watch.going_on(len(search), search.remainder) and not wants_team()

    with contextlib.suppress(OutOfTime):
        search.run(steps, going_on_alone, propose)
        if len(search) and watch.going_on(len(search), search.remainder):
            with Team(search, steps) as team:
                team.run(propose, watch.going_on)
    watch.finish()


class _Watch:
    """Says when a search has to stop, and keeps the task informed of how far it has got."""

    def __init__(self, task: Task, search: Search, trial: float) -> None:
        self.task, self.search, self.trial = task, search, trial
        self.visited_before, self.next_note = search.visited, time.monotonic() + _NOTE_SECONDS
        self.visited_by_others = task.visited - search.visited
        self.before = self.latest = self._note(search.remainder())

    def going_on(self, left: int, remainder: Callable[[], Remainder]) -> bool:
        task, visited = self.task, self.search.visited
        if (start := time.monotonic()) > self.next_note:
            self.latest = self._note(remainder())
            self.next_note = start + max(_NOTE_SECONDS, _NOTE_COST * (time.monotonic() - start))
        self._report(left)
        used, backlog = (visited - self.visited_before) / self.trial, left / max(1, visited)
        patience = next(share for least, share in _PATIENCE if backlog >= least)
        # Getting ready may have taken the whole turn, which would be wasted without one step.
        budget = task.budget if visited > self.visited_before else task.overall
        return used < patience and not (budget.expired() or task.witness)

    def _note(self, remainder: Remainder) -> tuple[float, float]:
        """The share that is left of all goals, and the gap from their bounds to a proof."""
        task, goals = self.task, self.search.goals
        share, margin = np.zeros((2, len(goals)))
        is_ours = np.isin(remainder.goals, goals)
        places = np.searchsorted(goals, remainder.goals[is_ours])
        share[places] = np.minimum(remainder.share[is_ours], 1)
        margin[places] = np.fmax(remainder.margin[is_ours], task.margins[goals[places]])
        margin = np.minimum(margin, 0)
        task.proved_shares[goals] = np.maximum(task.proved_shares[goals], 1 - share)
        task.searched_margins[goals] = np.fmax(task.searched_margins[goals], margin)
        return float(share.sum()), float(-margin.sum())

    def finish(self) -> None:
        task, search = self.task, self.search
        remainder = search.remainder()
        if search.is_whole:
            for old, new in zip(self.before, self._note(remainder), strict=True):
                task.report_pace(1 - new / old if 0 < old < math.inf else 0.0)
            task.stuck |= search.stuck
            finished = np.setdiff1d(search.goals, remainder.goals)
            task.close(finished, BySearch(finished, search.lemmas))
            self._report(len(search))

    def _report(self, left: int) -> None:
        self.task.visited = self.visited_by_others + self.search.visited
        visited = f"{self.search.visited:,} sub-problems"
        self.task.report(f"{visited}, {left:,} open" if left else visited)
