"""Verification from Python."""

import functools
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import get_args

import numpy as np
from threadpoolctl import ThreadpoolController

from polypath.arrays import HOST, check_device, open_device
from polypath.chain import ChainSpec, Progress, read_chain
from polypath.decision import Arithmetic, compile_query, decide
from polypath.loading import Networks, QuerySource, load_models
from polypath.query_problem import QueryProblem
from polypath.registry import Registry
from polypath.resources import Budget, available_cores, available_memory
from polypath.result import Result
from polypath_specs import InputError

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
            result = decide(parsed, models, registry, arithmetic, steps, budget, progress)
    except MemoryError:
        result = Result("unknown", reason="ran out of memory in reading the query and its models")
    return replace(result, seconds=time.monotonic() - start)


def load_problem(
    query: QuerySource,
    network: Networks,
    registry: Registry | None = None,
    arithmetic: Arithmetic = "declared",
) -> QueryProblem:
    """Read and compile, for those who run stages or domains themselves."""
    parsed, models = load_models(query, network)
    with numerics():
        return compile_query(parsed, models, registry or installed_plugins(), arithmetic)


def machine_budget(cores: int | None, memory: int | None = None, device: str = HOST) -> Budget:
    check_device(device)
    if cores is not None and cores < 1:
        raise InputError("cores", f"expected 1 or more, not {cores}")
    return Budget(math.inf, cores or available_cores(), memory or available_memory(), device)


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
