"""What follows the first bounds on a large network: folding, fixed lines and the two-level search.

The networks are small, and the limits that make one count as large are lowered.
"""

from fractions import Fraction
from importlib import import_module

import numpy as np
import pytest

import polypath
from convolutional import SHAPE, around, assert_bounds_hold, problem_around, resnet
from polypath.bounds import (
    Batch,
    Box,
    Relaxed,
    blocks,
    condense,
    fix_lines,
    fold_forward,
    generators_fit,
    propagate,
    push_generators,
    substitute_to_cuts,
    tighten_paths,
    zonotope,
)
from polypath.bounds.tighten import tighten_in_one_walk
from polypath.graph import Dense, Graph, Input, Linear, convolution
from polypath.graph.operators import Tile
from polypath.graph.tiled import Tiled
from polypath.machine.budget import Budget
from polypath.machine.numerics import numerics
from polypath.model import tensor
from polypath.robustness import bracket, contextual
from polypath.robustness.forecast import Forecast
from polypath_plugins.domains import large, slopes
from polypath_plugins.domains.paths import DeepPoly
from support import dense, outputs_of, query, random_layers

condensing = import_module("polypath.bounds.condense")  # the package has a function of that name


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(large, "_LARGE", 0)
    monkeypatch.setattr(condensing, "_LARGE", 0)
    monkeypatch.setattr(condensing, "_MOST_UNSTABLE", 1)
    monkeypatch.setattr(convolution, "_LEAST_TILE", 4)
    monkeypatch.setattr(blocks, "_BLOCK", 16)
    with numerics():
        yield


def corners(region, count, seed=0):
    is_high = np.random.default_rng(seed).random((count, region.lower.shape[1])) < 0.5
    return np.where(is_high, region.upper, region.lower)


def test_tiles_act_as_the_matrix_that_they_make_up():
    random, matrix = np.random.default_rng(0), np.zeros((7, 9))
    cells = [([0, 1, 2], [3, 4]), ([5, 1], [8, 0, 2]), ([6], [3, 4, 5])]
    tiles = []
    for rows, columns in cells:
        weights = random.normal(size=(len(columns), len(rows))).astype(np.float32)
        tiles.append(Tile(np.array(rows), np.array(columns), weights))
        matrix[np.ix_(rows, columns)] = weights.T
    tiled, rows, columns = Tiled(tiles, matrix.shape), np.array([6, 1, 3]), np.array([4, 8, 1, 0])
    for operator, expected in (
        (tiled, matrix),
        (tiled.T, matrix.T),
        (tiled.absolute.T, np.abs(matrix.T)),
        (tiled.absolute.map(np.negative), -np.abs(matrix)),
        (tiled.restrict(rows, columns), matrix[np.ix_(rows, columns)]),
        (
            tiled.absolute.restrict(rows[[0, 0, 1]], columns),
            abs(matrix[np.ix_([6, 6, 1], columns)]),
        ),
        (Tiled.whole(matrix), matrix),
    ):
        assert np.array_equal(operator(np.eye(expected.shape[1])).T, expected)
        assert np.array_equal(operator.rows(np.array([2, 0, 2])), expected[[2, 0, 2]])
        assert np.array_equal(operator.support(np.array([1])), np.flatnonzero(expected[1]))
        assert operator.fan >= max((expected != 0).sum(axis).max() for axis in (0, 1))


def test_a_huge_matrix_stays_in_float32_and_gives_the_same_bounds(files, monkeypatch):
    network, text = dense(random_layers(0, [6, 20, 1])), query([(0, 1)] * 6, "(<= Y_0 0)")
    usual = polypath.query_bounds(files.write(text), network, chain="deeppoly")
    monkeypatch.setattr(tensor, "_HUGE_CELLS", 0)
    assert isinstance(files.problem(text, network).graph.nodes[1].terms[0][1], Tiled)
    with polypath.in_this_process():
        huge = polypath.query_bounds(files.write(text), network, chain="deeppoly")
    assert np.allclose([huge.lower, huge.upper], [usual.lower, usual.upper], rtol=1e-9)


@pytest.mark.parametrize("most_bytes", [1 << 30, 3 << 18], ids=["one sweep", "several"])
@pytest.mark.parametrize("growth", [0, np.inf], ids=["float64", "float32"])
def test_each_folded_layer_is_within_its_error(files, monkeypatch, most_bytes, growth):
    monkeypatch.setattr(fold_forward, "_FLOAT32_GROWTH", growth)
    monkeypatch.setattr(fold_forward._Folding, "most_bytes", most_bytes)
    graph, region = problem_around(files, 1, 0.02)
    small = condense(push_generators(graph, region, {}, Budget()), np.arange(2), Budget(cores=2))
    assert small.graph.is_folded
    true = graph.evaluate(corners(region, 200))
    values = {0: true[0]}
    for index in small.graph.bounded:
        layer, (old, neurons) = small.graph.nodes[index], small.origin[index]
        assert (
            abs(layer.combine(values) + layer.bias - true[old][:, neurons]) <= layer.error
        ).all()
        assert layer.error.max() < (1e-2 if growth else 1e-5)
        values[index + 1] = np.maximum(true[old][:, neurons], 0)


