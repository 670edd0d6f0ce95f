"""Checking a domain's bounds and forms on random networks."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from polypath.bounds import Batch, Box, Domain, Estimate, Interval, checked_bound, propagate
from polypath.graph import RELU, Activation, Convolution, Function, Graph, Linear
from polypath.graph.activations.product import PRODUCT
from polypath.machine.numerics import numerics
from polypath.model.tensor import Builder, Tensor, concatenate

_SAMPLES = 300  # executions in each box, in float64
_rational = np.vectorize(lambda number: Fraction(float(number)), otypes=[object])


def random_graph(
    random: np.random.Generator, functions: Sequence[Function] = (RELU,), rounding: bool = False
) -> Graph:
    """A small network with dense, convolutional, residual and pooling layers.

    With `rounding` its nodes carry the errors of a float32 model.
    """
    builder = Builder(int(random.integers(1, 7)), rounding)
    builder.arithmetic = np.dtype(np.float32) if rounding else None
    x = builder.tensor(0)

    def dense(size: int) -> Tensor:
        return (
            x.dot(random.normal(size=(x.size, size)) / np.sqrt(x.size))
            + random.normal(size=size) / 3
        )

    for _ in range(random.integers(1, 5)):
        kind, function = random.integers(4), functions[int(random.integers(len(functions)))]
        z = dense(8)
        if kind == 1:
            images = np.arange(8).reshape(4, 2), np.arange(6).reshape(3, 2)
            z = z.transform(Convolution.over(random.normal(size=(2, 2, 2)), [1], *images, (6, 8)))
        h = z * z[::-1] if function.arity == 2 else z.apply(function)
        if kind == 2:
            h = h + dense(8)
        if kind == 3:
            h = concatenate([h.reshape(4, 2).max(1), x[:2] * -2.0], 0)
        x = h
    return builder.graph(dense(3))


def check_domain(
    domain: Domain, functions: Sequence[Function] = (RELU,), graphs: int = 30, seed: int = 0
) -> None:
    """Raise AssertionError if an execution escapes the domain's bounds or linear forms.

    The networks are random, with activations drawn from `functions`. Boxes range from points to
    wide ones, alone and in batches, with and without bounds known beforehand. One execution in
    each batch is in rational arithmetic, which shows a missing rounding term. A domain with
    `single_precision` is checked in float32 too.
    """
    takes_float32 = getattr(domain, "single_precision", False)
    for number in range(graphs):
        random = np.random.default_rng([seed, number])
        graph, count = random_graph(random, functions, number % 3 == 2), int(random.choice([1, 4]))
        # Float32 numbers, so that a point is still a point in that type.
        centre = random.normal(size=(count, graph.inputs)).astype(np.float32).astype(float)
        radius = random.random(centre.shape) * random.choice([0, 0, 0.01, 0.3, 1], (count, 1))
        ends = Interval(centre - radius, centre + radius)
        wanted = np.tile(random.permutation(graph.outputs)[:2], (count, 1))
        steps = random.uniform(-1.5, 1.5, (_SAMPLES, *centre.shape)).clip(-1, 1)  # many on faces
        points = np.clip(centre + steps * radius, *ends)
        narrowest = int(radius.sum(1).argmin())
        exact = _exact_values(graph, points[0, narrowest], random)
        for dtype in (np.float64, np.float32) if takes_float32 else (np.float64,):
            typed = graph if dtype is np.float64 else graph.float32
            with numerics():
                region = Box(*ends.outwards(dtype))
                known = propagate(typed, region, {}).bounds if number % 2 else {}
                estimate = checked_bound(domain, typed, Batch(region, wanted, known))
                where = f"on graph {number} of seed {seed}, in {np.dtype(dtype)}"
                _check_samples(estimate, graph.evaluate(points), wanted, where)
                _check_exactly(estimate, exact, narrowest, wanted[narrowest], graph.output, where)


def _check_samples(
    estimate: Estimate, values: list[np.ndarray], wanted: np.ndarray, where: str
) -> None:
    """`values` has each node's (samples, batch, neurons)."""
    for node, (lower, upper) in estimate.bounds.items():
        _assert_below(lower, values[node], f"a lower bound of node {node} is too high {where}")
        _assert_below(values[node], upper, f"an upper bound of node {node} is too low {where}")
    if estimate.forms:
        forms = np.einsum("frbi,sbi->fsbr", estimate.forms.coefficients, values[0])
        forms += estimate.forms.constant.swapaxes(1, 2)[:, None]
        outputs = np.take_along_axis(values[-1], wanted[None], 2)
        _assert_below(forms, outputs, f"a linear form is above its output {where}")


def _exact_values(graph: Graph, point: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    """The nodes before the first curve, in rationals. Each is as far off as it declares."""
    values = [_rational(point)]
    for node in graph.nodes[1:]:
        if isinstance(node, Linear):
            total, error = _rational(node.bias), _rational(node.error)
            for source, operator in node.terms:
                rows, columns, weights = operator.entries(np.arange(node.size))
                if len(rows):
                    products = _rational(weights) * values[source][columns]
                    np.add.at(total, rows, products)
                    np.add.at(error, rows, Fraction(node.drift) * np.abs(products))
            values.append(total + error * random.choice([-1, 1], node.size).astype(object))
        elif isinstance(node, Activation) and node.function in (RELU, PRODUCT):
            values.append(node.function.value(values[node.source]))
        else:
            break
    return values


def _check_exactly(
    estimate: Estimate,
    values: list[np.ndarray],
    row: int,
    wanted: np.ndarray,
    output: int,
    where: str,
) -> None:
    """`values` come from one point in the region `row`."""
    for node, (lower, upper) in estimate.bounds.items():
        if node < len(values):
            ends = zip(lower[row].tolist(), values[node], upper[row].tolist(), strict=True)
            if any(value < low or value > high for low, value, high in ends):
                raise AssertionError(f"a bound of node {node} lacks a rounding term {where}")
    if estimate.forms and output < len(values):
        coefficients, constant = (part[:, :, row] for part in estimate.forms)
        if np.isfinite(coefficients).all() and np.isfinite(constant).all():
            forms = _rational(coefficients) @ values[0] + _rational(constant)
            if (forms > values[output][wanted]).any():
                raise AssertionError(f"a linear form lacks a rounding term {where}")


def _assert_below(low: np.ndarray, high: np.ndarray, message: str) -> None:
    """The samples are computed in float64 too, so they get a few roundings' grace."""
    excess = low - high - 1e-14 * (1 + np.minimum(np.abs(low), np.abs(high)))
    if (excess > 0).any():
        raise AssertionError(f"{message}, by {np.nanmax(excess):.3g}")
