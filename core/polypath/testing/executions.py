"""Random networks, and comparing bounds with their executions in floats and in rationals."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from polypath.bounds import Estimate
from polypath.graph import RELU, Activation, Convolution, Function, Graph, Linear
from polypath.graph.activations.product import PRODUCT
from polypath.model.tensor import Builder, Tensor, concatenate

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


def check_samples(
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


def exact_values(graph: Graph, point: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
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


def check_exactly(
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