def test_rounding_the_folded_weights_is_counted(monkeypatch):
    monkeypatch.setattr(fold_forward, "_FLOAT32_GROWTH", 0)
    layer = Linear(((0, Dense(np.full((1, 5), 1 + 2.0**-30))),), np.zeros(1), np.zeros(1))
    graph, region = Graph([Input(5), layer]), Box(-np.ones((1, 5)), np.ones((1, 5)))
    folded, _ = fold_forward.fold_forward(propagate(graph, region, {}), np.arange(1), Budget())
    lower, upper = propagate(folded, region, {}).bounds[1]
    assert Fraction(upper.item()) >= 5 + Fraction(5, 2**30) <= -Fraction(lower.item())


def test_a_folded_network_serves_again_after_its_bounds_improve(files):
    graph, region = problem_around(files, 1, 0.02)
    first = push_generators(graph, region, {}, Budget())
    small = condense(first, np.arange(2), Budget())
    found = DeepPoly(screen=True).bound(
        small.graph, Batch(region, np.arange(2)[None], small.bounds)
    )
    bounds = small.expand(found.bounds, first.bounds)
    assert_bounds_hold(graph, region, bounds)
    assert (bounds[graph.output].lower > first.bounds[graph.output].lower).all()
    again = condense(Relaxed.of(graph, region, bounds), np.arange(2), Budget(), small)
    assert again.graph is small.graph
    assert np.array_equal(again.bounds[small.graph.output], bounds[graph.output])


@pytest.mark.parametrize("seed", range(3))
def test_fixed_lines_can_do_all_that_the_network_does(files, seed):
    random, (graph, region) = np.random.default_rng(seed), problem_around(files, seed, 0.05)
    relaxed = push_generators(graph, region, {}, Budget())
    unstable = {i: np.flatnonzero(relaxed.unstable(n.source)) for i, n in graph.activations.items()}
    kept = {index: neurons[::5] for index, neurons in unstable.items()}
    lines = {i: random.uniform(-0.5, 1.5, n.size) for i, n in graph.activations.items()}
    fixed = fix_lines(relaxed, kept, lines, np.array([1, 0]), Budget())
    values = graph.evaluate(corners(region, 300))
    gaps = [
        (values[i] - lines[i].clip(0, 1) * values[n.source])[:, np.setdiff1d(unstable[i], kept[i])]
        for i, n in graph.activations.items()
    ]
    points = np.hstack([values[0], *gaps])
    assert (fixed.region.lower <= points).all()
    assert (points <= fixed.region.upper).all()
    assert np.allclose(fixed.graph.evaluate(points)[-1], values[-1][:, ::-1], rtol=0, atol=1e-12)


@pytest.mark.parametrize("work", [1, 1e6, 1e7, 1e12])
@pytest.mark.parametrize("radius", [1e-7, 0.03])
def test_walks_that_stop_early_give_true_bounds(files, work, radius):
    graph, region = problem_around(files, 1, radius)
    relaxed = substitute_to_cuts(graph, region, {}, np.arange(2), work, Budget(cores=2))
    assert_bounds_hold(graph, region, relaxed.bounds)


def test_walks_to_cuts_lie_between_intervals_and_whole_walks(files):
    network = dense(random_layers(0, [30] * 13 + [1]))
    problem = files.problem(query([(0.5, 0.500001)] * 30, "(<= Y_0 0)"), network)
    graph, region = problem.graph, problem.region(np.array([0]))
    widths = []
    for work in (1, 1e5, 1e12):
        bounds = substitute_to_cuts(graph, region, {}, np.arange(1), work, Budget()).bounds
        assert_bounds_hold(graph, region, bounds)
        lower, upper = bounds[graph.bounded[-3]]
        widths.append((upper - lower)[lower > 0].mean())
    assert widths[0] > 2 * widths[1] > 4 * widths[2]


def test_one_walk_gives_both_bounds_of_parallel_lines(files):
    graph, region = problem_around(files, 0, 0.03)
    relaxed, node = propagate(graph, region, {}), graph.bounded[-2]
    every = np.ones((1, graph.nodes[node].size), bool)
    expected = tighten_paths(relaxed, node, every, ["parallel"], Budget())
    assert np.allclose(tighten_in_one_walk(relaxed, node, every, Budget()), expected)


def test_the_default_stops_early_where_generators_would_not_fit(files, monkeypatch):
    network, (centre, box) = resnet(0), around(0, 1e-3)
    text = query(box, f"(>= Y_0 {outputs_of(network, [centre])[0, 0] + 0.1})", 3)
    assert generators_fit(*problem_around(files, 0, 1e-3))
    monkeypatch.setattr(zonotope.Sweep, "most_bytes", 1 << 12)
    assert files.verify(text, network).decided_by == "early-stop"


