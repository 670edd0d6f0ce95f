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

from polypath.binding import bind
from polypath.chain import VACUOUS, ChainSpec, Progress, Step, read_chain, run_chain
from polypath.compiler import compile_problem
from polypath.model.files import Model, read_model
from polypath.problem import Problem
from polypath.registry import Registry
from polypath.resources import Budget, available_cores, available_memory
from polypath.result import Result
from polypath_specs import InputError, Query, read_query
from polypath_specs.files import FilePath

Networks = FilePath | Mapping[str, FilePath]

Arithmetic = Literal["declared", "real"]

_ONLY_REAL = (
    "the property holds over the reals, but no proof covers the model's own rounding too; "
    "--arithmetic real accepts that"
)

installed_plugins = functools.cache(Registry)
_libraries = functools.cache(ThreadpoolController)


def verify(
    query: FilePath | Query,
    network: Networks,
    *,
    timeout: float | None = None,
    chain: ChainSpec = "default",
    arithmetic: Arithmetic = "declared",
    cores: int | None = None,
    memory: int | None = None,
    registry: Registry | None = None,
    progress: Progress | None = None,
) -> Result:
    """Decide whether some input satisfies the query, which describes the bad case.

    Args:
        query: A VNN-LIB file, perhaps gzipped, or what `polypath_specs.parse_query` returned.
        network: An ONNX or `.nnet` file, or one for each network name in the query.
        timeout: Seconds, counted from this call. None sets no limit.
        chain: A preset, a TOML file, a comma list, or a list of stage names and option tables.
        arithmetic: With "declared", a query that declares float32 gets a proof that covers the
            model's own rounding too. "real" reads every query over the real numbers.
        cores: How many to use. The default is all that this process may run on.
        memory: Bytes that searches plan with. The default is most of what is free.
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
    if cores is not None and cores < 1:
        raise InputError("cores", f"expected 1 or more, not {cores}")
    budget = Budget(
        start + (math.inf if timeout is None else timeout),
        cores or available_cores(),
        memory or available_memory(),
    )
    registry = registry or installed_plugins()
    steps = read_chain(chain, registry)
    try:
        with numerics():
            parsed, models = _read(query, network)
            rounding = arithmetic == "declared" and _declares_floats(parsed)
            compile_ = functools.partial(_compile, parsed, models, registry)
            result = replace(
                _decide(compile_, rounding, steps, budget, progress), query_version=parsed.version
            )
    except MemoryError:
        result = Result("unknown", reason="ran out of memory in reading the query and its models")
    return replace(result, seconds=time.monotonic() - start)


def _decide(
    compile_: Callable[[bool], Problem],
    rounding: bool,
    steps: list[Step],
    budget: Budget,
    progress: Progress | None,
) -> Result:
    """Run the chain, and then find out whether the answer needs a word of explanation."""
    spare = min(1.0, 0.1 * budget.remaining()) if rounding else 0
    problem = compile_(rounding)
    result = run_chain(problem, steps, replace(budget, deadline=budget.deadline - spare), progress)
    if result.verdict == "unsat" and result.stages and (region := problem.on_inputs_alone()):
        look = run_chain(region, steps, budget.within(min(0.3, budget.remaining() / 2)))
        return replace(result, reason=VACUOUS) if look.verdict == "unsat" else result
    undecided = rounding and result.verdict not in ("sat", "unsat")
    if undecided and run_chain(compile_(False), steps, budget.within(10)).verdict == "unsat":
        return replace(result, verdict="unknown", reason=_ONLY_REAL)
    return result


def load_problem(
    query: FilePath | Query,
    network: Networks,
    registry: Registry | None = None,
    arithmetic: Arithmetic = "declared",
) -> Problem:
    """Read and compile, for those who run stages or domains themselves."""
    parsed, models = _read(query, network)
    with numerics():
        rounding = arithmetic == "declared" and _declares_floats(parsed)
        return _compile(parsed, models, registry or installed_plugins(), rounding)


def _read(query: FilePath | Query, network: Networks) -> tuple[Query, dict[str | None, Model]]:
    parsed = query if isinstance(query, Query) else read_query(query)
    paths: Mapping[Any, FilePath] = network if isinstance(network, Mapping) else {None: network}
    read = functools.cache(read_model)
    return parsed, {name: read(os.fspath(path)) for name, path in paths.items()}


def _declares_floats(query: Query) -> bool:
    return any(declaration.element_type.startswith("float") for declaration in query.declarations)


def _compile(
    query: Query, models: Mapping[str | None, Model], registry: Registry, rounding: bool
) -> Problem:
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
