"""Chains of stages: reading them, and running one on a problem."""

import math
import os
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tomli

from polypath.engine.problem import Problem
from polypath.engine.result import Result, StageReport
from polypath.engine.task import Abandoned, Declined, DomainStage, Stage, Task
from polypath.kernels import is_out_of_memory
from polypath.machine.budget import Budget, OutOfTime
from polypath.options import configure, defaults, require
from polypath.plugin.registry import BUILT_IN, Entry, PluginError, Registry, origin_of
from polypath_specs import InputError, read_text
from polypath_specs.files import FilePath

# A preset, a TOML file, a comma list, or a list of names and tables as in a file.
ChainSpec = FilePath | Sequence["str | Mapping[str, Any] | Step"]
# Told a stage's name and a note on its progress, and then its report when it ends.
Progress = Callable[[str, str | StageReport], None]

VACUOUS = "vacuous: no input satisfies the query's own constraints"
_NOMINAL_SECONDS = 300.0  # what shares are taken of when there is no time limit


@dataclass(frozen=True)
class Limits:
    """The keys that any stage of a chain takes."""

    share: float = 1.0  # of the time that is left
    seconds: float = math.inf
    min_inputs: int = 0  # the stage is skipped unless the free inputs are within these
    max_inputs: float = math.inf
    max_boxes: float = math.inf  # or if the query has more input boxes than this
    if_jumps: bool = False  # or unless the graph has a step function, such as Sign

    def __post_init__(self) -> None:
        require(0 < self.share <= 1, "share must be above 0 and at most 1")
        require(self.seconds > 0, "seconds must be above 0")

    def admit(self, problem: Problem) -> bool:
        inputs, boxes = problem.free_inputs, len(problem.disjuncts.lower)
        functions = (node.function for node in problem.graph.activations.values())
        if self.if_jumps and not any(function.is_step for function in functions):
            return False
        return self.min_inputs <= inputs <= self.max_inputs and boxes <= self.max_boxes

    def allot(self, budget: Budget) -> Budget:
        remaining = budget.remaining()
        if math.isinf(remaining) and self.share < 1:
            remaining = _NOMINAL_SECONDS
        return budget.within(min(self.seconds, self.share * remaining))


@dataclass(frozen=True)
class Step:
    name: str
    plugin: str  # of the stage, or of a domain or rule that a built-in stage was given
    stage: Stage
    limits: Limits


def read_chain(spec: ChainSpec, registry: Registry) -> list[Step]:
    if not isinstance(spec, str | os.PathLike):
        return _steps(spec, "chain", registry)
    if isinstance(spec, os.PathLike) or spec.lower().endswith(".toml"):
        return _from_toml(read_text(spec), str(spec), registry)
    return _steps([name.strip() for name in spec.split(",") if name.strip()], "chain", registry)


def _from_toml(text: str, source: str, registry: Registry) -> list[Step]:
    try:
        document = tomli.loads(text)
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise InputError(source, str(error)) from None
    if document.keys() != {"stage"} or not isinstance(document["stage"], list):
        raise InputError(source, "a chain file holds [[stage]] tables and nothing else")
    return _steps(document["stage"], source, registry)


def _steps(items: Sequence[Any], source: str, registry: Registry) -> list[Step]:
    steps = []
    for number, item in enumerate(items, 1):
        if isinstance(item, Step):
            steps.append(item)
            continue
        options = dict(item) if isinstance(item, Mapping) else {"name": item}
        try:
            require(isinstance(name := options.pop("name", None), str), "it needs a name")
            kind, entry = registry.find(name, "stages", "domains", "presets")
            if kind == "presets":
                require(not options, "a preset takes no options")
                steps += _from_toml(entry.target, f"preset {name}", registry)
            else:
                steps.append(_step(name, kind, entry, options, registry))
        except InputError:
            raise
        except ValueError as error:
            raise InputError(source, f"stage {number}: {error}") from None
    if not steps:
        raise InputError(source, "there is no stage")
    return steps


