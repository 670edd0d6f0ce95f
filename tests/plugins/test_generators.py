"""The forward pass of generators on convolutional networks, where patches and tiles come in."""

from fractions import Fraction

import numpy as np
import pytest

import polypath
from convolutional import around, assert_bounds_hold, problem_around, resnet
from polypath.bounds import Batch, Box, blocks, generators, push_generators
from polypath.graph import Dense, Graph, Linear, patches
from polypath.graph.nodes import Input
from polypath.machine.budget import Budget
from polypath.machine.numerics import numerics
from polypath_plugins.domains import large as domain
from polypath_plugins.domains.paths import FastLin
from support import model, node, outputs_of, query


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK", 16)
    monkeypatch.setattr(patches, "RUN", 20)


def bounded(files, seed, radius, budget):
    graph, region = problem_around(files, seed, radius)
    with numerics():
        return graph, region, push_generators(graph, region, {}, budget).bounds


@pytest.mark.parametrize("radius", [1e-7, 1e-3, 0.1])
@pytest.mark.parametrize("memory", [1 << 30, 1 << 23, 1 << 17], ids=["ample", "tight", "none"])
@pytest.mark.parametrize("growth", [0, np.inf], ids=["float64", "float32"])
def test_bounds_hold_at_each_neurons_worst_corner(
    files, monkeypatch, small_blocks, radius, memory, growth
):
    monkeypatch.setattr(generators, "_FLOAT32_GROWTH", growth)
    assert_bounds_hold(*bounded(files, 1, radius, Budget(cores=2, memory=memory)))


@pytest.mark.parametrize("seed", range(3))
def test_it_is_as_tight_as_parallel_lines_substituted_back(files, small_blocks, seed):
    graph, region, bounds = bounded(files, seed, 0.01, Budget())
    with numerics():
        batch = Batch(region, np.arange(graph.outputs)[None])
        reference = FastLin().bound(graph, batch).bounds[graph.output].lower
    lower, upper = bounds[graph.output]
    assert (lower > reference - 0.03 * (upper - lower)).all()


def test_rounding_in_float32_is_counted(monkeypatch):
    """On linear layers the true range is known exactly, and nothing else hides the error."""
    monkeypatch.setattr(generators, "_FLOAT32_GROWTH", np.inf)
    a, b, change = np.random.default_rng(0).choice([-1.0, 1.0], (3, 30, 30))
    # The two halves cancel exactly, but for a difference that float32 cannot see.
    first, second = np.vstack([a, a + 1e-9 * change]), np.hstack([b, -b])
    radius = np.full((1, 30), 1 - 1e-9)  # it rounds up to 1
    layers = [
        Linear(((k, Dense(w)),), np.zeros(len(w)), np.zeros(len(w)))
        for k, w in enumerate((first, second))
    ]
    graph = Graph([Input(30), *layers])
    lower, upper = push_generators(graph, Box(-radius, radius), {}, Budget()).bounds[2]
    exact = np.vectorize(Fraction, otypes=[object])
    reach = np.abs(exact(second) @ exact(first)) @ exact(radius[0])
    assert (exact(lower[0]) <= -reach).all()
    assert (exact(upper[0]) >= reach).all()
    assert (upper[0] < 0.1).all()  # intervals give 1,800


def test_the_default_takes_it_on_a_large_network_only(files, monkeypatch):
    network, (centre, box) = resnet(0), around(0, 1e-3)
    text = query(box, f"(>= Y_0 {outputs_of(network, [centre])[0, 0] + 0.1})", 3)
    assert files.verify(text, network).decided_by == "deeppoly"
    monkeypatch.setattr(domain, "_LARGE", 0)
    result = files.verify(text, network)
    assert (result.verdict, result.decided_by) == ("unsat", "generators")


def test_without_time_there_are_still_intervals(files):
    graph, region, bounds = bounded(files, 0, 1e-3, Budget(deadline=0))
    with numerics():
        intervals = polypath.bounds.propagate(graph, region, {}).bounds
    assert np.array_equal(bounds[graph.output], intervals[graph.output])


def test_an_operator_too_large_for_tiles_gives_the_same_bounds(files, monkeypatch, small_blocks):
    graph, _, tiled = bounded(files, 2, 0.01, Budget())
    monkeypatch.setattr(patches, "_MOST_TILE_BYTES", 0)
    assert np.allclose(
        bounded(files, 2, 0.01, Budget())[2][graph.output], tiled[graph.output], 0.02
    )


def test_generators_are_followed_through_products(files):
    """x * (2 - x) moves only to second order around x = 1."""
    nodes = [node("Sub", "two,X", "rest"), node("Mul", "X,rest")]
    problem = files.problem(query([(0.99, 1.01)], "(<= Y_0 0)"), model(nodes, [1, 1], {"two": 2.0}))
    with numerics():
        relaxed = push_generators(problem.graph, problem.region(np.array([0])), {}, Budget())
    lower, upper = (end.item() for end in relaxed.bounds[problem.graph.output])
    assert 0.999 < lower <= 0.9999 < 1 <= upper < 1.001
