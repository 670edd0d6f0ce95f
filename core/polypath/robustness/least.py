"""Lower bounds on all the outputs of a graph over one region, as a chain can prove them.

The graph's outputs are some values and then their negations, so this bounds both their ends.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from polypath.bounds import Box, propagate
from polypath.engine.chain import Step
from polypath.engine.domain_stage import DomainStage
from polypath.engine.problem import Problem
from polypath.engine.result import Variable
from polypath.engine.run import run_chain
from polypath.engine.task import Task
from polypath.graph import Graph
from polypath.machine.budget import Budget
from polypath.robustness.measure import TIMED_OUT, Fields, joined
from polypath.robustness.second_look import CONTRADICTED, Observed

_CLOSE = 1e-4  # as a share of an output's range: a bound this near to a value is left alone
_ONLY_BOX = np.zeros(1, int)


class Least(NamedTuple):
    lower: np.ndarray  # (outputs,)
    rests_on: frozenset[str] = frozenset()
    note: str = ""  # why they may be looser than the chain can prove

    def widened_to(self, observed: Observed) -> "Least":
        seen = observed.below(self.lower)
        if np.isposinf(seen).all():
            return self
        note = joined([self.note, f"{CONTRADICTED}: widened to what onnxruntime gave"])
        return Least(np.minimum(self.lower, seen), self.rests_on, note)

    def fields(self) -> Fields:
        lower, negated = np.split(self.lower, 2)
        rests_on = tuple(sorted(self.rests_on))
        return {"lower": lower, "upper": 0 - negated, "rests_on": rests_on, "note": self.note}


def by_intervals(graph: Graph, region: Box) -> Least:
    """The cheap first pass, which stands if nothing better is finished."""
    return Least(propagate(graph, region, {}).bounds[graph.output].lower[0])


def least_outputs(
    graph: Graph,
    region: Box,
    cheap: Least,
    steps: Sequence[Step],
    budget: Budget,
    keep: Callable[[Least], None],
) -> Least:
    """What the chain proves. If it is cut short, that is no looser than `cheap`.

    Domains give bounds outright. Other stages only answer questions, so they are asked many.
    """
    search = _Tightening(graph, region, cheap, budget, keep)
    steps = [step for step in steps if step.admits(search.task)]
    domains = [step for step in steps if isinstance(step.stage, DomainStage)]
    for domain in domains:
        search.run_domain(domain)
    if len(steps) > len(domains):
        search.bisect(steps)
    if budget.expired():
        search.notes.append(TIMED_OUT)
    if search.notes:
        return search.so_far()._replace(note=joined(search.notes))
    return Least(search.lower, frozenset(search.task.rests_on))


class _Tightening:
    """Each output's least value lies between what is proved and what some point has reached."""

    def __init__(
        self, graph: Graph, region: Box, cheap: Least, budget: Budget, keep: Callable[[Least], None]
    ) -> None:
        self.graph, self.region, self.cheap = graph, region, cheap
        self.budget, self.keep = budget, keep
        self.lower = cheap.lower.copy()
        self.reached = graph.evaluate(region.middle)[-1][0]
        self.notes: list[str] = []
        # Nothing refutes an infinite limit, so every domain gets its turn on every output.
        self.task = Task(self._question(np.arange(graph.outputs), np.inf), budget)

    def _question(self, outputs: np.ndarray, limit: float) -> Problem:
        """Does any of these outputs get down to the limit?"""

        def judge(disjunct: int, point: np.ndarray) -> tuple[Variable, ...] | None:
            inside = self.region.nearest(point[None])
            values = self.graph.evaluate(inside)[-1][0]
            np.fmin(self.reached, values, out=self.reached)
            is_low = values[outputs[disjunct]] <= limit
            return (Variable("input", "real", inside),) if is_low else None

        return Problem.any_below(self.graph, self.region, outputs, limit, judge)

    def so_far(self) -> Least:
        return Least(np.fmax(self.lower, self.cheap.lower), frozenset(self.task.rests_on))

    def run_domain(self, domain: Step) -> None:
        stages = run_chain(self.task, [domain]).stages
        self.notes += [stage.failure for stage in stages if stage.failure]
        if stated := self.task.known(_ONLY_BOX).get(self.graph.output):
            self.lower = stated.lower[0].copy()
            self.keep(self.so_far())

    def bisect(self, steps: Sequence[Step]) -> None:
        """Halve the widest gap, again and again."""
        too_hard = np.full(self.graph.outputs, np.inf)  # limits that got no answer
        while not self.budget.expired():
            highest = np.fmin(too_hard, self.reached)
            ranges = -(self.lower + np.roll(self.lower, self.graph.outputs // 2))
            gaps = np.nan_to_num((highest - self.lower) / ranges, nan=0, posinf=0)
            output = int(gaps.argmax())
            if not gaps[output] > _CLOSE:
                return
            limit = self.lower[output] / 2 + highest[output] / 2
            seconds = self.budget.remaining() / (2 * (gaps > _CLOSE).sum())
            question = self._question(np.array([output]), limit)
            self.task = self.task.asking(question, self.budget.within(seconds))
            verdict = run_chain(self.task, steps).verdict
            known = propagate(self.graph, self.region, self.task.known(_ONLY_BOX)).bounds
            self.lower = np.fmax(self.lower, known[self.graph.output].lower[0])
            if verdict == "unsat":
                self.lower[output] = max(self.lower[output], limit)
            elif verdict != "sat":
                too_hard[output] = limit
            if verdict == "timed-out":
                self.notes.append(TIMED_OUT)
            self.keep(self.so_far())
