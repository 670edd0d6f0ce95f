"""Which arithmetic a verdict is about: the query's own sums, and the model's own rounding."""

import operator
from decimal import Decimal
from functools import reduce

import numpy as np
import pytest

import polypath
from generate import to_onnx
from polypath import InputError, Property, Registry
from polypath.bounds import Box, propagate
from polypath_specs import parse_query
from support import IDENTITY, RELU, model, node, plugin, query, query2, random_layers

PAIR = model([node("Relu", "X")], [1, 2])


def over(kind, box, *conditions, outputs=None):
    shapes = [f"{kind} [1,{size}]" for size in (len(box), outputs or len(box))]
    tensors = f"(declare-input X {shapes[0]}) (declare-output Y {shapes[1]})"
    bounds = [
        f"({relation} X[0,{i}] {end})"
        for i, ends in enumerate(box)
        for relation, end in zip((">=", "<="), ends, strict=True)
    ]
    return query2(f"(declare-network f {tensors})", *bounds, *conditions)


@pytest.mark.parametrize(
    ("box", "condition", "in_float32", "over_reals"),
    [
        ([(1000, 1001), (1e-5, 1)], "(<= (+ Y[0,0] Y[0,1]) 1000.0)", "sat", "unknown"),
        ([(1000, 1001), (1e-5, 1)], "(<= (+ Y[0,0] Y[0,1]) Y[0,0])", "sat", "unknown"),
        ([(1000, 1001), (1e-3, 1)], "(<= (+ Y[0,0] Y[0,1]) Y[0,0])", "unsat", "unsat"),
        ([(0, 1), (0, 1e-8)], "(> (+ Y[0,0] Y[0,1]) 1.0)", "unsat", "unknown"),
        ([(0, 1), (0, 1e-6)], "(> (+ Y[0,0] Y[0,1]) 1.0)", "sat", "sat"),
        ([(0, 1), (0, 1)], "(< (+ Y[0,0] Y[0,1]) 0.0)", "unsat", "unsat"),
        ([(0, 1), (0, 1)], "(> (* 3.0 Y[0,0]) 3.0)", "unsat", "unsat"),
    ],
)
def test_sums_are_rounded_in_the_declared_type(files, box, condition, in_float32, over_reals):
    """Over the reals, a point that only one of the two readings accepts decides nothing."""
    assert files.verify(over("float32", box, condition), PAIR).verdict == in_float32
    assert files.verify(over("real", box, condition), PAIR).verdict == over_reals


def test_the_checker_compares_outputs_in_their_type_only_in_version_2(files):
    assert files.verify(over("real", [(0, 0.3)], "(> Y[0,0] 0.3)"), RELU).verdict == "unknown"
    assert files.verify(query([(0, 0.3)], "(> Y_0 0.3)"), RELU).verdict == "sat"


OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def random_term(random, values, dtype, depth):
    """Its text, and its value as NumPy computes it."""
    if not depth or random.random() < 0.25:
        if random.random() < 0.3:
            number = float(random.choice([0.1, 1, 3, 1e-3, 300, -0.7]))
            return repr(number), dtype(number)
        name, i = random.choice(["X", "Y"]), random.integers(3)
        return f"{name}[0,{i}]", values[i]
    word = random.choice(list(OPERATORS))
    parts = [random_term(random, values, dtype, depth - 1) for _ in range(random.integers(2, 4))]
    text = f"({word} {' '.join(part[0] for part in parts)})"
    return text, reduce(OPERATORS[word], (part[1] for part in parts))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_no_comparison_that_holds_in_floats_is_refuted(files, dtype):
    """Each is a tie in floating point, so that the least missing error term would refute it."""
    network, tried = model([node("Identity", "X")], [1, 3], dtype=dtype), 0
    for seed in range(120):
        random = np.random.default_rng(seed)
        values = (random.normal(size=3) * 10.0 ** random.integers(-4, 3, 3)).astype(dtype)
        with np.errstate(all="ignore"):
            (left, a), (right, b) = (random_term(random, values, dtype, 2) for _ in range(2))
        if "[" not in left or not np.isfinite(b):
            continue
        if seed % 2 and np.isfinite(a):
            right, b = f"{Decimal(float(a)):f}", a
        elif seed % 4 and np.isfinite(a):
            right, b = left, a
        relations = ["<=", ">=", "=="] if a == b else ["<"] if a < b else [">"] if a > b else []
        box = [(f"{Decimal(float(value)):f}",) * 2 for value in values]
        for relation in relations:
            text = over(np.dtype(dtype).name, box, f"({relation} {left} {right})")
            problem = files.problem(text, network)
            table, tried = problem.disjuncts, tried + 1
            assert len(table), text
            with np.errstate(all="ignore"):
                bounds = propagate(problem.graph, Box(table.lower, table.upper), {}).bounds
            lower = bounds[problem.graph.output].lower[table.box[:, None], table.form]
            assert not problem.refutes(np.arange(len(table)), lower).all(), text
    assert tried > 150


