"""Stages against oracles that share no code with them, and with no attack to hide a fault."""

import functools

import gurobipy
import numpy as np
import pytest

import soundness
from generate import maximum, run, to_onnx
from oracle import least_maximum, linear_pieces, rational
from polypath.engine.task import Task
from polypath.machine.budget import Budget
from polypath.machine.numerics import numerics
from polypath.search import runner
from polypath_plugins.branch.hidden_split import HiddenSplit
from polypath_plugins.branch.rules import RelaxationLoss
from polypath_plugins.solvers import programs
from polypath_plugins.solvers.lp import Lp
from polypath_plugins.solvers.simplex import maximise
from support import model, node, query, random_layers

COMPLETE = [
    "milp",
    {"name": "milp", "solver": "highs"},
    "input-split",
    "neuron-split",
    {"name": "neuron-split", "clip": False},
    {"name": "two-level", "neurons": 1},
]


@pytest.mark.parametrize("seed", range(24))
def test_no_chain_contradicts_the_exact_oracle(seed):
    outcomes = soundness.trial((1000, seed))
    assert len(outcomes) == len(soundness.CHAINS)
    assert not list(filter(soundness.is_fault, outcomes))


@pytest.mark.parametrize("stage", [*COMPLETE, "exact"], ids=str)
def test_complete_stages_agree_with_brute_force(files, stage):
    for seed in range(6):
        layers = random_layers(seed, [2, 5, 4, 2])
        pieces = linear_pieces(layers, *rational(np.array([[-1, -1], [1, 1]])))
        least = float(least_maximum(pieces, np.eye(2)))
        for shift, verdict in ((1e-3, "sat"), (-1e-3, "unsat")):
            text = query(
                [(-1, 1)] * 2, f"(and (<= Y_0 {least + shift}) (<= Y_1 {least + shift}))", 2
            )
            assert files.verify(text, to_onnx(layers), chain=[stage]).verdict == verdict


@functools.cache
def wide(seed):
    """A network with too many pieces to enumerate, and its maximum from SciPy's MILP solver."""
    layers = random_layers(seed, [[12, 16, 1], [10, 9, 9, 1], [24, 8, 6, 6, 1]][seed % 3])
    ones = np.ones(len(layers[0][0]))
    return layers, maximum(layers, -ones, ones, np.ones(1))


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("chain", ["neuron-split", "slopes,hidden-split,neuron-split"])
def test_neuron_splitting_finds_the_true_maximum(files, monkeypatch, chain, cores):
    monkeypatch.setattr(runner, "_ALONE_SECONDS", 0)
    for layers, peak in map(wide, range(6)):
        for shift, verdict in ((-2e-3, "sat"), (2e-3, "unsat")):
            text = query([(-1, 1)] * len(layers[0][0]), f"(>= Y_0 {peak + shift})")
            assert files.verify(text, to_onnx(layers), chain=chain, cores=cores).verdict == verdict


@pytest.mark.parametrize(
    "stage",
    [Lp(), HiddenSplit(branching=RelaxationLoss(), subproblems=3000)],
    ids=["lp", "hidden-split"],
)
def test_refined_bounds_hold_the_true_range_and_are_tighter(files, stage):
    layers = random_layers(3, [6, 8, 4, 1])
    task = Task(
        files.problem(query([(-1, 1)] * 6, "(>= Y_0 -9)"), to_onnx(layers)), Budget(cores=2)
    )
    second = task.graph.bounded[1]
    with numerics():
        before = task.relaxed(0).bounds[second]
        stage.run(task)
    lower, upper = task.relaxed(0).bounds[second]
    peaks = np.array(
        [
            [maximum(layers[:2], -np.ones(6), np.ones(6), sign * row) for row in np.eye(4)]
            for sign in (-1, 1)
        ]
    )
    assert (lower <= 1e-9 - peaks[0]).all() and (upper >= peaks[1] - 1e-9).all()
    assert (upper - lower).sum() < 0.85 * (before.upper - before.lower).sum()
    if isinstance(stage, HiddenSplit):  # with this much effort it is all but exact
        assert (upper - lower).sum() < 1.02 * peaks.sum()


def test_lp_is_exact_on_a_convex_network(files):
    (first, (weight, bias)) = random_layers(0, [3, 8, 1])
    layers = [first, (np.abs(weight), bias)]
    least = float(
        least_maximum(linear_pieces(layers, *rational(np.array([[-2] * 3, [2] * 3]))), np.eye(1))
    )
    for shift, verdict in ((1e-5, "sat"), (-1e-5, "unsat")):
        assert (
            files.verify(
                query([(-2, 2)] * 3, f"(<= Y_0 {least + shift})"), to_onnx(layers), chain="lp"
            ).verdict
            == verdict
        )


