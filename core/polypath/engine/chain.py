"""Chains of stages: reading them from names, tables and files."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tomli

from polypath.engine.domain_stage import DomainStage
from polypath.engine.problem import Problem
from polypath.engine.task import Stage, Task
from polypath.machine.budget import Budget
from polypath.options import configure, defaults, require
from polypath.plugin.registry import BUILT_IN, Entry, PluginError, Registry
from polypath_specs import InputError, read_text
from polypath_specs.files import FilePath

# A preset, a TOML file, a comma list, or a list of names and tables as in a file.
ChainSpec = FilePath | Sequence["str | Mapping[str, Any] | Step"]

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
    if_suited: bool = False  # or if the stage says that it does not suit the problem at all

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
    takes_turns: bool = False  # with its neighbours that do, as the scheduler decides

    def admits(self, task: Task) -> bool:
        if not self.limits.admit(task.problem):
            return False
        return not self.limits.if_suited or self.suitability(task) > 0

    def suitability(self, task: Task) -> float:
        return getattr(self.stage, "suitability", lambda task: 1.0)(task)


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
    lists = [document.get(key, []) for key in ("stage", "turns")]
    if document.keys() - {"stage", "turns"} or not all(isinstance(part, list) for part in lists):
        message = "a chain file holds [[stage]] tables, a list of turns, and nothing else"
        raise InputError(source, message)
    in_order, in_turns = lists
    return _steps([*in_order, {"turns": in_turns}] if in_turns else in_order, source, registry)


def _steps(items: Sequence[Any], source: str, registry: Registry) -> list[Step]:
    steps = []
    for number, item in enumerate(items, 1):
        try:
            steps += [item] if isinstance(item, Step) else _from_item(item, source, registry)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(source, f"stage {number}: {error}") from None
    if not steps:
        raise InputError(source, "there is no stage")
    return steps


def _from_item(item: Any, source: str, registry: Registry) -> list[Step]:
    """A name, a table of a name and options, or a table with a list of `turns`."""
    options = dict(item) if isinstance(item, Mapping) else {"name": item}
    if options.keys() == {"turns"}:
        require(isinstance(options["turns"], list | tuple), "turns takes a list of stages")
        steps = _steps(options["turns"], f"{source}: turns", registry)
        return [replace(step, takes_turns=True) for step in steps]
    require("turns" not in options, "the list of turns goes above the first [[stage]]")
    require(isinstance(name := options.pop("name", None), str), "it needs a name")
    kind, entry = registry.find(name, "stages", "domains", "presets")
    if kind != "presets":
        return [_step(name, kind, entry, options, registry)]
    require(not options, "a preset takes no options")
    return _from_toml(entry.target, f"preset {name}", registry)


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
