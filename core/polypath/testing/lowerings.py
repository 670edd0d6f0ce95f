"""Checking the graph of an ONNX model, and its bounds, against onnxruntime."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from polypath.bounds import Box, Interval, linear_bounds, propagate
from polypath.graph import Graph
from polypath.machine.numerics import numerics
from polypath.model.files import Model, checked_model
from polypath.model.lowering import Lowering, lower
from polypath.model.runtime import Runtime
from polypath.model.schema import proto
from polypath.model.tensor import Builder, concatenate
from polypath.plugin.registry import Registry, installed_plugins

# Inputs are drawn from centre +- spread: ordinary, positive, tiny, wide, huge and cancelling ones.
_RANGES = ((0, 2), (1.5, 1), (0, 1e-4), (0, 30), (0, 1e4), (0, 1e18), (1000, 1), (-1000, 1))
_RADII = (1e-3, 0.5)  # of the boxes around those inputs, relative to the spread
_RUNS = 4  # in each box
_ROWS = 32  # outputs that are also substituted back

Around = tuple[Sequence[np.ndarray], float]  # a box's centre, as an array an input, and its radius


def check_lowering(
    network: "proto.ModelProto",
    registry: Registry | None = None,
    inputs: Sequence[Sequence[np.ndarray]] = (),
    seed: int = 0,
) -> None:
    """Raise AssertionError if onnxruntime escapes the bounds on a small model.

    The runtime has its default optimisations. Where it gives NaN or an infinity, there must be no
    bound at all. `inputs` are points to try besides seeded ones, each an array for every input.
    """
    rules = (registry or installed_plugins()).lowerings
    model, random = checked_model("the model", network), np.random.default_rng(seed)
    boxes = [*((point, 0.0) for point in inputs), *_seeded_boxes(model, random)]
    check_boxes(model, rules, boxes, random)


def check_boxes(
    model: Model,
    rules: Mapping[str, Lowering],
    boxes: Sequence[Around],
    random: np.random.Generator,
) -> None:
    runtime = Runtime(model, [port.name for port in model.outputs])
    with numerics():
        real, shapes = graph_of(model, rules, rounding=False)
        rounded, _ = graph_of(model, rules, rounding=True)
        for centre, radius in boxes:
            runs = [_moved(model, centre, radius, random) for _ in range(_RUNS if radius else 1)]
            results = [runtime(run) for run in runs]
            if shapes != (given := [value.shape for value in results[0]]):
                raise AssertionError(f"the outputs have the shapes {shapes}, and not {given}")
            points, expected = (np.array(list(map(flat, part))) for part in (runs, results))
            if not np.isfinite(points).all():  # too large for the inputs' type
                continue
            box = Box(points.min(0, keepdims=True), points.max(0, keepdims=True))
            where = f"for inputs from {points.min():.9g} to {points.max():.9g}"
            ours = real.evaluate(points)[-1]
            for bounds in bounds_of(rounded, box):
                _assert_holds(bounds, expected, f"onnxruntime's value {where}")
                if not radius:  # a point's bounds are as wide as the model's rounding error
                    _assert_holds(bounds, ours, f"our value {where}", ours=True)
            for bounds in bounds_of(real, box) if radius else ():
                _assert_holds(bounds, ours, f"our value over the reals {where}", ours=True)


def graph_of(
    model: Model, rules: Mapping[str, Lowering], rounding: bool
) -> tuple[Graph, list[tuple[int, ...]]]:
    """From all inputs side by side to all outputs side by side, and the outputs' shapes."""
    shapes = _input_shapes(model)
    edges = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes)])
    builder = Builder(int(edges[-1]), rounding)
    inputs = [
        builder.tensor(0)[edges[k] : edges[k + 1]].reshape(shape) for k, shape in enumerate(shapes)
    ]
    outputs = lower(model, inputs, [port.name for port in model.outputs], rules)
    joined = concatenate([output.reshape(-1) for output in outputs], 0)
    return builder.graph(joined), [output.shape for output in outputs]


def flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=float)


def bounds_of(graph: Graph, box: Box) -> Iterator[Interval]:
    """Bounds (1, outputs) by intervals, and by linear forms forwards and backwards."""
    yield propagate(graph, box, {}).bounds[graph.output]
    relaxed = propagate(graph, box, {}, symbols=min(graph.inputs, 4))
    below, above = relaxed.bounds[graph.output].map(np.copy)
    wanted = np.arange(min(graph.outputs, _ROWS))
    backwards = box.minimum(*linear_bounds(relaxed, wanted[None], ["area"]))[0, :, 0]
    below[0, wanted] = np.fmax(below[0, wanted], backwards)
    yield Interval(below, above)


def _input_shapes(model: Model) -> list[tuple[int, ...]]:
    return [tuple(size or 1 for size in port.shape or ()) for port in model.inputs]


def _seeded_boxes(model: Model, random: np.random.Generator) -> Iterator[Around]:
    for middle, spread in _RANGES:
        values = [middle + spread * random.uniform(-1, 1, shape) for shape in _input_shapes(model)]
        yield values, 0.0
        if spread > 1:  # on jumps, kinks and ties
            yield [np.round(2 * value) / 2 for value in values], 0.0
        if not middle:
            yield values, spread * random.choice(_RADII)


def _moved(
    model: Model, centre: Sequence[np.ndarray], radius: float, random: np.random.Generator
) -> list[np.ndarray]:
    """A point of the box, in the inputs' types."""
    return [
        np.asarray(value + radius * random.choice([-1, -0.3, 0, 1], np.shape(value))).astype(
            port.dtype
        )
        for value, port in zip(centre, model.inputs, strict=True)
    ]


def _assert_holds(bounds: Interval, values: np.ndarray, what: str, ours: bool = False) -> None:
    """`values` is (points, outputs). Ours are rounded, and may be NaN through overflow."""
    lower, upper = (np.broadcast_to(end, values.shape) for end in bounds)
    grace = 1e-13 * np.abs(values) if ours else 0
    outside = (values + grace < lower) | (values - grace > upper)
    if not ours:
        outside |= np.isnan(values) & (np.isfinite(lower) | np.isfinite(upper))
    if outside.any():
        cell = tuple(np.argwhere(outside)[0])
        raise AssertionError(
            f"{what} is {values[cell]:.17g} at output {cell[1]}, "
            f"outside the bounds {lower[cell]:.17g} and {upper[cell]:.17g}"
        )