def coarse(weights):
    """A weighted sum of inputs, each of which is first rounded to a multiple of 8."""
    nodes = [node("Add", "X,C", "a"), node("Relu", "a", "r"), node("Sub", "r,C", "s")]
    arrays = {"C": [1e8], "W": np.array(weights, float)[:, None]}
    return model([*nodes, node("MatMul", "s,W")], [1, len(weights)], arrays)


@pytest.mark.parametrize("chain", ["default", "interval"])
@pytest.mark.parametrize("weights", [[1], [1, -1, 1], [1, -1, -1, 1] * 10])
def test_a_corner_that_rounding_makes_a_counterexample(files, weights, chain):
    limit = 8 * weights.count(1) - 1
    text = query([(0, 5)] * len(weights), f"(>= Y_0 {limit})")
    result = files.verify(text, coarse(weights), chain=chain, overruled=True)
    assert (result.verdict, result.decided_by) == ("sat", "onnxruntime"), result.reason
    assert result.witness[1].value.item() >= limit


def test_a_corner_that_only_rounding_singles_out(files):
    """Over the reals the output is 0, so no gradient leads there."""
    signs = np.array([1.0, -1, -1, 1, -1, 1, 1, -1])
    nodes = [node("Add", "X,C", "a"), node("Sub", "a,C", "s"), node("Sub", "s,X", "e")]
    network = model([*nodes, node("MatMul", "e,W")], [1, 8], {"C": [1e8], "W": signs[:, None]})
    result = files.verify(query([(1, 5)] * 8, "(>= Y_0 15.5)"), network, overruled=True)
    assert result.witness[0].value.tolist() == [(3 + 2 * signs).tolist()]


def test_one_of_many_boxes(files):
    boxes = [f"(and (>= X_0 {k / 100}) (<= X_0 {(k + 1) / 100}) (>= Y_0 7))" for k in range(402)]
    text = query([(None, None)], f"(or {' '.join(boxes)})")
    assert files.verify(text, coarse([1]), overruled=True).verdict == "sat"


def test_a_result_says_which_arithmetic_it_covers(files):
    text = over("float32", [(0, 1)], "(> Y[0,0] 2.0)")
    assert files.verify(text, RELU).arithmetic == "float32"
    assert files.verify(text, RELU, arithmetic="real").arithmetic == "real"
    result = files.verify(query([(0, 3.5)], "(>= Y_0 3)"), IDENTITY)
    assert (result.verdict, result.arithmetic) == ("sat", "")
    result = files.verify(query([(2, 3.5)], "(<= Y_0 -0.5)"), coarse([1]))
    assert (result.verdict, result.arithmetic) == ("unsat", "real")
    assert "the model's own rounding reaches 3.5" in result.reason


def test_a_result_has_no_truth_value(files):
    with pytest.raises(TypeError, match="verdict"):
        bool(files.verify(query([(0, 1)], "(>= Y_0 0)"), RELU))


@pytest.mark.parametrize("chain", ["default", "input-split"])
@pytest.mark.parametrize(
    ("condition", "verdict", "reason"),
    [
        ("(= Y_0 0.301)", "unknown", "no float32 number is 0.301"),
        ("(and (>= Y_0 0.301) (<= Y_0 0.301000000001))", "unknown", "no float32 number is 0.301"),
        ("(= (+ Y_0 Y_1) 0.301)", "unknown", " a small "),
        ("(or (= Y_0 0.301) (>= Y_0 100))", "unknown", "no float32 number"),
        ("(or (= Y_0 0.301) (>= Y_0 0.9999))", "sat", ""),
        ("(= Y_0 100.301)", "unsat", ""),
    ],
)
def test_an_equality_that_no_float_meets_ends_at_once(files, chain, condition, verdict, reason):
    network = model([node("MatMul", "X,W")], [1, 3], {"W": [[0.5, 0], [0.25, 1], [0.25, 1]]})
    result = files.verify(query([(-1, 1)] * 3, condition, 2), network, chain=chain, timeout=100)
    assert result.verdict == verdict
    assert reason in result.reason


