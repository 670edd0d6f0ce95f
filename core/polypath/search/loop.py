"""The one loop of branch and bound: take a batch, bound it, and put its children back."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol

import numpy as np

from polypath.kernels import breadth, is_out_of_memory
from polypath.machine.budget import Budget
from polypath.search.frontier import DepthFirst, Remainder
from polypath.search.subproblems import Kind, Stored, Subproblems
from polypath.task import Lemma, Proposals

_FIRST_BATCH = 16
_STEP_SECONDS = 0.04  # long enough to hide Python's own time, and short enough to react
_LONGEST_STEP = 0.4
_OVERHEADS = 8  # a step lasts at least so many times the shortest one, which was all overhead
_STACK_BYTES = 1 << 27  # beyond this, more breadth buys no speed
_WORKING_COPIES = 16  # a batch takes so many times its own size while it is worked on
_DEVICE_SECONDS = 1.0  # a step takes thousands of launches there, whatever the batch
_DEVICE_BATCHES = 16  # times as large as the host may have them

Share = tuple[np.ndarray, list[Stored]]  # goals that have no root yet, and open sub-problems


@dataclass(frozen=True)
class Outcome(Generic[Kind]):
    """Each sub-problem of a batch is refuted, or is covered by the children, or is stuck."""

    children: Kind  # depth first, the last are taken next
    stuck: Sequence[int] | np.ndarray = ()  # goals that no further split can refute
    proposals: Proposals | None = None
    lemmas: Sequence[Lemma] = ()  # what refuted them, if the task keeps its evidence

    @classmethod
    def join(cls, parts: "Sequence[Outcome[Kind]]") -> "Outcome[Kind]":
        proposals = [part.proposals for part in parts if part.proposals]
        return cls(
            parts[0].children.join([part.children for part in parts]),
            [goal for part in parts for goal in np.asarray(part.stuck).ravel().tolist()],
            min(proposals, key=lambda offer: offer.shortfall, default=None),
            [lemma for part in parts for lemma in part.lemmas],
        )


class Splitter(Protocol[Kind]):
    """One that can work on device arrays says so with `suits_device = True`."""

    def roots(self, goals: np.ndarray) -> Kind:
        """A sub-problem for each row of goals (count, most goals)."""

    def expand(self, batch: Kind, room: int, budget: Budget) -> Outcome[Kind]:
        """Bound a batch and split what is left. `room` children would fill the next batch."""


class Search(Generic[Kind]):
    """It can be stopped after any step, and go on later."""

    def __init__(
        self,
        splitter: Splitter[Kind],
        goals: np.ndarray,
        largest_batch: int = 4096,
        frontier: DepthFirst[Kind] | None = None,
    ) -> None:
        """Each row of `goals` (roots, most goals) gets one root, once the frontier has room."""
        self.splitter, self.largest_batch = splitter, largest_batch
        self.goals, self.waiting = np.unique(goals), goals
        self.frontier = DepthFirst[Kind]() if frontier is None else frontier
        self.stuck: set[int] = set()
        self.lemmas: list[Lemma] = []
        self.visited, self.seconds = 0, 0.0
        self.is_whole = True  # it is not while workers have its sub-problems
        self.batch_size, self.on_device = _FIRST_BATCH, False
        self._root = splitter.roots(goals[:1])  # what waiting sub-problems are stored against
        self._overhead, self._shortfall = np.inf, np.inf

    def __len__(self) -> int:
        return len(self.waiting) + len(self.frontier)

    def run(
        self,
        budget: Budget,
        going_on: Callable[[], bool],
        propose: Callable[[Proposals], object] = lambda proposals: None,
    ) -> None:
        """Until nothing is left, or `going_on` says no. `budget` limits each single step."""
        while len(self) and going_on():
            proposals = self._step(budget)
            # Only what may be a counterexample, or is the nearest miss so far, is worth a look.
            if proposals and proposals.shortfall <= max(self._shortfall, 0):
                self._shortfall = 0.99 * proposals.shortfall
                propose(proposals)

    def _step(self, budget: Budget) -> Proposals | None:
        start, batch = time.monotonic(), self._pop(budget)
        try:
            outcome = self.splitter.expand(batch, self.batch_size - len(self), budget)
        except BaseException as error:
            self.frontier.push(Stored(batch, {}))
            if not is_out_of_memory(error) or len(batch) < 2 * _FIRST_BATCH:
                raise
            self.batch_size = self.largest_batch = len(batch) // 2
            return None
        self.frontier.push(Stored.of(outcome.children, self._root))
        self.stuck.update(np.asarray(outcome.stuck).ravel().tolist())
        self.lemmas += outcome.lemmas
        seconds = time.monotonic() - start
        self.visited, self.seconds = self.visited + len(batch), self.seconds + seconds
        self._fit_to_time(len(batch), seconds)
        self._fit_to_memory(batch, budget)
        return outcome.proposals

    def _pop(self, budget: Budget) -> Kind:
        wanted = min(self.batch_size, self.largest_batch)
        parts = self.frontier.pop(wanted, self._root)
        if len(self.waiting) and (missing := wanted - sum(map(len, parts))):
            parts.append(self.splitter.roots(self.waiting[:missing]))
            self.waiting = self.waiting[missing:]
        return self._root.join([part.map(budget.put) if self.on_device else part for part in parts])

    def _fit_to_time(self, count: int, seconds: float) -> None:
        self._overhead = min(self._overhead, seconds)
        target = min(max(_STEP_SECONDS, _OVERHEADS * self._overhead), _LONGEST_STEP)
        target = _DEVICE_SECONDS if self.on_device else target
        if count == self.batch_size and seconds < target / 1.5:
            self.batch_size *= 2
        elif seconds > 2 * target:
            self.batch_size = max(self.batch_size // 2, 2)

    def _fit_to_memory(self, batch: Kind, budget: Budget) -> None:
        each, memory = batch.nbytes // len(batch), budget.room(batch.goals)
        if self.nbytes > memory / 2:
            raise MemoryError
        room = min(memory // 8, _STACK_BYTES * breadth(batch.goals)) - self.nbytes
        fits = room // each // _WORKING_COPIES
        floor = min(_FIRST_BATCH, memory // 200 // each)  # even a full stack must be worked off
        self.batch_size = max(1, min(self.batch_size, self.largest_batch, max(fits, floor)))

    @property
    def nbytes(self) -> int:
        return sum(part.batch.nbytes for part in self.frontier.parts)

    def open_batches(self) -> list[Kind]:
        """Every sub-problem in the frontier."""
        return [part.restored(self._root) for part in self.frontier.parts]

    def remainder(self) -> Remainder:
        """A goal that is stuck counts as untouched."""
        stuck = np.array(sorted(self.stuck), int)[:, None]
        untouched = [Subproblems.roots(goals) for goals in (self.waiting, stuck)]
        batches: list[Subproblems] = [*untouched, *(part.batch for part in self.frontier.parts)]
        return Remainder.total([Remainder.of(batch) for batch in batches])

    def keep(self, goals: np.ndarray) -> None:
        """Forget the others, which another stage has closed."""
        self.goals = np.intersect1d(self.goals, goals)
        self.waiting = self.waiting[np.isin(self.waiting, goals).any(1)]
        for part in self.frontier.drain():
            is_kept = np.isin(part.batch.goals, goals).any(1)
            self.frontier.push(part if is_kept.all() else part[is_kept])

    def offload(self) -> None:
        """From now on, sub-problems go to the device as they come up, and their children stay."""
        self.on_device, self.largest_batch = True, _DEVICE_BATCHES * self.largest_batch
        self.batch_size = min(_DEVICE_BATCHES * self.batch_size, 1024)

    def emptied(self) -> "Search[Kind]":
        """The same search without any work, for a worker to take a share."""
        twin = copy.copy(self)
        twin.waiting, twin.frontier = self.waiting[:0], copy.copy(self.frontier)
        twin.frontier.drain()
        twin.stuck, twin.lemmas, twin.visited = set(), [], 0
        return twin

    def give_all(self) -> Share:
        waiting, self.waiting = self.waiting, self.waiting[:0]
        return waiting, self.frontier.drain()

    def give_half(self) -> Share:
        """Every other sub-problem, so that both halves are about as hard."""
        waiting, self.waiting = self.waiting[1::2], self.waiting[::2]
        given, count = [], len(waiting) + len(self.waiting)
        for part in self.frontier.drain():
            self.frontier.push(part[count % 2 :: 2])
            given.append(part[1 - count % 2 :: 2])
            count += len(part)
        return waiting, given

    def receive(self, share: Share) -> None:
        self.waiting = np.concatenate([self.waiting, share[0]])
        for part in share[1]:
            self.frontier.push(part)
