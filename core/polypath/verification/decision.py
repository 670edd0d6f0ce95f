"""From a query and its models to a verdict, within this process."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from polypath.compile.binding import bind
from polypath.compile.compiler import compile_problem
from polypath.compile.query_problem import QueryProblem
from polypath.engine.account import VACUOUS
from polypath.engine.chain import Step
from polypath.engine.result import Result
from polypath.engine.run import Progress, run_chain
from polypath.engine.task import Task
from polypath.machine.budget import Budget
from polypath.machine.news import tell
from polypath.model.files import Model
from polypath.plugin.registry import Registry
from polypath.verification.second_look import second_look
from polypath_specs import Query, in_declared_types

Arithmetic = Literal["declared", "real"]

RUNTIME = "onnxruntime"  # what has decided, if a proof over the reals was overruled

_BY_ROUNDING = "the property holds over the reals, and fails through the model's own rounding"
_DISPUTED = (
    "the property holds over the reals, but fails at a point once the query's own numbers and sums "
    "are rounded, as VNN-COMP's checker does; try a small margin"
)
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
    """Run the chain, and then find out whether its answer stands, and needs a word of warning."""
    problem = compile_query(query, models, registry, arithmetic)
    is_typed = problem.replay.query.is_typed
    spare = min(1.0, 0.1 * budget.remaining()) if is_typed else 0  # to try over the reals
    task = Task(problem, replace(budget, deadline=budget.deadline - spare))
    result = replace(run_chain(task, steps, progress, tell), query_version=query.version)
    if result.verdict == "unsat":
        return _checked_proof(result, problem, task, steps)
    is_tied = result.verdict == "unknown" and bool(task.stuck)
    if is_tied and (witness := second_look(problem, task.misses, budget).witness):
        last = result.stages[-1].name
        return Result("sat", witness, last, stages=result.stages, query_version=query.version)
    if is_typed and result.verdict != "sat":
        over_reals = Task(compile_query(query, models, registry, "real"), budget.within(10))
        if run_chain(over_reals, steps).verdict == "unsat":
            return replace(result, verdict="unknown", reason=_ONLY_REAL)
    return result


def compile_query(
    query: Query, models: Mapping[str | None, Model], registry: Registry, arithmetic: Arithmetic
) -> QueryProblem:
    if arithmetic == "declared" and any(tensor.is_float for tensor in query.declarations):
        query = in_declared_types(query)
    return compile_problem(query, bind(query, models), registry.lowerings, query.is_typed)


def _checked_proof(result: Result, problem: QueryProblem, task: Task, steps: list[Step]) -> Result:
    query, budget = problem.replay.query, task.overall
    look = second_look(problem, task.misses, budget)
    if look.witness:
        overruled = replace(result, decided_by=RUNTIME, rests_on=(), reason=_BY_ROUNDING)
        return replace(overruled, verdict="sat", witness=look.witness)
    if look.is_disputed:
        return replace(result, verdict="unknown", decided_by=None, rests_on=(), reason=_DISPUTED)
    floats = sorted({tensor.element_type for tensor in query.declarations if tensor.is_float})
    result = replace(result, arithmetic=", ".join(floats) if query.is_typed else "real")
    if result.stages and (region := problem.on_inputs_alone()):
        briefly = budget.within(min(0.3, budget.remaining() / 2))
        if run_chain(Task(region, briefly), steps).verdict == "unsat":
            return replace(result, reason=VACUOUS)
    if not query.is_typed and look.rounding > look.margin > 0:
        sizes = f"{look.rounding:.2g}, against a margin of {look.margin:.2g}"
        warning = f"it holds over the reals, but the model's own rounding reaches {sizes}"
        return replace(result, reason=warning)
    return result
