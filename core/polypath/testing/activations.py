"""Checking a curve's image, lines and derivative bounds, and its values against onnxruntime."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from polypath import rounding
from polypath.graph import Curve
from polypath.machine.numerics import numerics
from polypath.model.files import Model
from polypath.model.runtime import Runtime
from polypath.model.schema import value_info
from polypath.testing.lowerings import check_boxes
from polypath_specs import InputError

_INTERVALS = 300
_SAMPLES = 65  # spread over each interval, besides those at and around its knots
_WIDE = np.longdouble  # has 11 more bits than float64 on x86, and is float64 on some others
_OPSETS = range(13, 25)  # a runtime may have a kernel in some, and expand the operator in others


def check_activation(
    curve: Curve,
    operator: str | None = None,
    attributes: Mapping[str, Any] | None = None,
    exact: Callable[[np.ndarray], np.ndarray] | None = None,
    seed: int = 0,
) -> None:
    """Raise AssertionError if the curve escapes its image, its lines or its derivative's bounds.

    The intervals take in knots, several periods, huge values and arguments outside the domain. The
    oracle is `exact`, or else the curve's formula, on `np.longdouble`. With an ONNX `operator` and
    its `attributes`, onnxruntime must keep within the bounds too, in each float type that it has.
    """
    with numerics():
        for dtype in (np.float64, np.float32):
            lower, upper = _intervals(curve, dtype, np.random.default_rng(seed))
            z = _samples(curve, lower, upper)
            f = exact(z) if exact else _precisely(curve, z)
            _check_bounds(curve, lower, upper, z, f)
            if dtype == np.float64:
                _check_derivatives(curve, lower, upper, z, f)
    if operator is not None:
        _check_operator(curve, operator, attributes or {}, seed)


def _intervals(curve: Curve, dtype: Any, random: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Both ends, each (1, intervals)."""
    middles = random.normal(size=_INTERVALS) * 10 ** random.choice(
        [-3.0, 0, 0, 1, 2, 6, 12], _INTERVALS
    )
    widths = 10 ** random.uniform(-7, 2, _INTERVALS) * (random.random(_INTERVALS) > 0.1)
    marks = np.concatenate([curve.knots, [-2, -1, -0.5, 0, 0.5, 1, 2]])[:, None]
    before, after = np.reshape(np.meshgrid([0, 1e-9, 0.3, 0.9, 7], [0, 1e-9, 0.4, 0.9, 9]), (2, -1))
    lower = np.concatenate([middles - widths, (marks - before).ravel(), [-1e30, -1e30, 1]])
    upper = np.concatenate([middles + widths, (marks + after).ravel(), [1e30, -1, 1e30]])
    lower, upper = np.maximum([lower, upper], curve.least)
    return rounding.cast_up(lower[None], dtype), rounding.cast_up(upper[None], dtype)


def _samples(curve: Curve, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """(samples, intervals) float64 numbers in order, in the wider type."""
    lower, upper = lower[0].astype(float), upper[0].astype(float)
    knots = np.append(curve.knots, 0)[:, None] + np.zeros_like(lower)
    if curve.period:
        start = np.floor(lower / curve.period)
        knots = np.concatenate([knots + (start + k) * curve.period for k in range(3)])
    around = [knots + step * (1 + np.abs(knots)) for step in (-1e-4, -1e-12, 0, 1e-12, 1e-4)]
    z = np.concatenate([np.linspace(lower, upper, _SAMPLES), *around])
    return np.sort(np.clip(z, lower, upper), 0).astype(_WIDE)


def _precisely(curve: Curve, z: np.ndarray) -> np.ndarray:
    try:
        return curve.formula(z)
    except TypeError:  # SciPy's functions stop at float64
        return curve.formula(z.astype(float)).astype(_WIDE)


def _check_bounds(
    curve: Curve, lower: np.ndarray, upper: np.ndarray, z: np.ndarray, f: np.ndarray
) -> None:
    relaxation = curve.relax(lower, upper)
    slope, low, high = relaxation.band(lower, upper)
    pairs = {"image": curve.image(lower, upper), "band": (slope * z + low, slope * z + high)}
    for alpha in (0, 0.5, 1):
        lines = relaxation.lines(relaxation.least + alpha)
        pairs[f"lines at {alpha}"] = (lines[0] * z + lines[1], lines[2] * z + lines[3])
    for name, (below, above) in pairs.items():
        undefined = np.isnan(f) & (np.isfinite(below) | np.isfinite(above))
        _assert_none((f < below) | (f > above) | undefined, curve, name, lower, upper)


def _check_derivatives(
    curve: Curve, lower: np.ndarray, upper: np.ndarray, z: np.ndarray, f: np.ndarray
) -> None:
    """Every chord lies within the derivative's bounds. One across a jump is too steep for any."""
    least, most = curve.derivatives(lower, upper)
    rise, run = np.diff(f, axis=0), np.diff(z, axis=0)
    noise = (
        rounding.LIBRARY_ULPS
        * rounding.EPSILON
        * (np.abs(f[1:]) + curve.scale * (1 + np.abs(z[1:])))
    )
    wrong = (rise + noise < least * run) | (rise - noise > most * run)
    wrong |= np.isnan(f[1:]) & (np.isfinite(least) | np.isfinite(most))
    _assert_none(wrong & (run > 0), curve, "derivative's bounds", lower, upper)


def _assert_none(
    wrong: np.ndarray, curve: Curve, what: str, lower: np.ndarray, upper: np.ndarray
) -> None:
    if wrong.any():
        k = wrong.any(0).argmax()
        interval = f"[{lower[0, k]:.17g}, {upper[0, k]:.17g}] in {lower.dtype}"
        raise AssertionError(f"{curve.name} escapes its {what} on {interval}")


def _check_operator(curve: Curve, operator: str, attributes: Mapping[str, Any], seed: int) -> None:
    rules = {operator: lambda node, x: x.apply(curve)}
    sweep = np.linspace(-1, 1, 256)
    points = [sweep * size for size in (1e-4, 0.1, 4, 20, 80, 1e3, 1e6, 1e18)]
    points += [(sweep + 1.01) * size for size in (0.49, 40)]  # NaN anywhere voids all bounds
    points += [sweep * size + 1.01 + size for size in (1, 1e3)] + [np.round(sweep * 16) / 2]
    models = [
        _runnable(operator, attributes, np.dtype(dtype), sweep.shape, opsets)
        for dtype in (np.float16, np.float32, np.float64)
        for opsets in (_OPSETS, _OPSETS[::-1])
    ]
    if not any(models):
        raise AssertionError(f"onnxruntime cannot run {operator} with {dict(attributes)}")
    for model in {model.digest: model for model in models if model}.values():
        check_boxes(model, rules, [([point], 0.0) for point in points], np.random.default_rng(seed))


def _runnable(
    operator: str,
    attributes: Mapping[str, Any],
    dtype: np.dtype,
    shape: tuple[int, ...],
    opsets: range,
) -> Model | None:
    """A model of that one node, if the runtime has the operator in that type at one of these."""
    from onnx import helper

    node = helper.make_node(operator, ["x"], ["y"], **attributes)
    graph = helper.make_graph(
        [node], operator, [value_info("x", dtype, shape)], [value_info("y", dtype, shape)]
    )
    for opset in opsets:
        network = helper.make_model(
            graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)]
        )
        model = Model(operator, network)
        try:
            Runtime(model, ["y"])([np.ones(shape, dtype)])
        except InputError:
            continue
        return model
    return None