def test_a_relaxed_solution_is_no_tie(files):
    """MILP only relaxes a sigmoid, so its solution says nothing about rounding."""
    nodes = [node("Sigmoid", "X", "a"), node("Neg", "X", "n"), node("Sigmoid", "n", "b")]
    network = model([*nodes, node("Add", "a,b")], [1, 1])
    result = files.verify(query([(-6, 6)], "(>= Y_0 1.05)"), network, chain="solver")
    assert result.verdict == "unknown"
    assert "rounding" not in result.reason


def test_properties_take_equalities():
    spec = Property(3, 1)
    spec.assume(spec.x >= 0, spec.x <= 1, spec.x[2] == 1).prove(spec.y[0] != 7)
    result = polypath.verify(spec, to_onnx(random_layers(0, [3, 4, 1])))
    assert result.verdict == "unsat"
    for mistake in (lambda: spec.assume(True), lambda: spec.x <= [1, 2], lambda: spec.x <= "a"):
        with pytest.raises(InputError, match="property: "):
            mistake()


CLEAN = over("float32", [(-1.0, 2.5)] * 2, "(<= (- X[0,1]) (+ 2.0 Y[0,0] Y[0,1] -3.0))")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("X[0,1]", "X [0, 1]"),
        ("X[0,1]", "X\n[ 0 , 1 ]"),
        ("X[0,1]", "X[00,01]"),
        ("float32 [", "float32["),
        ("(- X", "(-X"),
        ("(<= X", "(<=X"),
        ("(+ 2.0 Y", "(+2.0Y"),
        ("] ", "]"),
        ("version <2.0>", "version<2.0>"),
        ("declare-input X", "declare-inputX"),
    ],
)
def test_version_2_needs_no_spaces(old, new):
    def meaning(text):
        parsed = parse_query(text)
        return parsed.networks, parsed.formula.parts[-1], sorted(parsed.bounds.value)

    assert old in CLEAN
    assert meaning(CLEAN.replace(old, new)) == meaning(CLEAN)


@pytest.mark.parametrize(
    "text",
    [
        over("real", [(0, 1)] * 2, "(<= Y[0,0] Y[0,1]-1.0)"),
        query([(0, 1)], "(<= Y_0 X_0-1)"),
        query([(0, 1)], "(<= Y_0 (+ 2X_0 1))"),
    ],
)
def test_infix_arithmetic_is_refused(text):
    with pytest.raises(InputError):
        parse_query(text)


def test_variables_that_are_only_declared_cost_nothing():
    tensors = "(declare-input X real [4096,{}]) (declare-output Y real [1])"
    with pytest.raises(InputError, match="a query has from 1 to"):
        parse_query(query2(f"(declare-network f {tensors.format(4096)})"))
    parsed = parse_query(query2(f"(declare-network f {tensors.format(4095)})", "(< X[2,3] 1.0)"))
    assert parsed.bounds.variable.tolist() == [2 * 4095 + 3]


def test_a_failure_is_blamed_on_its_plugin(files):
    class Broken:
        def bound(self, graph, batch):
            return {}["missing"]

    hooks = {"domains": {"broken": Broken}, "lowerings": {"Cosh": lambda node, x: x.missing}}
    registry, text = Registry({"mine": plugin(**hooks)}), query([(-1, 1)], "(>= Y_0 2)")
    chain = [{"name": "input-split", "domain": "broken"}, "interval"]
    failed, _ = files.verify(text, RELU, chain=chain, registry=registry).stages
    assert "of plugin mine failed: KeyError('missing') at " + __file__ in failed.failure
    assert 'return {}["missing"]' in failed.traceback
    with pytest.raises(InputError, match=r"plugin mine: its rule for Cosh .*test_arithmetic.py"):
        files.verify(text, model([node("Cosh", "X")], [1, 1]), registry=registry)
