"""Lower and upper bounds on every output, as a chain can prove them."""

import functools
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np

from polypath.api import has_own_plugins
from polypath.bounds import Box
from polypath.compile.binding import bind
from polypath.compile.compiler import compile_disjuncts
from polypath.compile.loading import Networks, QuerySource
from polypath.data import Inputs
from polypath.engine.chain import ChainSpec, Step
from polypath.graph import Graph
from polypath.kernels import HOST
from polypath.machine.budget import Budget, machine_budget
from polypath.machine.news import listening, tell
from polypath.machine.numerics import numerics
from polypath.model.files import Model
from polypath.plugin.registry import Registry, installed_plugins
from polypath.robustness.classifier import Case, signed_sums
from polypath.robustness.finding import Finding
from polypath.robustness.least import Least, by_intervals, least_outputs
from polypath.robustness.measure import (
    OUT_OF_MEMORY,
    Fields,
    Keep,
    Measure,
    joined,
    note_on,
    steps_of,
)
from polypath.robustness.measuring import measure_all
from polypath.robustness.preparation import Clock, Models, Options, load, require
from polypath.robustness.radii import around, norm_name
from polypath.robustness.second_look import Observed, likeliest_points
from polypath.verification.record import call_on_models
from polypath_specs import Disjuncts, InputError, Query, normal_form
from polypath_specs.normal_form import Form, signed

_MAX_BOXES = 64  # more than these are bounded by their hull


@dataclass(frozen=True, kw_only=True)
class Ranges(Finding):
    chain: str
    norm: str | None = None
    epsilon: float | None = None
    outputs: Sequence[str] = ()
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None

    @property
    def is_reached(self) -> bool:
        return self.lower is not None


@dataclass(frozen=True)
class _Around(Measure):
    kind = Ranges
    classifies = False
    steps: list[Step]

    def __call__(self, case: Case, budget: Budget, keep: Keep) -> Fields:
        count = case.classifier.graph.outputs
        keep({"outputs": [f"Y_{j}" for j in range(count)]})
        columns, signs = np.tile(np.arange(count), 2), np.repeat([1, -1], count)
        graph = case.classifier.graph.then(signed_sums(count, columns[:, None], signs[:, None]))
        region = around(case, self.settings["epsilon"], self.settings["norm"])
        points = [case.stepped(point - case.point) for point in likeliest_points(graph, region)]
        observed = _both_signs(np.array([case.classifier.run(point) for point in points], float))

        def keep_least(least: Least) -> None:
            keep(least.widened_to(observed).fields())

        cheap = by_intervals(graph, region)
        keep_least(cheap)
        least = least_outputs(graph, region, cheap, self.steps, budget, keep_least)
        return least.widened_to(observed).fields()


def _both_signs(outputs: np.ndarray) -> Observed:
    return Observed(np.hstack([outputs, -outputs]))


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
    chain: ChainSpec = "tight",
    timeout: float | None = 10,
    **options: Unpack[Options],
) -> list[Ranges]:
    """For each input, bounds on every output within `epsilon` of it."""
    clock = Clock.starting(timeout, options)
    require(0 <= epsilon < math.inf, "epsilon", "0 or more", epsilon)
    settings = {"chain": _chain_name(chain), "norm": norm_name(norm), "epsilon": float(epsilon)}
    measure = _Around(settings, steps_of(chain, options))
    return measure_all(measure, load(model, inputs, options, clock), options, clock)


def query_bounds(
    query: QuerySource,
    network: Networks,
    *,
    chain: ChainSpec = "tight",
    timeout: float | None = 10,
    **options: Unpack[Options],
) -> Ranges:
    """Bounds on every output over a query's input boxes. Its other conditions are ignored."""
    clock, registry = Clock.starting(timeout, options), options.get("registry")
    budget = machine_budget(options.get("cores"), None, options.get("device", HOST))
    budget = replace(budget, deadline=clock.start + clock.seconds)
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
    seconds = time.monotonic() - clock.start
    return Ranges(index=0, chain=_chain_name(chain), seconds=seconds, **found)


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
        seen = [np.empty((0, len(variables)))]
        for box, region in enumerate(regions):
            points = likeliest_points(problem.graph, region)
            if len(points):
                values = problem.replay.values(np.full(len(points), box), points, "inside")
                seen.append(values[:, variables])
        graph = problem.graph
        del problem  # with it goes onnxruntime's copy of the model
        _bound_regions(graph, regions, _both_signs(np.vstack(seen)), steps, budget)


def _bound_regions(
    graph: Graph, regions: list[Box], observed: Observed, steps: list[Step], budget: Budget
) -> None:
    """A bound needs every region, so all get the cheap pass before any gets more."""
    found = [by_intervals(graph, region) for region in regions]

    def keep(box: int, least: Least) -> None:
        found[box] = least
        lowers, trusted, notes = zip(*found, strict=True)
        overall = Least(np.min(lowers, 0), frozenset().union(*trusted), joined(notes))
        tell(overall.widened_to(observed).fields())

    keep(0, found[0])
    for box, region in enumerate(regions):
        share = budget.within(budget.remaining() / (len(regions) - box))
        keep_for_box = functools.partial(keep, box)
        keep_for_box(least_outputs(graph, region, found[box], steps, share, keep_for_box))
