"""Bounds against exact arithmetic, on inputs where the rounding error decides."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from oracle import rational
from polypath import rounding
from polypath.bounds import Batch, Box, Interval, Relaxed, condense, linear_bounds, propagate
from polypath.graph import RELU, Activation, Dense, Graph, Input, Linear
from polypath.machine.budget import Budget
from polypath.machine.numerics import numerics
from polypath.model.tensor import Builder
from polypath_plugins.domains.paths import IntervalDomain, MultiPath, Symbolic
from polypath_plugins.domains.slopes import Slopes


def cancelling(seed):
    """A graph whose sums lose most of their digits, a point, and the exact outputs there."""
    random = np.random.default_rng(seed)
    point = random.normal(size=(1, 4))
    nodes, value = [Input(4)], rational(point[0])
    for depth in range(3):
        matrix = random.normal(size=(4, 4)) * 1e6
        bias = random.uniform(1, 2, 4) - matrix @ value.astype(float) * (depth == 0)
        if depth:  # the products cancel among themselves
            matrix[:, -1] -= matrix @ value.astype(float) / float(value[-1])
        nodes.append(Linear(((len(nodes) - 1, Dense(matrix)),), bias, np.zeros(4)))
        value = rational(matrix) @ value + rational(bias)
        if depth < 2:
            nodes.append(Activation(len(nodes) - 1, RELU, 4))
            value = np.maximum(value, 0)
    return Graph(nodes), point, value


@pytest.mark.parametrize(
    "domain", [IntervalDomain(), Symbolic(), MultiPath(), MultiPath(screen=True), Slopes()]
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_domains_hold_the_exact_value(domain, dtype):
    for seed in range(20):
        graph, point, exact = cancelling(seed)
        region = Box(rounding.cast_down(point, dtype), rounding.cast_up(point, dtype))
        with numerics():
            own = graph if dtype == np.float64 else graph.float32
            lower, upper = domain.bound(own, Batch(region, np.arange(4)[None])).bounds[graph.output]
        assert all(
            low <= value <= high
            for low, value, high in zip(lower[0].tolist(), exact, upper[0].tolist(), strict=True)
        )


def test_forms_and_condensed_graphs_hold_the_exact_value():
    for seed in range(20):
        graph, point, exact = cancelling(seed)
        relaxed = propagate(graph, Box(point, point), {})
        coefficients, constant = linear_bounds(relaxed, np.arange(4)[None], ["area"])
        assert (
            rational(coefficients[0, :, 0]) @ rational(point[0]) + rational(constant[0, :, 0])
            <= exact
        ).all()
        small = condense(relaxed, np.arange(4), Budget())
        assert not small.graph.activations
        lower, upper = propagate(small.graph, small.region, {}).bounds[small.graph.output]
        assert (rational(lower[0]) <= exact).all() and (exact <= rational(upper[0])).all()


def test_box_minimum_and_clip_round_outwards():
    random = np.random.default_rng(0)
    for _ in range(200):
        lower = random.normal(size=(1, 5))
        box, form = Box(lower, lower + random.random((1, 5))), random.normal(size=(1, 1, 5))
        corner = np.where(form[0] > 0, box.lower, box.upper)[0]
        constant = -(form @ corner)
        least = rational(form[0, 0]) @ rational(corner) + Fraction(constant.item())
        assert box.minimum(form, constant).item() <= least
        clipped, reach = (
            box.clip(form, np.array([[0.01]])),
            Fraction(0.01) / abs(rational(form[0, 0])),
        )
        assert (
            rational(clipped.upper[0])
            >= np.minimum(rational(box.upper[0]), rational(lower[0]) + reach)
        ).all()
        assert (
            rational(clipped.lower[0])
            <= np.maximum(rational(lower[0]), rational(box.upper[0]) - reach)
        ).all()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_chord_clears_both_ends(dtype):
    lower, upper = (
        10 ** np.random.default_rng(0).uniform(-8, 8, (2, 1, 500)) * [[[-1]], [[1]]]
    ).astype(dtype)
    _, _, slope, offset = map(rational, RELU.relax(lower, upper).lines(np.zeros_like(lower)))
    assert (slope * rational(lower) + offset >= 0).all()
    assert (slope * rational(upper) + offset >= rational(upper)).all()


def test_folded_constants_carry_their_error():
    random = np.random.default_rng(0)
    for _ in range(50):
        shift, matrix, builder = random.normal(size=3) * 1e9, random.normal(size=(3, 1)), Builder(3)
        graph = builder.graph(((builder.tensor(0) + shift + 0.1 - shift) / 3.0).dot(matrix))
        exact = (rational(np.ones(3)) + Fraction(0.1)) / 3 @ rational(matrix)
        lower, upper = propagate(graph, Box(np.ones((1, 3)), np.ones((1, 3))), {}).bounds[
            graph.output
        ]
        assert lower.item() <= exact[0] <= upper.item()


def test_what_is_not_finite_proves_nothing():
    with numerics():
        assert rounding.down(np.array([np.nan, np.inf, -np.inf])).tolist() == [-np.inf] * 3
        graph, point, _ = cancelling(0)
        nan = Interval(*np.full((2, 1, 4), np.nan))
        relaxed = Relaxed.of(graph, Box(point, point), dict.fromkeys(graph.bounded, nan))
        assert np.isneginf(
            relaxed.region.minimum(*linear_bounds(relaxed, np.zeros((1, 1), int), [0]))
        ).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_coefficients_that_cancel_in_the_backward_walk(sign):
    """Three copies of x, weighted 1e17, 1 and -1e17 in every order. Mostly float64 loses the 1."""
    for weights in itertools.permutations([1e17, sign, -1e17]):
        copies = Linear(((0, Dense(np.ones((3, 1)))),), np.zeros(3), np.zeros(3))
        total = Linear(((2, Dense(np.array([weights]))),), np.zeros(1), np.zeros(1))
        graph = Graph([Input(1), copies, Activation(1, RELU, 3), total])
        relaxed = propagate(graph, Box(np.array([[1.0]]), np.array([[2.0]])), {})
        least = min(sign, 2 * sign)
        forms = linear_bounds(relaxed, np.zeros((1, 1), int), ["area"])
        assert relaxed.region.minimum(*forms).item() <= least
        small = condense(relaxed, np.zeros(1, int), Budget())
        assert not small.graph.activations
        assert (
            propagate(small.graph, small.region, {}).bounds[small.graph.output].lower.item()
            <= least
        )