def highest(network, files, box):
    """About the largest value of the first output, at a corner that onnxruntime has run."""
    graph = files.problem(query(box, "(<= Y_0 0)", 3), network).graph
    lower, upper = np.array(box).T
    points = corners(Box(lower[None], upper[None]), 50)
    for rate in np.geomspace(0.5, 0.01, 100):
        gradient = graph.gradient(graph.evaluate(points), np.ones((len(points), 1)))
        points = np.clip(points + rate * (upper - lower) * np.sign(gradient), lower, upper)
    return float(outputs_of(network, points).max(0)[0])


BLIND = [
    ["generators", {"name": "two-level", "neurons": 2, "trial": 50}],
    ["generators", "deeppoly", {"name": "two-level", "neurons": 2}],
    ["early-stop", {"name": "slopes", "focus": True, "steps": 3}, "two-level"],
    ["generators", "multipath", "neuron-split"],
]


@pytest.mark.parametrize("chain", BLIND, ids=range(len(BLIND)))
@pytest.mark.parametrize("seed", range(2))
def test_a_planted_counterexample_is_never_lost(files, monkeypatch, chain, seed):
    monkeypatch.setattr(slopes, "_FOCUS_WORK", 0)
    monkeypatch.setattr(slopes, "_LEAST_IN_FOCUS", 5)
    network, (_, box) = resnet(seed), around(seed, 0.01)
    text = query(box, f"(>= Y_0 {highest(network, files, box) - 1e-4})", 3)
    result = files.verify(text, network, chain=chain, timeout=2)
    assert result.verdict != "unsat"
    assert not [stage.failure for stage in result.stages if stage.failure]


@pytest.mark.parametrize("device", ["cpu", "torch"])
def test_two_levels_prove_what_bounds_leave_open(files, device):
    if device == "torch":
        pytest.importorskip("torch")
    network, (_, box) = resnet(0), around(0, 0.01)
    top = highest(network, files, box)
    text = query(box, f"(>= Y_0 {top - 1})", 3)
    gap = -files.verify(text, network, chain="generators,deeppoly").open_bounds[0] - 1
    text = query(box, f"(>= Y_0 {top + 0.7 * gap})", 3)
    chain = ["generators", "deeppoly", {"name": "two-level", "neurons": 1}]
    result = files.verify(text, network, chain=chain, timeout=60, device=device)
    assert (result.verdict, result.decided_by) == ("unsat", "two-level")


def test_the_forecast_closes_in_on_where_proofs_end():
    def load(rung):
        return rung / 1e4 + (rung / 2000) ** 4

    forecast, rung = Forecast(), 1
    for _ in range(4):
        forecast.note(rung, np.array([2.0, 5]), np.array([2, 5]) - 2 * load(rung))
        rung = forecast.rung()
    assert 0.85 < load(rung) < 1


def test_measures_on_a_large_network_agree_with_those_on_a_small_one(files, monkeypatch):
    image = np.random.default_rng(0).uniform(0.2, 0.8, SHAPE).astype(np.float32)
    path = files.write(resnet(0))
    options = {"clip": (0, 1), "timeout": 20}
    with polypath.in_this_process():
        (whole,) = polypath.radius(path, image, chain="generators", precision=1e-4, **options)
        monkeypatch.setattr(bracket, "_BISECTION_COST", np.inf)
        (slow,) = polypath.radius(path, image, chain="generators", precision=1e-4, **options)
    assert 0.9 * whole.certified <= slow.certified <= 1.1 * whole.certified < whole.attacked


@pytest.mark.parametrize("name", ["haze", "contrast", "blur"])
def test_short_pieces_prove_as_much_of_a_perturbation(files, monkeypatch, name):
    image = np.random.default_rng(0).uniform(0.2, 0.8, (1, 1, 6, 6)).astype(np.float32)
    network = files.write(dense(random_layers(3, [36, 20, 20, 4]), shape=[1, 1, 6, 6]))
    with polypath.in_this_process():
        (at_once,) = polypath.context(network, image, name, precision=0.05, timeout=60)
        monkeypatch.setattr(contextual, "_LARGE", 0)
        (in_pieces,) = polypath.context(network, image, name, precision=0.05, timeout=60)
    assert in_pieces.proved == at_once.proved > 0


def test_a_narrow_layer_is_followed_through_a_wide_one(files):
    """Its neurons cancel in the output, which intervals on the wide layer would forget."""
    first, _, _ = layers = random_layers(0, [2, 3, 64, 1])
    wide = np.hstack([layers[1][0][:, :32]] * 2), 10 + np.arange(64.0)
    last = np.repeat([[1.0], [-1.0]], 32, 0), np.zeros(1)
    problem = files.problem(query([(-2, 2)] * 2, "(<= Y_0 0)"), dense([first, wide, last]))
    graph, region = problem.graph, problem.region(np.array([0]))
    bounds = propagate(graph, region, {}, symbols=2).bounds
    assert_bounds_hold(graph, region, bounds)
    assert np.ptp(bounds[graph.output]) < 1e-9