def _step(name: str, kind: str, entry: Entry, options: dict[str, Any], registry: Registry) -> Step:
    limits = {key: options.pop(key) for key in defaults(Limits) if key in options}
    plugins = [entry.plugin]

    def make(part: str, choice: Any) -> Any:
        component = registry.make(part, choice)
        chosen = choice if isinstance(choice, str) else choice["name"]
        plugins.append(registry.find(chosen, part)[1].plugin)
        return component

    made = configure(entry.load(), options, make)
    method = "bound" if kind == "domains" else "run"
    if not callable(getattr(made, method, None)):
        raise PluginError(entry.plugin, f"{name!r} has no method {method}")
    stage = DomainStage(made) if kind == "domains" else made
    plugin = " or ".join(dict.fromkeys(p for p in plugins if p != BUILT_IN)) or BUILT_IN
    return Step(name, plugin, stage, configure(Limits, limits, registry.make))


def run_chain(task: Task, steps: Sequence[Step], progress: Progress | None = None) -> Result:
    problem, budget = task.problem, task.overall
    if task.decided:
        return Result("unsat", reason=VACUOUS)
    reports: list[StageReport] = []
    failures: list[str] = []
    tell = progress or (lambda name, news: None)
    for step in steps:
        if not step.limits.admit(problem):
            continue
        if budget.expired():
            break
        start, notes = time.monotonic(), [""]

        def report(note: str, name: str = step.name, notes: list[str] = notes) -> None:
            notes[0] = note
            tell(name, note)

        report("")
        task.budget, task.report = step.limits.allot(budget), report
        failure, trace = _run_step(step, task)
        failures += [failure] * bool(failure)
        seconds = time.monotonic() - start
        reports.append(StageReport(step.name, seconds, len(task.open), notes[0], failure, trace))
        tell(step.name, reports[-1])
        if task.witness:
            return Result("sat", task.witness, step.name, stages=tuple(reports))
        if task.abandoned and not len(task.open):
            break
        if task.decided:
            return Result(
                "unsat", (), step.name, tuple(sorted(task.rests_on)), stages=tuple(reports)
            )
    reason = "; ".join([*dict.fromkeys(failures), _why_open(task, budget)])
    return Result(
        "timed-out" if budget.expired() else "unknown", reason=reason, stages=tuple(reports)
    )


def _run_step(step: Step, task: Task) -> tuple[str, str]:
    """Any failure, and its traceback. A stage that fails has proved nothing."""
    before = task.snapshot()
    try:
        while len(task.open):
            try:
                step.stage.run(task)
                break
            except Abandoned:  # it starts again on the other disjuncts
                task.memory.clear()
    except OutOfTime:
        pass
    except Declined as reason:
        task.report(f"declined: {reason}")
    except InputError:
        raise
    except Exception as error:
        task.restore(before)
        cause = "ran out of memory" if is_out_of_memory(error) else f"failed: {error!r}"
        task.report(cause)
        place = f"at {origin_of(error)} (verify --json shows the traceback)"
        return f"stage {step.name} of plugin {step.plugin} {cause} {place}", traceback.format_exc()
    return "", ""


def _is_tied(task: Task) -> bool:
    """Whether a point has shown that an open disjunct all but holds."""
    for miss in task.misses:
        limit = task.problem.disjuncts.limit[miss.disjunct]
        size = 1 + np.abs(limit[np.isfinite(limit)]).max(initial=0)
        if miss.disjunct in task.open and miss.violation < 1e-4 * size:
            return True
    return False


def _why_open(task: Task, budget: Budget) -> str:
    problem = task.problem
    if task.abandoned and not len(task.open):
        return next(iter(task.abandoned.values()))
    left = f"{len(task.open):,} of {len(problem.disjuncts):,} disjuncts are still open"
    region = problem.region(np.unique(problem.disjuncts.box[task.open]))
    unbounded = np.flatnonzero(np.isinf(region.upper - region.lower).any(0))
    if len(unbounded):
        return f"{left}: {problem.name_of(unbounded[0])} is unbounded; bound it on both sides"
    if budget.expired():
        return f"{left}; try a longer --timeout"
    if task.stuck and _is_tied(task):
        return f"{left}: the property is within rounding error of failing; try a small margin"
    return f"{left} after the last stage; try --chain default, which goes on to a complete search"
