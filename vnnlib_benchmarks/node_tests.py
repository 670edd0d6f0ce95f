"""Runs the ONNX standard's own node tests, for every operator that polypath claims.

Each case is lowered twice: with only its first input varying, and with all float inputs varying.
A refusal is fine. A crash is not, nor are bounds that miss the expected output, unless onnxruntime
disputes that output too and they hold its own.

    python vnnlib_benchmarks/node_tests.py [--refusals]
"""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from polypath import InputError
from polypath.bounds import Box, Interval
from polypath.machine.numerics import numerics
from polypath.model.files import checked_model
from polypath.model.runtime import Runtime
from polypath.model.schema import DTYPES
from polypath.plugin.registry import installed_plugins
from polypath.testing.lowerings import bounds_of, flat, graph_of

MODES = ("first input", "all float inputs")


class Outcome(NamedTuple):
    case: str
    mode: str
    kind: str  # contains, unbounded, disputed, refused, misses or crashes
    detail: str = ""


def outcomes() -> Iterator[Outcome]:
    rules = installed_plugins().lowerings
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases: list[Any] = collect_testcases()
    for case in cases:
        operators = {node.op_type for node in case.model.graph.node} - {"Constant"}
        inputs, expected = (list(map(_array, part)) for part in case.data_sets[0])
        if not operators or not operators <= set(rules):
            continue
        if any(value is None for value in (*inputs, *expected)):  # sequences, and optional values
            continue
        floats = {k for k, value in enumerate(inputs) if value.dtype.kind == "f"}
        first = _tried(case, inputs, expected, {0})
        yield Outcome(case.name, MODES[0], *first)
        # Most cases have no second float input, and then both modes are the same run.
        every = _tried(case, inputs, expected, {0} | floats) if floats - {0} else first
        yield Outcome(case.name, MODES[1], *every)


def _tried(case: Any, inputs: list[Any], expected: list[Any], varying: set[int]) -> tuple[str, str]:
    try:
        with numerics():
            return _run(case, inputs, expected, varying)
    except InputError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashes", repr(error)


def _array(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None


def _run(case: Any, inputs: list[Any], expected: list[Any], varying: set[int]) -> tuple[str, str]:
    network = ModelProto.FromString(case.model.SerializeToString())
    for k, (info, value) in enumerate(zip(network.graph.input, inputs, strict=True)):
        if k not in varying:
            network.graph.initializer.append(numpy_helper.from_array(value, info.name))
    model = checked_model(case.name, network)
    if any(inputs[k].dtype not in DTYPES.values() or not inputs[k].size for k in varying):
        return "refused", "no query can declare an input of this type, or an empty one"
    point = flat([inputs[k] for k in sorted(varying)])[None]
    graph, shapes = graph_of(model, installed_plugins().lowerings, rounding=True)
    if shapes != [value.shape for value in expected]:
        return "misses", f"the shapes are {shapes}"
    bounds = list(bounds_of(graph, Box(point, point)))
    # The expected values are NumPy's, and come with the tolerance that the standard gives runtimes.
    wanted = flat(expected)
    tolerance = case.atol + case.rtol * np.abs(np.nan_to_num(wanted, posinf=0, neginf=0))
    if _hold(bounds, wanted, tolerance):
        bounded = all(np.isfinite(upper - lower).all() for lower, upper in bounds)
        return "contains" if bounded else "unbounded", ""
    runtime = Runtime(model, [port.name for port in model.outputs])
    if _hold(bounds, flat(runtime([inputs[k] for k in sorted(varying)])), 0.0):
        return "disputed", "the bounds hold onnxruntime's output, which is not the expected one"
    return "misses", "the bounds hold neither the expected output nor onnxruntime's"


def _hold(bounds: list[Interval], values: np.ndarray, tolerance: Any) -> bool:
    for lower, upper in bounds:
        outside = (values < lower - tolerance) | (values > upper + tolerance)
        if (outside | (np.isnan(values) & np.isfinite(upper - lower))).any():
            return False
    return True


def main() -> int:
    results = list(outcomes())
    shown = {"disputed", "misses", "crashes"} | (
        {"refused", "unbounded"} if "--refusals" in sys.argv else set()
    )
    for result in results:
        if result.kind in shown:
            print(f"{result.case} ({result.mode}) {result.kind}: {result.detail}")
    for mode in MODES:
        counts = Counter(result.kind for result in results if result.mode == mode)
        held = counts["contains"] + counts["unbounded"]
        loaded = held + counts["disputed"] + counts["misses"]
        print(
            f"{mode} varying: {counts.total()} run, {loaded} load, {held} contain "
            f"the expected output ({counts['unbounded']} of them unbounded), "
            f"{counts['crashes']} crash"
        )
    return any(result.kind in ("misses", "crashes") for result in results)


if __name__ == "__main__":
    sys.exit(main())
