"""The open sub-problems, and one step of a depth-first search over batches of them."""

import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from polypath.kernels import breadth, is_out_of_memory
from polypath.machine.budget import Budget

# Arrays with one row for each sub-problem. "disjunct" (count, any) lists the disjuncts still open
# in it, perhaps repeated. Other arrays too may differ from frontier to frontier in the length of
# their second axis; zeros make up the difference.
Frontier = dict[str, np.ndarray]

_STEP_SECONDS = 0.04
_DEVICE_SECONDS = 1.0  # it takes thousands of launches, whatever the batch
_STACK_BYTES = 1 << 27  # beyond this, more breadth buys no speed
_DEVICE_BATCHES = 16  # times as large as the host may have them
_NONE = np.zeros(0, int)


def count(frontier: Frontier) -> int:
    return len(frontier["disjunct"])


def size_of_one(frontier: Frontier) -> int:
    """In bytes."""
    return sum(array[:1].nbytes for array in frontier.values())


def pick(frontier: Frontier, which: Any) -> Frontier:
    return {key: array[which] for key, array in frontier.items()}


def moved(frontier: Frontier, budget: Budget) -> Frontier:
    return {key: budget.put(array) for key, array in frontier.items()}


def join_frontiers(frontiers: list[Frontier]) -> Frontier:
    if len(frontiers) == 1:
        return frontiers[0]
    joined = {}
    for key in frontiers[0]:
        arrays = [frontier[key] for frontier in frontiers]
        if len({array.shape[1:] for array in arrays}) > 1:
            width = max(array.shape[1] for array in arrays)
            fill = [a[:, -1:] if key == "disjunct" else np.zeros_like(a[:, -1:]) for a in arrays]
            arrays = [
                np.hstack([a, np.repeat(own, width - a.shape[1], 1)])
                for a, own in zip(arrays, fill, strict=True)
            ]
        joined[key] = np.concatenate(arrays)
    return joined


@dataclass(frozen=True)
class Outcome:
    """Each sub-problem of a batch is refuted, is covered by the children, or is stuck."""

    children: Frontier  # the last are explored first
    stuck: np.ndarray = field(default_factory=lambda: _NONE)  # disjuncts that cannot be closed
    proposals: tuple[np.ndarray, np.ndarray] = (_NONE, _NONE)  # disjuncts, and points to replay

    @classmethod
    def of(cls, parts: list["Outcome"]) -> "Outcome":
        proposals = [part.proposals for part in parts if len(part.proposals[0])]
        which, points = zip(*proposals or [(_NONE, _NONE)], strict=True)
        return cls(
            join_frontiers([part.children for part in parts]),
            np.concatenate([part.stuck for part in parts], None),
            (np.concatenate(which), np.concatenate(points)),
        )


class Splitter(Protocol):
    def roots(self, disjuncts: np.ndarray) -> Frontier: ...

    def expand(self, batch: Frontier, room: int, budget: Budget) -> Outcome:
        """Bound a batch and split what is left. `room` children would fill the next batch."""


@dataclass
class Search:
    splitter: Splitter
    waiting: np.ndarray  # (roots, any) disjuncts that have no sub-problem yet
    largest_batch: int
    stack: list[Frontier] = field(default_factory=list)
    stuck: set[int] = field(default_factory=set)
    visited: int = 0
    batch_size: int = 16
    overhead: float = np.inf  # the shortest step so far, which was mostly Python's own time
    on_device: bool = False

    def __len__(self) -> int:
        return len(self.waiting) + sum(map(count, self.stack))

    def unfinished(self) -> np.ndarray:
        parts = [self.waiting, *(np.asarray(frontier["disjunct"]) for frontier in self.stack)]
        return np.unique(np.concatenate([*parts, np.array(list(self.stuck), int)], None))

    def keep(self, disjuncts: np.ndarray) -> None:
        """Forget the others, which another stage has closed."""
        self.waiting = self.waiting[np.isin(self.waiting, disjuncts).any(1)]
        kept = (pick(part, np.isin(part["disjunct"], disjuncts).any(1)) for part in self.stack)
        self.stack = [part for part in kept if count(part)]

    def _pop(self, budget: Budget) -> Frontier:
        parts, missing = [], min(self.batch_size, self.largest_batch)
        while self.stack and missing:
            top = self.stack.pop()
            if count(top) > missing:
                self.stack.append(pick(top, slice(-missing)))
                top = pick(top, slice(-missing, None))
            parts.append(top)
            missing -= count(top)
        if missing and len(self.waiting):
            parts.append(self.splitter.roots(self.waiting[:missing]))
            self.waiting = self.waiting[missing:]
        return join_frontiers([moved(part, budget) if self.on_device else part for part in parts])

    def offload(self) -> None:
        """From now on, sub-problems go to the device as they come up, and their children stay."""
        self.on_device, self.largest_batch = True, _DEVICE_BATCHES * self.largest_batch
        self.batch_size = min(16 * self.batch_size, 1024)

    def step(self, budget: Budget) -> tuple[np.ndarray, np.ndarray]:
        """Expand one batch, and return its proposals."""
        start, batch = time.monotonic(), self._pop(budget)
        try:
            outcome = self.splitter.expand(batch, self.batch_size - len(self), budget)
        except BaseException as error:
            self.stack.append(batch)
            if not is_out_of_memory(error) or count(batch) < 32:
                raise
            self.batch_size = self.largest_batch = count(batch) // 2
            return _NONE, _NONE
        if count(outcome.children):
            self.stack.append(outcome.children)
        self.stuck.update(outcome.stuck.ravel().tolist())
        self.visited += count(batch)
        self._adapt(batch, time.monotonic() - start, budget)
        return np.asarray(outcome.proposals[0]), np.asarray(outcome.proposals[1])

    def _adapt(self, batch: Frontier, seconds: float, budget: Budget) -> None:
        """Aim at short steps that are not mostly overhead, and at a stack that fits the memory."""
        self.overhead = min(self.overhead, seconds)
        target = min(max(_STEP_SECONDS, 8 * self.overhead), 10 * _STEP_SECONDS)
        target = _DEVICE_SECONDS if self.on_device else target
        if count(batch) == self.batch_size and seconds < target / 1.5:
            self.batch_size *= 2
        elif seconds > 2 * target:
            self.batch_size = max(self.batch_size // 2, 2)
        each, memory = size_of_one(batch), budget.room(batch["disjunct"])
        held = len(self) - len(self.waiting)
        if held * each > memory / 2:
            raise MemoryError
        # A batch takes many times its own size while it is worked on, and leaves two children each.
        fits = (min(memory // 8, _STACK_BYTES * breadth(batch["disjunct"])) // each - held) // 16
        floor = min(16, memory // 200 // each)
        self.batch_size = max(1, min(self.batch_size, self.largest_batch, max(fits, floor)))

    def give_half(self) -> tuple[np.ndarray, list[Frontier]]:
        """Every other sub-problem, so that both halves are about as hard."""
        waiting, self.waiting = self.waiting[1::2], self.waiting[::2]
        if not self.stack:
            return waiting, []
        everything = join_frontiers(self.stack)
        self.stack = [pick(everything, slice(0, None, 2))]
        given = pick(everything, slice(1, None, 2))
        return waiting, [given] * bool(count(given))

    def receive(self, waiting: np.ndarray, stack: list[Frontier]) -> None:
        self.waiting = np.concatenate([self.waiting, waiting])
        self.stack += stack
