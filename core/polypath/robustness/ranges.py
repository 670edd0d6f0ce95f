"""Lower and upper bounds on every output, as a chain can prove them."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from polypath.api import machine_budget, numerics
from polypath.arrays import HOST, open_device
from polypath.binding import bind
from polypath.bounds import Box, propagate
from polypath.chain import ChainSpec, Step, run_chain
from polypath.compiler import compile_disjuncts
from polypath.data import Inputs
from polypath.graph import Graph
from polypath.loading import Networks, load_models
from polypath.problem import Problem
from polypath.resources import Budget
from polypath.result import Variable
from polypath.robustness.classifier import Case, signed_sums
from polypath.robustness.finding import Finding
from polypath.robustness.preparation import Models, Options, prepare, require
from polypath.robustness.radii import around, norm_name
from polypath.robustness.study import Measure, registry_of, steps_of, study
from polypath.task import DomainStage, Task
from polypath_specs import Disjuncts, InputError, normal_form
from polypath_specs.normal_form import Form, signed

_MAX_BOXES = 64  # more than these are bounded by their hull
_CLOSE = 1e-4  # of an output's range


@dataclass(frozen=True, kw_only=True)
class Ranges(Finding):
    chain: str
    norm: str | None = None
    epsilon: float | None = None
    outputs: Sequence[str] = ()
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None


def least_outputs(
    graph: Graph, region: Box, steps: Sequence[Step], budget: Budget
) -> tuple[np.ndarray, set[str]]:
    """Lower bounds for a graph whose outputs are some values and then their negations.

    Domains give them outright. Other stages only answer questions, so each bound is bisected
    between what is proved and what some point reaches, the widest gap first.
    """
    outputs, first = np.arange(graph.outputs), np.zeros(1, int)
    reached = graph.evaluate(region.middle)[-1][0]

    def reach(_: int, point: np.ndarray) -> tuple[Variable, ...] | None:
        inside = region.nearest(point[None])
        values = graph.evaluate(inside)[-1][0]
        np.fmin(reached, values, out=reached)
        return (Variable("input", "real", inside),) if values[side] <= limit else None

    def known() -> np.ndarray:
        return propagate(graph, region, task.known(first)).bounds[graph.output].lower[0]

    # Nothing refutes an infinite limit, so every domain gets its turn on every output.
    task = Task(Problem.any_below(graph, region, outputs, np.inf, reach), budget)
    steps = [step for step in steps if step.limits.admit(task.problem)]
    domains = [step for step in steps if isinstance(step.stage, DomainStage)]
    run_chain(task, domains)
    stated = task.known(first).get(graph.output)
    lower = known() if stated is None else stated.lower[0].copy()
    goals = np.full(len(outputs), np.inf if len(steps) > len(domains) else -np.inf)
    while not budget.expired():
        highest, half = np.fmin(goals, reached), len(outputs) // 2
        gaps = np.nan_to_num((highest - lower) / -(lower + np.roll(lower, half)), nan=0, posinf=0)
        if not gaps[side := int(gaps.argmax())] > _CLOSE:
            break
        limit, share = lower[side] / 2 + highest[side] / 2, 2 * (gaps > _CLOSE).sum()
        problem = Problem.any_below(graph, region, outputs[[side]], limit, reach)
        task = task.asking(problem, budget.within(budget.remaining() / share))
        verdict = run_chain(task, steps).verdict
        lower = np.fmax(lower, known())
        if verdict == "unsat":
            lower[side] = max(lower[side], limit)
        elif verdict != "sat":
            goals[side] = limit
    return lower, task.rests_on


def _fields(least: np.ndarray, rests_on: set[str]) -> dict[str, Any]:
    lower, negated = np.split(least, 2)
    return {"lower": lower, "upper": 0 - negated, "rests_on": tuple(sorted(rests_on))}


@dataclass(frozen=True)
class _Around(Measure):
    kind = Ranges
    classifies = False
    steps: list[Step]

    def __call__(self, case: Case, budget: Budget) -> dict[str, Any]:
        count = case.classifier.graph.outputs
        both = signed_sums(
            count, np.tile(np.arange(count), 2)[:, None], [[1]] * count + [[-1]] * count
        )
        region = around(case, self.settings["epsilon"], self.settings["norm"])
        found = least_outputs(case.classifier.graph.then(both), region, self.steps, budget)
        return _fields(*found) | {"outputs": [f"Y_{j}" for j in range(count)]}


def _chain_name(chain: ChainSpec) -> str:
    if isinstance(chain, str | os.PathLike):
        return str(chain)
    names = (item["name"] if isinstance(item, Mapping) else item for item in chain)
    return ",".join(name.name if isinstance(name, Step) else name for name in names)


def input_bounds(
    model: Models,
    inputs: Inputs,
    epsilon: float,
    *,
    norm: str | float = "inf",
    chain: ChainSpec = "multipath,slopes",
    timeout: float | None = 10,
    **options: Unpack[Options],
) -> list[Ranges]:
    """For each input, bounds on every output within `epsilon` of it."""
    require(0 <= epsilon < math.inf, "epsilon", "0 or more", epsilon)
    settings = {"chain": _chain_name(chain), "norm": norm_name(norm), "epsilon": float(epsilon)}
    measure = _Around(settings, steps_of(chain, options))
    return study(measure, prepare(model, inputs, options), options, timeout)


def query_bounds(
    query: Any,
    network: Networks,
    *,
    chain: ChainSpec = "multipath,slopes",
    timeout: float | None = 10,
    **options: Unpack[Options],
) -> Ranges:
    """Bounds on every output over a query's input boxes. Its other conditions are ignored."""
    require(timeout is None or timeout > 0, "timeout", "a positive number of seconds", timeout)
    steps, start = steps_of(chain, options), time.monotonic()
    parsed, models = load_models(query, network)
    boxes, _ = normal_form(parsed)
    if not len(boxes):
        raise InputError(parsed.source, "no input satisfies its constraints")
    lower, upper = boxes.lower, boxes.upper
    if len(lower) > _MAX_BOXES:
        lower, upper = lower.min(0, keepdims=True), upper.max(0, keepdims=True)
    spans = [np.r_[d.variables] for d in parsed.declarations if d.role == "output"]
    variables = np.concatenate(spans).tolist()
    forms: list[Form] = [signed(variable, sign) for sign in (1, -1) for variable in variables]
    rows = np.tile(np.arange(len(forms)), (len(lower), 1))
    asked = Disjuncts(lower, upper, np.arange(len(lower)), rows, rows + np.inf, rows < 0)
    budget = machine_budget(options.get("cores"), None, options.get("device", HOST))
    open_device(budget.device)
    budget = budget.within(timeout or math.inf)
    rules = registry_of(options).lowerings
    found = []
    with numerics():
        problem = compile_disjuncts(parsed, asked, forms, bind(parsed, models), rules)
        for box in range(len(lower)):
            share = budget.within(budget.remaining() / (len(lower) - box))
            found.append(
                least_outputs(problem.graph, problem.region(np.array([box])), steps, share)
            )
    least, trusted = zip(*found, strict=True)
    return Ranges(
        model=", ".join(dict.fromkeys(model.source for model in models.values())),
        index=0,
        input=parsed.source,
        chain=_chain_name(chain),
        outputs=[parsed.name_of(variable) for variable in variables],
        seconds=time.monotonic() - start,
        **_fields(np.min(least, 0), set().union(*trusted)),
    )
