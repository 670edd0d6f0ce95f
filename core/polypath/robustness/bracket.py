"""Closing in on the smallest perturbation that changes a prediction, from both sides."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import numpy as np

from polypath.engine.chain import Limits, Step, run_chain
from polypath.engine.problem import Problem
from polypath.engine.result import Variable, Verdict
from polypath.engine.task import DomainStage, Task
from polypath.machine.budget import Budget

# The question whether any of some rivals wins, on perturbations from one size to another. Smaller
# ones may be included. Its witnesses are what `sized` makes.
Question = Callable[[np.ndarray, float, float], Problem]

# In proofs of the lowest rung. A bisection takes about ten proofs, and large sizes are slower.
_BISECTION_COST = 30


def sized(point: np.ndarray, size: float) -> tuple[Variable, ...]:
    return Variable("input", point.dtype.name, point), Variable("size", "real", np.array(size))


@dataclass
class Bracket:
    """Proofs stand on the rungs 0, precision, 2 * precision and so on."""

    question: Question
    rivals: int
    precision: float
    on_progress: Callable[["Bracket"], None] = lambda bracket: None  # when either side has moved
    failing: float = math.inf  # the size of `counterexample`
    counterexample: np.ndarray | None = None
    rests_on: set[str] = field(default_factory=set)
    cleared: np.ndarray = field(init=False)  # the highest rung that is proved against each rival
    _first_seconds: float = field(init=False, default=0.0)  # that the lowest rung took

    def __post_init__(self) -> None:
        self.cleared = np.zeros(self.rivals, int)

    @property
    def proved(self) -> int:
        return int(self.cleared.min())

    def size(self, rung: int) -> float:
        return float(rung * Decimal(repr(self.precision)))

    def rung_of(self, size: float) -> int:
        """The first that is not below this size."""
        return math.ceil(Decimal(repr(size)) / Decimal(repr(self.precision)))

    def ceiling(self, top: int) -> int:
        """The first rung that is out of reach."""
        return top + 1 if math.isinf(self.failing) else min(top + 1, self.rung_of(self.failing))

    def found(self, witness: tuple[Variable, ...] | None) -> None:
        if witness and witness[1].value < self.failing:
            self.counterexample, self.failing = witness[0].value, float(witness[1].value)
            self.on_progress(self)

    def fields(self) -> dict[str, Any]:
        return {"counterexample": self.counterexample, "rests_on": tuple(sorted(self.rests_on))}

    def attempt(self, rung: int, steps: Sequence[Step], budget: Budget) -> Verdict:
        if not len(rivals := np.flatnonzero(self.cleared < rung)):
            return "unsat"
        task = Task(self.question(rivals, self.size(self.proved), self.size(rung)), budget)
        result = run_chain(task, steps)
        before = self.proved
        self.cleared[np.delete(rivals, task.open)] = rung
        self.rests_on |= task.rests_on
        if self.proved > before:
            self.on_progress(self)
        self.found(result.witness)
        return result.verdict

    def attack(self, reach: float, steps: Sequence[Step], budget: Budget) -> None:
        """Bisect on where the attack succeeds."""
        safe, size, rivals = 0.0, reach, np.arange(self.rivals)
        while not budget.expired():
            self.found(run_chain(Task(self.question(rivals, 0, size), budget), steps).witness)
            safe = size if self.failing > size else safe
            if safe == reach or self.failing - safe < max(self.precision, 0.02 * self.failing):
                return
            size = (safe + self.failing) / 2

    def _admitted(self, steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
        """The steps that suit the question, and the first domain among them, if there is one."""
        problem = self.question(np.arange(self.rivals), 0, self.size(1))
        steps = [step for step in steps if step.limits.admit(problem)]
        return steps, [step for step in steps if isinstance(step.stage, DomainStage)][:1]

    def begin(self, steps: Sequence[Step], budget: Budget) -> None:
        """Try the cheapest proof of all, so that something stands however soon time runs out."""
        start, (_, first) = time.monotonic(), self._admitted(steps)
        if first:
            self.attempt(1, [replace(first[0], limits=Limits())], budget)
        self._first_seconds = time.monotonic() - start

    def prove(self, top: int, steps: Sequence[Step], budget: Budget) -> None:
        """Bisect with the chain's first domain, which is quick, and climb on with all of it.

        A bisection proves nothing until it has come down, so a slow domain climbs too.
        """
        steps, first = self._admitted(steps)
        if _BISECTION_COST * self._first_seconds > budget.remaining():
            self._double(top, first, budget)
            self._climb(top, steps, budget)
            return
        low, high = -1, top + 1
        while first and high - low > 1 and not budget.expired():
            middle, share = (low + high) // 2, budget.within(budget.remaining() / 2)
            if middle < self.ceiling(top) and self.attempt(middle, first, share) == "unsat":
                low = middle
            else:
                high = middle
        if len(steps) > len(first):
            self._climb(top, steps, budget)

    def _double(self, top: int, steps: Sequence[Step], budget: Budget) -> None:
        while 0 < (rung := 2 * self.proved) < self.ceiling(top):
            if self.attempt(rung, steps, budget) != "unsat":
                return

    def _climb(self, top: int, steps: Sequence[Step], budget: Budget) -> None:
        """A search's time grows steeply with the size, and one that times out proves nothing.

        So strides lengthen only while proofs come quickly, next to the time that is left.
        """
        stride, too_slow = max(1, self.proved // 10), top + 1
        while (room := self.ceiling(top) - self.proved) > 1 and not budget.expired():
            room = min(room, too_slow - self.proved)
            step, start = max(1, min(stride, room // 2)), time.monotonic()
            rung, share = self.proved + step, budget.within(budget.remaining() / min(step, 2))
            verdict = self.attempt(rung, steps, share)
            if verdict == "unsat":
                ease = budget.remaining() / (time.monotonic() - start + 1e-9)
                stride = 2 * step if ease > 25 else step if ease > 6 else step // 2
            elif verdict == "timed-out":
                too_slow = rung
            else:
                top = rung - 1
