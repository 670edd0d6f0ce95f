"""Verification from Python."""

import functools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import get_args

from polypath.compile.loading import Networks, QuerySource, load_models
from polypath.compile.query_problem import QueryProblem
from polypath.engine.chain import ChainSpec, Step, read_chain
from polypath.engine.result import Result
from polypath.engine.run import Progress
from polypath.kernels import HOST
from polypath.machine.budget import Budget, machine_budget
from polypath.machine.jobs import Lost
from polypath.machine.news import listening
from polypath.machine.numerics import numerics
from polypath.model.files import Model
from polypath.model.nnet import NnetUnits
from polypath.plugin.registry import Registry, installed_plugins
from polypath.verification.decision import Arithmetic, compile_query, decide
from polypath.verification.record import Record, Reporter, call_on_models
from polypath_specs import InputError, Query


def verify(
    query: QuerySource,
    network: Networks,
    *,
    timeout: float | None = None,
    chain: ChainSpec = "default",
    arithmetic: Arithmetic = "declared",
    nnet_units: NnetUnits | None = None,
    cores: int | None = None,
    memory: int | None = None,
    device: str = HOST,
    registry: Registry | None = None,
    progress: Progress | Record | None = None,
) -> Result:
    """Decide whether some input satisfies the query, which describes the bad case.

    Args:
        query: A VNN-LIB file, a `Property`, or what `polypath_specs.parse_query` returned.
        network: An ONNX or `.nnet` file, an `onnx.ModelProto` or a `torch.nn.Module`, or one of
            these for each network name in the query.
        timeout: Seconds, counted from this call, which returns within a second of them. None sets
            no limit.
        chain: A preset, a TOML file, a comma list, or a list of stage names and option tables.
        arithmetic: With "declared", a query that declares float32 gets a proof that covers the
            model's own rounding too. "real" reads every query over the real numbers.
        nnet_units: For a `.nnet` file whose header normalises. With "raw" the header is applied.
        cores: How many to use. The default is all that this process may run on.
        memory: Bytes that the work may take. The default is most of what is free.
        device: "cpu", or "cuda" for large work to run on a GPU, through PyTorch.
        registry: For plugins that are not installed: `Registry({"name": module})`. They run in
            this process, where the time limit is only checked between pieces of work.
        progress: Called with a stage's name and either a note or its final `StageReport`.

    Raises:
        InputError: A file, the chain or a plugin is at fault. Its text names the place.
    """
    record = progress if isinstance(progress, Record) else Record(progress)
    start = time.monotonic()
    if timeout is not None and not timeout >= 0:
        raise InputError("timeout", f"expected a number of seconds, not {timeout}")
    if arithmetic not in get_args(Arithmetic):
        raise InputError("arithmetic", f"expected declared or real, not {arithmetic!r}")
    deadline = start + (math.inf if timeout is None else timeout)
    budget = replace(machine_budget(cores, memory, device), deadline=deadline)
    reporter = Reporter(every_note=record.progress is not None)
    here = has_own_plugins(registry, chain)
    steps = read_chain(chain, registry or installed_plugins())
    work = functools.partial(_decide, steps, registry, arithmetic, budget, reporter)
    try:
        with listening(record.hear):
            result = call_on_models(work, query, network, nnet_units, budget, here)
    except MemoryError:
        return record.cut_short("unknown", "ran out of memory in reading the query and its models")
    if isinstance(result, Lost):
        return record.after_loss(result)
    return replace(result, seconds=time.monotonic() - record.start)


def _decide(
    steps: list[Step],
    registry: Registry | None,
    arithmetic: Arithmetic,
    budget: Budget,
    progress: Progress,
    query: Query,
    models: Mapping[str | None, Model],
) -> Result:
    registry = registry or installed_plugins()
    with numerics():
        return decide(query, models, registry, arithmetic, steps, budget, progress)


def has_own_plugins(registry: Registry | None, chain: ChainSpec = ()) -> bool:
    """Such code may be local, and its author expects to see its side effects and to debug it."""
    has_steps = isinstance(chain, Sequence) and any(isinstance(item, Step) for item in chain)
    return registry is not None or has_steps


def load_problem(
    query: QuerySource,
    network: Networks,
    registry: Registry | None = None,
    arithmetic: Arithmetic = "declared",
    nnet_units: NnetUnits | None = None,
) -> QueryProblem:
    """Read and compile, for those who run stages or domains themselves."""
    parsed, models = load_models(query, network, nnet_units)
    with numerics():
        return compile_query(parsed, models, registry or installed_plugins(), arithmetic)
