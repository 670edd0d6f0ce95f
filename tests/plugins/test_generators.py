"""The forward pass of generators on convolutional networks, where patches and tiles come in."""

from fractions import Fraction

import numpy as np
import pytest

import polypath
from polypath.bounds import Batch, Box, blocks, generators, push_generators
from polypath.graph import Dense, Graph, Linear, patches
from polypath.graph.nodes import Input
from polypath.machine.budget import Budget
from polypath.machine.numerics import numerics
from polypath_plugins.domains import large as domain
from polypath_plugins.domains.paths import FastLin
from support import model, node, outputs_of, query

SHAPE = [1, 2, 10, 10]
PIXELS = int(np.prod(SHAPE))


def resnet(seed):
    """With a stride, a skip, a branch that has ReLUs on both sides, and both kinds of pooling."""
    random = np.random.default_rng(seed)
    shapes = {"A": (6, 2, 3, 3), "B": (6, 6, 3, 3), "C": (6, 6, 3, 3), "D": (8, 6, 3, 3)}
    shapes |= {"E": (8, 6, 1, 1), "W": (3, 32)}
    weights = {k: random.normal(size=s) / np.sqrt(np.prod(s[1:])) for k, s in shapes.items()}
    same, halved = {"pads": [1] * 4}, {"strides": [2, 2]}
    nodes = [
        node("Conv", "X,A", "a", **same),
        node("Relu", "a", "b"),
        node("Conv", "b,B", "c", **same),
        node("Relu", "c", "d"),
        node("Conv", "d,C", "e", **same),
        node("Add", "e,b", "f"),
        node("Conv", "f,D", "g", **same, **halved),
        node("Conv", "f,E", "h", **halved),
        node("Relu", "g", "i"),
        node("Relu", "h", "j"),
        node("Sub", "i,j", "k"),
        node("MaxPool", "k", "l", kernel_shape=[2, 2]),
        node("AveragePool", "l", "m", kernel_shape=[2, 2], **halved),
        node("Flatten", "m", "n"),
        node("Gemm", "n,W", transB=1),
    ]
    return model(nodes, SHAPE, weights)


def around(seed, radius):
    centre = np.random.default_rng(seed).normal(size=PIXELS).astype(np.float32)
    return centre, [(x - radius, x + radius) for x in centre.tolist()]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK", 16)
    monkeypatch.setattr(patches, "RUN", 20)


def bounded(files, seed, radius, budget):
    text = query(around(seed, radius)[1], "(or (>= Y_0 Y_1) (>= Y_2 Y_1))", 3)
    problem = files.problem(text, resnet(seed))
    graph, region = problem.graph, problem.region(np.array([0]))
    with numerics():
        return graph, region, push_generators(graph, region, {}, budget).bounds


@pytest.mark.parametrize("radius", [1e-7, 1e-3, 0.1])
@pytest.mark.parametrize("memory", [1 << 30, 1 << 17], ids=["ample", "tight"])
@pytest.mark.parametrize("growth", [0, np.inf], ids=["float64", "float32"])
def test_bounds_hold_at_each_neurons_worst_corner(
    files, monkeypatch, small_blocks, radius, memory, growth
):
    monkeypatch.setattr(generators, "_FLOAT32_GROWTH", growth)
    graph, region, bounds = bounded(files, 1, radius, Budget(cores=2, memory=memory))
    for index, (lower, upper) in bounds.items():
        part, size = Graph(graph.nodes[: index + 1]), graph.nodes[index].size
        gradients = part.gradient(part.evaluate(np.repeat(region.middle, size, 0)), np.eye(size))
        corners = np.where(np.vstack([gradients, -gradients]) > 0, region.upper, region.lower)
        values = part.evaluate(corners)[-1]
        assert (lower <= values).all()
        assert (values <= upper).all()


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
