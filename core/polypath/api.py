"""Verification from Python."""

import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
from threadpoolctl import ThreadpoolController

from polypath.arrays import HOST, check_device, open_device
from polypath.binding import bind
from polypath.chain import VACUOUS, ChainSpec, Progress, Step, read_chain, run_chain
from polypath.compiler import compile_problem
from polypath.model.files import Model, read_model
from polypath.model.sources import ModelSource, as_model
from polypath.query_problem import QueryProblem
from polypath.registry import Registry
from polypath.resources import Budget, available_cores, available_memory
from polypath.result import Result
from polypath.task import Task
from polypath_specs import InputError, Property, Query, parse_query, read_query
from polypath_specs.files import FilePath

QuerySource = FilePath | Query | Property
Networks = ModelSource | Mapping[str, ModelSource]

Arithmetic = Literal["declared", "real"]

_ONLY_REAL = (
    "the property holds over the reals, but no proof covers the model's own rounding too; "
    "--arithmetic real accepts that"
)

installed_plugins = functools.cache(Registry)
_libraries = functools.cache(ThreadpoolController)


def verify(
    query: QuerySource,
    network: Networks,
    *,
    timeout: float | None = None,
    chain: ChainSpec = "default",
    arithmetic: Arithmetic = "declared",
    cores: int | None = None,
    memory: int | None = None,
    device: str = HOST,
    registry: Registry | None = None,
    progress: Progress | None = None,
) -> Result:
    """Decide whether some input satisfies the query, which describes the bad case.

    Args:
        query: A VNN-LIB file, a `Property`, or what `polypath_specs.parse_query` returned.
        network: An ONNX or `.nnet` file, an `onnx.ModelProto` or a `torch.nn.Module`, or one of
            these for each network name in the query.
        timeout: Seconds, counted from this call. None sets no limit.
        chain: A preset, a TOML file, a comma list, or a list of stage names and option tables.
        arithmetic: With "declared", a query that declares float32 gets a proof that covers the
            model's own rounding too. "real" reads every query over the real numbers.
        cores: How many to use. The default is all that this process may run on.
        memory: Bytes that searches plan with. The default is most of what is free.
        device: "cpu", or "cuda" for large work to run on a GPU, through PyTorch.
        registry: For plugins that are not installed: `Registry({"name": module})`.
        progress: Called with a stage's name and either a note or its final `StageReport`.

    Raises:
        InputError: A file, the chain or a plugin is at fault. Its text names the place.
    """
    start = time.monotonic()
    if timeout is not None and not timeout >= 0:
        raise InputError("timeout", f"expected a number of seconds, not {timeout}")
    if arithmetic not in get_args(Arithmetic):
        raise InputError("arithmetic", f"expected declared or real, not {arithmetic!r}")
    deadline = start + (math.inf if timeout is None else timeout)
    budget = replace(machine_budget(cores, memory, device), deadline=deadline)
    open_device(device)
    registry = registry or installed_plugins()
    steps = read_chain(chain, registry)
    try:
        with numerics():
            parsed, models = load_models(query, network)
            rounding = arithmetic == "declared" and _declares_floats(parsed)
            compile_ = functools.partial(_compile, parsed, models, registry)
            result = replace(
                _decide(compile_, rounding, steps, budget, progress), query_version=parsed.version
            )
    except MemoryError:
        result = Result("unknown", reason="ran out of memory in reading the query and its models")
    return replace(result, seconds=time.monotonic() - start)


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


def load_problem(
    query: QuerySource,
    network: Networks,
    registry: Registry | None = None,
    arithmetic: Arithmetic = "declared",
) -> QueryProblem:
    """Read and compile, for those who run stages or domains themselves."""
    parsed, models = load_models(query, network)
    with numerics():
        rounding = arithmetic == "declared" and _declares_floats(parsed)
        return _compile(parsed, models, registry or installed_plugins(), rounding)


def machine_budget(cores: int | None, memory: int | None = None, device: str = HOST) -> Budget:
    check_device(device)
    if cores is not None and cores < 1:
        raise InputError("cores", f"expected 1 or more, not {cores}")
    return Budget(math.inf, cores or available_cores(), memory or available_memory(), device)


def load_models(query: QuerySource, network: Networks) -> tuple[Query, dict[str | None, Model]]:
    """The query, and each network's model by its name."""
    if isinstance(query, Property):
        parsed, known = parse_query(str(query), "property"), [[(1, *query.x.texts.shape)]]
    else:
        parsed, known = query if isinstance(query, Query) else read_query(query), []
    sources: Mapping[Any, ModelSource] = (
        network if isinstance(network, Mapping) else {None: network}
    )
    read, models = functools.cache(read_model), {}
    for name, source in sources.items():
        own = next((n for n in parsed.networks if n.name == name), parsed.networks[0])
        shapes = [declaration.shape for declaration in own.declared("input")]
        if parsed.version == "1.0":
            shapes = [(1, math.prod(shape)) for shape in shapes]
        if isinstance(source, str | os.PathLike):
            source = read(os.fspath(source))
        models[name] = as_model(source, [*known, shapes])
    return parsed, models


def _declares_floats(query: Query) -> bool:
    return any(declaration.element_type.startswith("float") for declaration in query.declarations)


def _compile(
    query: Query, models: Mapping[str | None, Model], registry: Registry, rounding: bool
) -> QueryProblem:
    query = query.typed() if rounding else query
    return compile_problem(query, bind(query, models), registry.lowerings, rounding)


@contextmanager
def numerics() -> Iterator[None]:
    """The conditions that the walkers are written for.

    NaN and infinity only ever weaken a bound, so they need no warning. Work is spread over the
    cores in larger pieces than BLAS would cut, so each piece gets one thread.
    """
    # Once glibc has freed one large block, it stops unmapping smaller ones after each use.
    with suppress(MemoryError):
        np.empty(30 << 20, np.uint8)
    with np.errstate(all="ignore"), _libraries().limit(limits=1, user_api="blas"):
        yield
