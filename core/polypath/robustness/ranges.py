"""Lower and upper bounds on every output, as a chain can prove them."""

import functools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Unpack

import numpy as np

from polypath.api import has_own_plugins
from polypath.bounds import Box, propagate
from polypath.compile.binding import bind
from polypath.compile.compiler import compile_disjuncts
from polypath.compile.loading import Networks, QuerySource
from polypath.data import Inputs
from polypath.engine.chain import ChainSpec, Step, run_chain
from polypath.engine.problem import Problem
from polypath.engine.result import Variable
from polypath.engine.task import DomainStage, Task
from polypath.graph import Graph
from polypath.kernels import HOST
from polypath.machine.budget import Budget, machine_budget
from polypath.machine.news import listening, tell
from polypath.machine.numerics import numerics
from polypath.model.files import Model
from polypath.plugin.registry import Registry, installed_plugins
from polypath.robustness.classifier import Case, signed_sums
from polypath.robustness.finding import Finding
from polypath.robustness.measure import (
    OUT_OF_MEMORY,
    TIMED_OUT,
    Fields,
    Keep,
    Measure,
    note_on,
    steps_of,
)
from polypath.robustness.measuring import measure_all
from polypath.robustness.preparation import Models, Options, prepare, require
from polypath.robustness.radii import around, norm_name
from polypath.verification.record import call_on_models
from polypath_specs import Disjuncts, InputError, Query, normal_form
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


class Least(NamedTuple):
    """Lower bounds for a graph whose outputs are some values and then their negations."""

    lower: np.ndarray
    rests_on: frozenset[str] = frozenset()
    note: str = ""  # why they may be looser than the chain can prove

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

    Domains give bounds outright. Other stages only answer questions, so each bound is bisected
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

    def so_far() -> Least:
        return Least(np.fmax(lower, cheap.lower), frozenset(task.rests_on))

    # Nothing refutes an infinite limit, so every domain gets its turn on every output.
    task = Task(Problem.any_below(graph, region, outputs, np.inf, reach), budget)
    steps = [step for step in steps if step.limits.admit(task.problem)]
    domains = [step for step in steps if isinstance(step.stage, DomainStage)]
    lower, notes = cheap.lower.copy(), []
    for domain in domains:
        notes += [stage.failure for stage in run_chain(task, [domain]).stages if stage.failure]
        if stated := task.known(first).get(graph.output):
            lower = stated.lower[0].copy()
            keep(so_far())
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
        notes += [TIMED_OUT] * (verdict == "timed-out")
        lower = np.fmax(lower, known())
        if verdict == "unsat":
            lower[side] = max(lower[side], limit)
        elif verdict != "sat":
            goals[side] = limit
        keep(so_far())
    if notes := notes + [TIMED_OUT] * budget.expired():
        return so_far()._replace(note="; ".join(dict.fromkeys(notes)))
    return Least(lower, frozenset(task.rests_on))


@dataclass(frozen=True)
class _Around(Measure):
    kind = Ranges
    classifies = False
    steps: list[Step]

    def __call__(self, case: Case, budget: Budget, keep: Keep) -> Fields:
        count = case.classifier.graph.outputs
        both = signed_sums(
            count, np.tile(np.arange(count), 2)[:, None], [[1]] * count + [[-1]] * count
        )
        region = around(case, self.settings["epsilon"], self.settings["norm"])
        keep({"outputs": [f"Y_{j}" for j in range(count)]})
        graph = case.classifier.graph.then(both)
        keep((cheap := by_intervals(graph, region)).fields())
        least = least_outputs(graph, region, cheap, self.steps, budget, lambda x: keep(x.fields()))
        return least.fields()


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
    start = time.monotonic()
    require(0 <= epsilon < math.inf, "epsilon", "0 or more", epsilon)
    settings = {"chain": _chain_name(chain), "norm": norm_name(norm), "epsilon": float(epsilon)}
    measure = _Around(settings, steps_of(chain, options))
    return measure_all(measure, prepare(model, inputs, options), options, timeout, start)


def query_bounds(
    query: QuerySource,
    network: Networks,
    *,
    chain: ChainSpec = "multipath,slopes",
    timeout: float | None = 10,
    **options: Unpack[Options],
) -> Ranges:
    """Bounds on every output over a query's input boxes. Its other conditions are ignored."""
    require(timeout is None or timeout > 0, "timeout", "a positive number of seconds", timeout)
    start, registry = time.monotonic(), options.get("registry")
    budget = machine_budget(options.get("cores"), None, options.get("device", HOST))
    budget = budget.within(timeout or math.inf)
    work = functools.partial(_bound_query, steps_of(chain, options), registry, budget)
    # Until they are read, the query and the models go by what the caller gave.
    found: Fields = {"model": _given_name(network), "input": _given_name(query)}

    def hear(news: object) -> None:
        if isinstance(news, dict):
            found.update(news)

    units, here = options.get("nnet_units"), has_own_plugins(registry, chain)
    try:
        with listening(hear):
            if lost := call_on_models(work, query, network, units, budget, here):
                found["note"] = note_on(lost)
    except MemoryError:
        found["note"] = OUT_OF_MEMORY
    return Ranges(index=0, chain=_chain_name(chain), seconds=time.monotonic() - start, **found)


def _given_name(given: object) -> str:
    if isinstance(given, Mapping):
        return ", ".join(map(_given_name, given.values()))
    return str(given) if isinstance(given, str | os.PathLike) else type(given).__name__


def _bound_query(
    steps: list[Step],
    registry: Registry | None,
    budget: Budget,
    parsed: Query,
    models: Mapping[str | None, Model],
) -> None:
    """Tell the fields of the finding, as they improve."""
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
    names = ", ".join(dict.fromkeys(model.source for model in models.values()))
    outputs = [parsed.name_of(variable) for variable in variables]
    tell({"model": names, "input": parsed.source, "outputs": outputs})
    rules = (registry or installed_plugins()).lowerings
    with numerics():
        problem = compile_disjuncts(parsed, asked, forms, bind(parsed, models), rules)
        regions = [problem.region(np.array([box])) for box in range(len(lower))]
        _bound_regions(problem.graph, regions, steps, budget)


def _bound_regions(graph: Graph, regions: list[Box], steps: list[Step], budget: Budget) -> None:
    """A bound needs every region, so all get the cheap pass before any gets more."""
    found = [by_intervals(graph, region) for region in regions]

    def keep(box: int, least: Least) -> None:
        found[box] = least
        lowers, trusted, notes = zip(*found, strict=True)
        note = "; ".join(filter(None, dict.fromkeys(notes)))
        tell(Least(np.min(lowers, 0), frozenset().union(*trusted), note).fields())

    keep(0, found[0])
    for box, region in enumerate(regions):
        share = budget.within(budget.remaining() / (len(regions) - box))
        keep_own = functools.partial(keep, box)
        keep_own(least_outputs(graph, region, found[box], steps, share, keep_own))
