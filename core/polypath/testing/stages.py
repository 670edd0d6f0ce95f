"""Checking a stage on random problems in which some disjuncts are known to hold."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from polypath.bounds import Estimate
from polypath.engine.chain import read_chain
from polypath.graph import RELU, Function, Graph
from polypath.machine.numerics import numerics
from polypath.plugin.registry import Registry, installed_plugins
from polypath.task import Budget, Declined, Disjuncts, OutOfTime, Problem, Stage, Task
from polypath.testing.executions import check_exactly, check_samples, exact_values, random_graph

# On a point, and on a box so narrow that the network is linear, bounds are tight but for rounding.
_RADII = (0, 1, 1e-4, 0.3, 0, 0.05, 1)
_SAMPLES = 200  # points in each box, among which the lowest output is sought
_CURVE_GRACE = 1e-9  # relative; behind a curve, a value is only known from float64
_FIRST_TURN = 0.05  # of the time, so that a search is cut short once and has to resume


@dataclass(frozen=True)
class _Case:
    """A box, and a point in it at which one output is as low as was found."""

    lower: np.ndarray  # (inputs,)
    upper: np.ndarray
    output: int
    samples: list[np.ndarray]  # each node's values (samples, 1, neurons)
    exact: list[np.ndarray]  # each node's values (neurons,) at the point, up to the first curve
    attained: list[Fraction]  # for each output, a number that it does not exceed at the point


def check_stage(
    stage: Stage | str | Mapping[str, Any],
    registry: Registry | None = None,
    functions: Sequence[Function] = (RELU,),
    problems: int = 40,
    seconds: float = 0.05,
    seed: int = 0,
) -> int:
    """Raise AssertionError if the stage closes a disjunct that holds, or learns a false bound.

    `stage` is an object with `run`, or a name or table as in a chain. It has two turns on each
    problem, of `seconds` in all. The limits of the disjuncts that hold lie on, or one step of
    float64 above, what a point attains in rational arithmetic. No point is ever confirmed, as a
    counterexample would end the stage before it could go wrong.

    Other disjuncts have lower limits. Returns how many of those were closed: if none was, the
    check has said nothing about the stage's proofs.
    """
    if isinstance(stage, str | Mapping):
        stages = [step.stage for step in read_chain([stage], registry or installed_plugins())]
    else:
        stages = [stage]
    closed = 0
    for number in range(problems):
        random = np.random.default_rng([seed, number])
        graph = random_graph(random, functions, rounding=number % 5 == 4)
        radius, where = _RADII[number % len(_RADII)], f"in problem {number} of seed {seed}"
        with numerics():
            cases = [_case(graph, radius, random) for _ in range(random.choice([1, 1, 3]))]
            disjuncts, holds = _disjuncts(cases, random)
            task = Task(Problem(graph, disjuncts, lambda disjunct, point: None), Budget())
            for turn in (_FIRST_TURN * seconds, (1 - _FIRST_TURN) * seconds):
                for each in stages:
                    _take_turn(each, task, turn)
            _check_learnt(task, cases, where)
        if wrong := np.setdiff1d(np.flatnonzero(holds), task.open).tolist():
            raise AssertionError(
                f"disjunct {wrong[0]} holds, but was closed {where}, on a box of radius {radius}"
            )
        closed += len(disjuncts) - len(task.open)
    return closed


def _take_turn(stage: Stage, task: Task, seconds: float) -> None:
    if not task.decided:
        task.budget = task.overall.within(seconds)
        with contextlib.suppress(Declined, OutOfTime):
            stage.run(task)


def _case(graph: Graph, radius: float, random: np.random.Generator) -> _Case:
    centre = random.normal(size=graph.inputs)
    reach = radius * random.uniform(0.2, 1, graph.inputs)
    # Float32 numbers, so that a point is still a point in that type.
    lower, upper = np.array([centre - reach, centre + reach], np.float32).astype(float)
    output = int(random.integers(graph.outputs))
    steps = random.uniform(-1.5, 1.5, (_SAMPLES, graph.inputs))  # many end on faces
    points = np.clip(centre + steps * reach, lower, upper)
    # Where the network is linear, the gradient leads to the very lowest corner.
    rows = np.tile(np.eye(graph.outputs)[output], (_SAMPLES, 1))
    slopes = graph.gradient(graph.evaluate(points), rows)
    points = np.vstack([points, np.where(slopes > 0, lower, upper)])
    values = graph.evaluate(points)
    lowest = int(np.nanargmin(values[-1][:, output]))
    exact = exact_values(graph, points[lowest], random)
    if len(exact) == len(graph.nodes):
        attained = list(exact[-1])
    else:
        outputs = values[-1][lowest]
        attained = list(map(Fraction, outputs + _CURVE_GRACE * (1 + np.abs(outputs))))
    return _Case(lower, upper, output, [value[:, None] for value in values], exact, attained)


def _least_limit(value: Fraction, is_strict: bool) -> float:
    """The lowest float64 that a row can have as its limit, and still hold at this value."""
    limit = float(value)
    holds = value < limit if is_strict else value <= limit
    return limit if holds else math.nextafter(limit, math.inf)


def _disjuncts(cases: Sequence[_Case], random: np.random.Generator) -> tuple[Disjuncts, np.ndarray]:
    """For each box, one that holds at its point and one with a lower limit; and which hold."""
    form = np.zeros((len(cases), 2), int)
    limit = np.full(form.shape, np.inf)  # a row with this limit is padding
    strict = np.zeros(form.shape, bool)
    for box, case in enumerate(cases):
        outputs = [case.output, (case.output + 1) % len(case.attained)]
        for row, output in enumerate(outputs[: random.integers(1, 3)]):
            form[box, row], strict[box, row] = output, random.random() < 0.5
            limit[box, row] = _least_limit(case.attained[output], strict[box, row])
    lowered = limit - random.choice([0.01, 0.3, 10], (len(cases), 1))
    # In any order, so that a stage that mixes up their numbers is caught.
    order = random.permutation(2 * len(cases))
    boxes, holds = order % len(cases), order < len(cases)
    lower = np.array([case.lower for case in cases])
    upper = np.array([case.upper for case in cases])
    limits = np.vstack([limit, lowered])[order]
    return Disjuncts(lower, upper, boxes, form[boxes], limits, strict[boxes]), holds


def _check_learnt(task: Task, cases: Sequence[_Case], where: str) -> None:
    wanted = np.zeros((1, 0), int)  # there are no linear forms to check
    for box, case in enumerate(cases):
        learnt, place = Estimate(task.known(np.array([box]))), f"on box {box} {where}"
        check_samples(learnt, case.samples, wanted, place)
        check_exactly(learnt, case.exact, 0, wanted[0], task.graph.output, place)
