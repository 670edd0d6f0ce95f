"""L1 and L2 regions, against optimisers and samples."""

import numpy as np
import pytest
from scipy import optimize

import polypath
from polypath.bounds import Batch, Box, checked_bound
from polypath.bounds.ball import neighbourhood
from polypath.graph import RELU
from polypath.graph.activations.product import PRODUCT
from polypath.machine.numerics import numerics
from polypath.robustness.fast_lip import gradient_sizes
from polypath.testing import random_graph
from polypath_plugins.lowerings import activations

UNIT = Box(np.zeros((1, 1)), np.ones((1, 1)))


def true_minimum(region, slope):
    centre, low, high = region.centre[0], region.lower[0], region.upper[0]
    if region.norm == 1:  # over the positive and the negative part of the step
        limits = [(0, room) for room in np.append(high - centre, centre - low)]
        budget = np.ones((1, len(limits)))
        found = optimize.linprog(np.append(slope, -slope), budget, [region.radius], bounds=limits)
        return slope @ centre + found.fun

    def point(stretch):
        return np.clip(centre - stretch * slope, low, high)

    if np.linalg.norm(point(1e9) - centre) <= region.radius:
        return slope @ point(1e9)
    stretch = optimize.brentq(lambda s: np.linalg.norm(point(s) - centre) - region.radius, 0, 1e9)
    return slope @ point(stretch)


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("size", [1, 4, 200])
def test_the_minimum_is_sound_and_tight_and_the_corner_reaches_it(norm, size):
    random = np.random.default_rng(size)
    for radius in (1e-6, 0.05, 0.7, 3, 500):
        centre = np.clip(random.uniform(-0.5, 1.5, (1, size)), 0, 1)
        region = neighbourhood(centre, radius, norm, UNIT)
        slope = random.normal(size=size) * (random.random(size) > 0.2)
        with numerics():
            bound, corner = (
                region.minimum(slope[None], np.zeros(1))[0],
                region.corner(slope[None])[0],
            )
        truth = true_minimum(region, slope)
        drop = slope @ centre[0] - truth
        assert truth - 0.02 * drop - 1e-9 <= bound <= truth + 1e-10
        assert slope @ corner <= truth + 0.05 * drop + 1e-9
        assert np.linalg.norm(corner - centre[0], norm) <= radius * (1 + 1e-6)


def points_of(region, random):
    steps = random.normal(size=(2000, region.lower.shape[1])) ** 3
    steps *= region.radius / np.linalg.norm(steps, region.norm, 1, keepdims=True)
    return region.nearest(region.centre + (1 - 1e-9) * steps)


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("name", ["interval", "symbolic", "multipath", "slopes"])
def test_domains_hold_on_balls_and_gain_on_their_boxes(norm, name):
    domain, gains = polypath.Registry().make("domains", name), []
    for seed in range(15):
        random = np.random.default_rng(seed)
        graph = random_graph(random)
        region = neighbourhood(random.random((1, graph.inputs)), 0.4, norm, UNIT)
        wanted = np.arange(graph.outputs)[None]
        with numerics():
            ball, box = (
                checked_bound(domain, graph, Batch(where, wanted)).bounds
                for where in (region, Box(region.lower, region.upper))
            )
        values = graph.evaluate(points_of(region, random))
        for node, (lower, upper) in ball.items():
            assert (lower <= values[node]).all() and (values[node] <= upper).all()
        gains.append((ball[graph.output].lower - box[graph.output].lower).mean())
    assert np.mean(gains) > 0


@pytest.mark.parametrize("norm", [1, 2])
def test_a_smaller_box_keeps_its_points_of_the_ball(norm):
    random = np.random.default_rng(0)
    region = neighbourhood(np.full((1, 3), 0.5), 0.4, norm, UNIT)
    lower, upper = np.sort(random.random((2, 200, 3)), 0)
    parts, points = region.within(lower, upper), points_of(region, random)[:, None]
    inside = ((lower <= points) & (points <= upper)).all(2)
    assert (inside == ((parts.lower <= points) & (points <= parts.upper)).all(2)).all()
    assert (parts.lower > parts.upper).any()


@pytest.mark.parametrize(
    "function",
    [
        RELU,
        PRODUCT,
        activations.SIGMOID,
        activations.ACTIVATIONS["Sin"](),
        activations.ACTIVATIONS["HardSwish"](),
    ],
    ids=lambda function: function.name,
)
def test_gradient_intervals_hold_every_difference_quotient(function):
    for seed in range(10):
        random = np.random.default_rng(seed)
        graph = random_graph(random, [function])
        centre = 2 * random.normal(size=(1, graph.inputs))
        region = Box(centre - 0.3, centre + 0.3)
        with numerics():
            sizes = gradient_sizes(graph, polypath.bounds.propagate(graph, region, {}).bounds)
        points = centre + random.uniform(-0.29, 0.29, (300, graph.inputs))
        assert np.isfinite(sizes).all()
        for i, step in enumerate(1e-4 * np.eye(graph.inputs)):
            change = graph.evaluate(points + step)[-1] - graph.evaluate(points)[-1]
            assert (np.abs(change) / 1e-4 <= sizes[:, i] * (1 + 1e-8) + 1e-8).all()


def test_a_jump_has_no_lipschitz_constant():
    with numerics():
        lower, upper = activations.SIGN.derivatives(
            np.array([[-1.0, 1, 0]]), np.array([[1.0, 2, 1]])
        )
    assert np.isinf(upper[0, [0, 2]]).all() and abs(upper[0, 1] - lower[0, 1]) < 1e-9
