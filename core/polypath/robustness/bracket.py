"""Closing in on the smallest perturbation that changes a prediction, from both sides."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Protocol

import numpy as np

from polypath.engine.chain import Limits, Step
from polypath.engine.domain_stage import DomainStage
from polypath.engine.problem import Problem
from polypath.engine.result import Variable, Verdict
from polypath.engine.run import run_chain
from polypath.engine.task import Task
from polypath.machine.budget import Budget
from polypath.robustness.forecast import Forecast
from polypath.robustness.second_look import CONTRADICTED

# How long a bisection takes, in proofs of the lowest rung: about ten, and large sizes are slower.
_BISECTION_COST = 30
_SEARCH_COST = 5  # in the same unit: a chain with less time gets no further than its first domain
_ATTACK_GAP = 0.02  # as a share of the counterexample's size: an attack can tell no finer
_FIRST_STRIDE = 10  # the climb begins with one part in so many of what is proved
# If the time that is left would pay for this many proofs like the last, strides double or stay.
_EASY, _FAIR = 25, 6
# After this long, a second look costs nothing beside the proofs that it saves from a time-out.
LOOK_SECONDS = 0.05


class Question(Protocol):
    """Perturbations of one input, by their size. Witnesses are what `sized` makes."""

    def __call__(self, rivals: np.ndarray, low: float, high: float, /) -> Problem:
        """Whether any of the rivals wins from one size to another. Smaller ones may be included."""

    def second_look(self, size: float, /) -> tuple[Variable, ...] | None:
        """A witness from a few runs of onnxruntime, at the likeliest points up to this size."""


def sized(point: np.ndarray, size: float) -> tuple[Variable, ...]:
    return Variable("input", point.dtype.name, point), Variable("size", "real", np.array(size))


@dataclass
class Bracket:
    """Proofs stand on the rungs 0, precision, 2 * precision and so on.

    They are over the reals, so a rung is reported only once `confirm` has asked onnxruntime too.
    """

    question: Question
    rivals: int
    precision: float
    on_progress: Callable[["Bracket"], None] = lambda bracket: None  # when either side has moved
    failing: float = math.inf  # the size of `counterexample`
    counterexample: np.ndarray | None = None
    rests_on: set[str] = field(default_factory=set)
    cleared: np.ndarray = field(init=False)  # the highest rung that is proved against each rival
    confirmed: int = field(init=False, default=0)  # the rung to report; at most `proved`
    is_contradicted: bool = field(init=False, default=False)  # onnxruntime has overruled a proof
    _looked_at: float = field(init=False, default_factory=time.monotonic)  # when, last
    _first_seconds: float = field(init=False, default=0.0)  # that the lowest rung took
    _forecast: Forecast = field(init=False, default_factory=Forecast)  # of the first domain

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
        if self._record(witness):
            if self.failing <= self.size(self.proved):
                self.confirm()
            self.on_progress(self)

    def _record(self, witness: tuple[Variable, ...] | None) -> bool:
        """Keep it if it is the smallest so far."""
        if not witness or not witness[1].value < self.failing:
            return False
        self.counterexample, self.failing = witness[0].value, float(witness[1].value)
        return True

    def confirm(self) -> None:
        """Take a second look at what is proved. If it fails, bisect down to a rung that passes."""
        passed, rung = self.confirmed, self.proved
        if self.size(passed) >= self.failing:
            passed = 0
        highest = rung
        while passed < highest:
            self._record(self.question.second_look(self.size(rung)))
            if self.failing > self.size(rung):
                passed = rung
            else:
                self.is_contradicted = True
                highest = max(0, min(rung, self.rung_of(self.failing)) - 1)
                passed = passed if passed <= highest else 0
            rung = (passed + highest + 1) // 2
        if passed < self.proved:
            self.cleared = np.minimum(self.cleared, passed)
        before, self.confirmed, self._looked_at = self.confirmed, passed, time.monotonic()
        if passed != before:
            self.on_progress(self)

    @property
    def note(self) -> str:
        return CONTRADICTED if self.is_contradicted else ""

    def fields(self) -> dict[str, Any]:
        rests_on = tuple(sorted(self.rests_on))
        return {"counterexample": self.counterexample, "rests_on": rests_on, "note": self.note}

    def attempt(
        self, rung: int, steps: Sequence[Step], budget: Budget, forecast: Forecast | None = None
    ) -> Verdict:
        rivals = np.flatnonzero(self.cleared < rung)
        if not len(rivals):
            return "unsat"
        task = Task(self.question(rivals, self.size(self.proved), self.size(rung)), budget)
        result = run_chain(task, steps)
        task.memory.clear()  # what stages keep there refers back to the task, and may be large
        if forecast and result.verdict in ("unsat", "unknown"):
            centre = task.problem.region(np.zeros(1, int)).middle
            forecast.note(rung, task.graph.evaluate(centre)[-1][0, rivals], task.margins)
        self.cleared[np.delete(rivals, task.open)] = rung
        self.rests_on |= task.rests_on
        self.found(result.witness)
        if time.monotonic() > self._looked_at + LOOK_SECONDS:
            self.confirm()
        return result.verdict

    def attack(self, reach: float, steps: Sequence[Step], budget: Budget) -> None:
        """Bisect on where the attack succeeds."""
        safe, size, rivals = 0.0, reach, np.arange(self.rivals)
        while not budget.expired():
            self.found(run_chain(Task(self.question(rivals, 0, size), budget), steps).witness)
            if self.failing > size:
                safe = size
            close_enough = max(self.precision, _ATTACK_GAP * self.failing)
            if safe == reach or self.failing - safe < close_enough:
                return
            size = (safe + self.failing) / 2

    def admitted(self, steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
        """The steps that suit the question, and the first domain among them, if there is one."""
        task = Task(self.question(np.arange(self.rivals), 0, self.size(1)), Budget())
        steps = [step for step in steps if step.admits(task)]
        return steps, [step for step in steps if isinstance(step.stage, DomainStage)][:1]

    def begin(self, steps: Sequence[Step], budget: Budget) -> None:
        """Try the cheapest proof of all, so that something stands however soon time runs out."""
        start = time.monotonic()
        _, first = self.admitted(steps)
        if first:
            self.attempt(1, [replace(first[0], limits=Limits())], budget, self._forecast)
        self._first_seconds = time.monotonic() - start
        self.confirm()

    def prove(self, top: int, steps: Sequence[Step], budget: Budget) -> None:
        """Bisect with the chain's first domain, which is quick, and climb on with all of it.

        A bisection proves nothing until it has come down, so a slow domain climbs too.
        """
        steps, first = self.admitted(steps)
        is_slow = _BISECTION_COST * self._first_seconds > budget.remaining()
        if is_slow:
            self._grow(top, first, budget)
        elif first:
            self._bisect(top, first, budget)
        self.confirm()
        if is_slow or len(steps) > len(first):
            self._climb(top, steps, budget)
            self.confirm()

    def _bisect(self, top: int, steps: Sequence[Step], budget: Budget) -> None:
        low, high = -1, top + 1
        while high - low > 1 and not budget.expired():
            middle, share = (low + high) // 2, budget.within(budget.remaining() / 2)
            if middle < self.ceiling(top) and self.attempt(middle, steps, share) == "unsat":
                low = middle
            else:
                high = middle

    def _grow(self, top: int, steps: Sequence[Step], budget: Budget) -> None:
        """Go where the margins so far point, until little is left to gain."""
        failed = self.ceiling(top)
        while self.proved and not budget.expired():
            rung = min(
                self._forecast.rung() or 4 * self.proved, failed - 1 - (failed - self.proved) // 8
            )
            if rung <= self.proved + self.proved // _FIRST_STRIDE:
                return
            if self.attempt(rung, steps, budget, self._forecast) != "unsat":
                failed = rung
            failed = min(failed, self.ceiling(top))

    def _climb(self, top: int, steps: Sequence[Step], budget: Budget) -> None:
        """A search's time grows steeply with the size, and one that times out proves nothing.

        So strides lengthen only while proofs come quickly, next to the time that is left.
        """
        stride, too_slow = max(1, self.proved // _FIRST_STRIDE), top + 1
        while self.proved + 1 < self.ceiling(top) and not budget.expired():
            room = min(self.ceiling(top), too_slow) - self.proved
            step, start = max(1, min(stride, room // 2)), time.monotonic()
            seconds = max(budget.remaining() / min(step, 2), _SEARCH_COST * self._first_seconds)
            rung, share = self.proved + step, budget.within(seconds)
            verdict = self.attempt(rung, steps, share)
            if verdict == "unsat":
                affordable = budget.remaining() / (time.monotonic() - start + 1e-9)
                stride = _next_stride(step, affordable)
            elif verdict == "timed-out":
                too_slow = rung
            else:
                top = rung - 1


def _next_stride(step: int, affordable_proofs: float) -> int:
    if affordable_proofs > _EASY:
        return 2 * step
    return step if affordable_proofs > _FAIR else step // 2
