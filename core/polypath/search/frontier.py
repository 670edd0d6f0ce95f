"""The open sub-problems of a search, and the order in which they are taken."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import numpy as np

from polypath.search.subproblems import Kind, Stored, Subproblems


class DepthFirst(Generic[Kind]):
    """The last that came in are the next to go out. That keeps few of them open."""

    def __init__(self) -> None:
        self.stack: list[Stored[Kind]] = []

    @property
    def parts(self) -> list[Stored[Kind]]:
        return self.stack

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def push(self, part: Stored[Kind]) -> None:
        if len(part):
            self.stack.append(part)

    def pop(self, count: int, root: Kind) -> list[Kind]:
        """Up to so many."""
        taken = []
        while self.stack and count:
            top = self.stack.pop()
            if len(top) > count:
                self.stack.append(top[:-count])
                top = top[-count:]
            taken.append(top.restored(root))
            count -= len(top)
        return taken

    def drain(self) -> list[Stored[Kind]]:
        """Remove them all."""
        parts, self.stack = self.parts, []
        return parts


class BestFirst(DepthFirst[Kind]):
    """In rounds. `choose` looks at all open sub-problems, and gives the places of the next ones."""

    def __init__(self, choose: Callable[[Kind], np.ndarray]) -> None:
        super().__init__()
        self.choose = choose
        self.later: list[Stored[Kind]] = []  # not in this round

    @property
    def parts(self) -> list[Stored[Kind]]:
        return self.stack + self.later

    def push(self, part: Stored[Kind]) -> None:
        if len(part):
            self.later.append(part)

    def pop(self, count: int, root: Kind) -> list[Kind]:
        if not self.stack and self.later:
            everything = root.join([part.restored(root) for part in self.later])
            chosen, is_left = self.choose(everything), np.ones(len(everything), bool)
            is_left[chosen] = False
            self.stack, self.later = [Stored(everything[chosen[::-1]], {})], []
            self.push(Stored.of(everything[is_left], root))
        return super().pop(count, root)

    def drain(self) -> list[Stored[Kind]]:
        parts, self.later = super().drain(), []
        return parts


@dataclass(frozen=True)
class Remainder:
    """How much is left of each goal that still has sub-problems."""

    goals: np.ndarray  # (goals,) in order
    margin: np.ndarray  # (goals,) the least over its sub-problems
    share: np.ndarray  # (goals,) the sum over them

    @classmethod
    def of(cls, batch: Subproblems) -> "Remainder":
        goals, margin, share = map(np.asarray, (batch.goals, batch.margin, batch.share))
        is_new = np.diff(goals, axis=1, prepend=-1) != 0
        return cls(goals[is_new], margin[is_new], share[np.nonzero(is_new)[0]])

    @classmethod
    def total(cls, parts: list["Remainder"]) -> "Remainder":
        goals, place = np.unique(np.concatenate([p.goals for p in parts]), return_inverse=True)
        margin = np.full(len(goals), np.inf)
        np.minimum.at(margin, place, np.concatenate([part.margin for part in parts]))
        share = np.bincount(place, np.concatenate([part.share for part in parts]), len(goals))
        return cls(goals, margin, share)