def test_milp_says_which_solver_it_rests_on(files, monkeypatch):
    layers, peak = wide(0)
    arguments = query([(-1, 1)] * 12, f"(>= Y_0 {peak + 0.01})"), to_onnx(layers)
    (solver,) = files.verify(*arguments, chain="milp").rests_on
    assert solver.startswith("the MILP solver")

    def unlicensed(*_):
        raise gurobipy.GurobiError(10009, "expired")

    monkeypatch.setattr(programs, "solve_gurobi", unlicensed)
    assert files.verify(*arguments, chain="milp").rests_on == (
        "the MILP solver HiGHS, as Gurobi has no valid licence",
    )


def test_milp_beyond_the_bundled_licence(files):
    layers = random_layers(0, [2100, 3, 1])
    ones = np.ones(2100) / 50
    peak = maximum(layers, -ones, ones, np.ones(1))
    result = files.verify(
        query([(-0.02, 0.02)] * 2100, f"(>= Y_0 {peak + 1e-3})"), to_onnx(layers), chain="milp"
    )
    assert (result.verdict, len(result.rests_on)) == ("unsat", 1)


def test_a_search_that_is_cut_short_closes_nothing_and_can_go_on(files, monkeypatch):
    monkeypatch.setattr(runner, "_ALONE_SECONDS", 0)
    layers = random_layers(5, [5, 14, 14, 1])
    text = query(
        [(-1, 1)] * 5, f"(>= Y_0 {maximum(layers, -np.ones(5), np.ones(5), np.ones(1)) + 1e-4})"
    )
    short = {"name": "input-split", "domain": "interval", "steps": 0, "batch": 8}
    result = files.verify(
        text, to_onnx(layers), chain=[short | {"trial": 20}] * 3 + [short], cores=2
    )
    assert [stage.open_disjuncts for stage in result.stages][:2] == [1, 1]
    assert result.verdict == "unsat"


@pytest.mark.parametrize("stage", ["input-split", "neuron-split"])
def test_search_makes_progress_on_curves_and_products(files, stage):
    nodes = [
        node("Sin", "X", "a"),
        node("Sigmoid", "X", "b"),
        node("Mul", "a,b", "c"),
        node("ReduceSum", "c"),
    ]
    z = np.linspace(-3, 3, 100_001)
    peak = 2 * (np.sin(z) / (1 + np.exp(-z))).max()
    for shift, verdict in ((-0.01, "sat"), (0.01, "unsat")):
        assert (
            files.verify(
                query([(-3, 3)] * 2, f"(>= Y_0 {peak + shift})"), model(nodes, [2]), chain=[stage]
            ).verdict
            == verdict
        )


@pytest.mark.parametrize("activation", ["Sign", "Sigmoid"])
def test_the_attack_gets_through_flat_units(files, activation):
    nodes = [node("Mul", "X,W", "a"), node(activation, "a", "b"), node("ReduceSum", "b")]
    network = model(nodes, [60], {"W": np.resize([1e4, -1e4], 60)})
    assert (
        files.verify(query([(-1, 1)] * 60, "(>= Y_0 59.5)"), network, chain="attack").verdict
        == "sat"
    )


def test_the_attack_finds_a_near_maximum(files):
    layers, peak = wide(1)
    x, _ = files.verify(
        query([(-1, 1)] * 10, f"(>= Y_0 {peak - 0.05})"), to_onnx(layers), chain="attack"
    ).witness
    assert run(layers, x.value)[-1].item() >= peak - 0.0501


def test_rational_simplex_agrees_with_scipy():
    from scipy.optimize import linprog

    for seed in range(60):
        random = np.random.default_rng(seed)
        matrix = np.vstack([random.integers(-3, 4, (4, 3)), np.eye(3, dtype=int)])
        limits = np.append(random.integers(-2, 3, 4), [2, 2, 2])
        ours, theirs = (
            maximise(matrix.tolist(), limits.tolist()),
            linprog([0, 0, -1], matrix, limits),
        )
        assert (ours is None) == (theirs.status == 2)
        if ours:
            assert (matrix @ np.array(ours) <= limits).all()
            assert float(ours[-1]) == pytest.approx(-theirs.fun)


@pytest.mark.parametrize(("relation", "verdict"), [("<=", "sat"), ("<", "unsat")])
def test_exact_tells_a_tie_from_a_strict_one(files, relation, verdict):
    network = model([node("Relu", "X")], [1])
    assert (
        files.verify(query([(-1, 1)], f"({relation} Y_0 0)"), network, chain="exact").verdict
        == verdict
    )


def test_input_split_cuts_away_a_pole_that_only_the_bounds_have(files):
    """1 / (x * relu(x) - x + 1) peaks at 4 / 3, but at first the divisor's bounds take in zero."""
    nodes = [
        node("Relu", "X", "r"),
        node("Mul", "X,r", "a"),
        node("Sub", "a,X", "b"),
        node("Add", "b,C", "c"),
        node("Reciprocal", "c"),
    ]
    network = model(nodes, [1], {"C": [1.0]})
    assert (
        files.verify(query([(-3, 3)], "(>= Y_0 1.34)"), network, chain="input-split").verdict
        == "unsat"
    )
