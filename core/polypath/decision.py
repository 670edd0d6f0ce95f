"""From a query and its models to a verdict, within this process."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

from polypath.binding import bind
from polypath.chain import VACUOUS, Progress, Step, run_chain
from polypath.compiler import compile_problem
from polypath.model.files import Model
from polypath.query_problem import QueryProblem
from polypath.registry import Registry
from polypath.resources import Budget
from polypath.result import Result
from polypath.task import Task
from polypath_specs import Query

Arithmetic = Literal["declared", "real"]

_ONLY_REAL = (
    "the property holds over the reals, but no proof covers the model's own rounding too; "
    "--arithmetic real accepts that"
)


def decide(
    query: Query,
    models: Mapping[str | None, Model],
    registry: Registry,
    arithmetic: Arithmetic,
    steps: list[Step],
    budget: Budget,
    progress: Progress | None,
) -> Result:
    rounding = arithmetic == "declared" and _declares_floats(query)
    compile_ = functools.partial(_compile, query, models, registry)
    result = _decide(compile_, rounding, steps, budget, progress)
    return replace(result, query_version=query.version)


def compile_query(
    query: Query, models: Mapping[str | None, Model], registry: Registry, arithmetic: Arithmetic
) -> QueryProblem:
    return _compile(query, models, registry, arithmetic == "declared" and _declares_floats(query))


def _decide(
    compile_: Callable[[bool], QueryProblem],
    rounding: bool,
    steps: list[Step],
    budget: Budget,
    progress: Progress | None,
) -> Result:
    """Run the chain, and then find out whether the answer needs a word of explanation."""
    spare = min(1.0, 0.1 * budget.remaining()) if rounding else 0
    problem = compile_(rounding)
    task = Task(problem, replace(budget, deadline=budget.deadline - spare))
    result = run_chain(task, steps, progress)
    if result.verdict == "unsat" and result.stages and (region := problem.on_inputs_alone()):
        look = run_chain(Task(region, budget.within(min(0.3, budget.remaining() / 2))), steps)
        return replace(result, reason=VACUOUS) if look.verdict == "unsat" else result
    undecided = rounding and result.verdict not in ("sat", "unsat")
    if undecided and run_chain(Task(compile_(False), budget.within(10)), steps).verdict == "unsat":
        return replace(result, verdict="unknown", reason=_ONLY_REAL)
    return result


def _declares_floats(query: Query) -> bool:
    return any(declaration.element_type.startswith("float") for declaration in query.declarations)


def _compile(
    query: Query, models: Mapping[str | None, Model], registry: Registry, rounding: bool
) -> QueryProblem:
    query = query.typed() if rounding else query
    return compile_problem(query, bind(query, models), registry.lowerings, rounding)
