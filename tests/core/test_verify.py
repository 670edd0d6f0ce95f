"""What a verdict means, at the edges."""

import numpy as np
import pytest

from generate import to_onnx
from polypath import InputError
from support import IDENTITY, RELU, model, node, query, query2, random_layers

BLIND = ["multipath", {"name": "input-split", "trial": 2000}, "neuron-split", "exact"]
DIFFERENCE = model([node("MatMul", "X,W")], [1, 2], {"W": [[1.0], [-1.0]]})


@pytest.mark.parametrize("chain", ["default", BLIND])
@pytest.mark.parametrize(
    ("network", "box", "condition", "verdict"),
    [
        (RELU, [(-1, 1)], "(<= Y_0 0)", "sat"),
        (RELU, [(-1, 1)], "(< Y_0 0)", "unsat"),
        (RELU, [(-1, 1)], "(<= Y_0 -5e-324)", "unsat"),
        (RELU, [(-1, 1)], "(< Y_0 X_0)", "unsat"),
        (RELU, [(-1, 1)], "(>= Y_0 1)", "sat"),
        (RELU, [(-1, 1)], "(> Y_0 1)", "unsat"),
        (RELU, [(-1, 1)], "(= Y_0 0.375)", "sat"),
        (RELU, [(-1, 1)], "(and (>= Y_0 0.5) (< Y_0 0.5))", "unsat"),
        (RELU, [(-1, 1)], "(or (> Y_0 3) (> Y_0 2) (> Y_0 0.9))", "sat"),
        (RELU, [(-1, 1)], "(and (or (> Y_0 0.9) (> Y_0 2)) (< Y_0 0.8))", "unsat"),
        (IDENTITY, [(0, 0.7)], "(> Y_0 0.7)", "unsat"),  # float32's 0.7 lies inside the box
        (IDENTITY, [(0, 0.1)], "(> Y_0 0.1)", "sat"),  # and its 0.1 just outside, where it counts
        (IDENTITY, [(0.1, 0.1)], "", "sat"),
        (IDENTITY, [(0, 1)], "(and (> X_0 0) (< X_0 1))", "sat"),
        (
            IDENTITY,
            [(None, None)],
            "(or (and (<= 0 X_0 1) (> Y_0 2)) (and (<= 2 X_0 3) (< Y_0 1)))",
            "unsat",
        ),
        (
            IDENTITY,
            [(None, None)],
            "(or (and (<= 0 X_0 1) (> Y_0 2)) (and (<= 2 X_0 3) (> Y_0 2)))",
            "sat",
        ),
        (DIFFERENCE, [(0, 1), (0, 1)], "(and (>= X_0 X_1) (< Y_0 -0.01))", "unsat"),
        (DIFFERENCE, [(0, 1), (0, 1)], "(and (>= X_0 X_1) (> Y_0 0.9))", "sat"),
        (DIFFERENCE, [(0, 1), (0.5, 2)], "(and (= X_0 X_1) (< X_0 0.4))", "unsat"),
        (DIFFERENCE, [(0, 1), (0, 1)], "(and (<= (+ X_0 (* 2 X_1)) 0.5) (< Y_0 -0.26))", "unsat"),
        (DIFFERENCE, [(-1, 1), (-1, 1)], "(> (* X_0 X_1 Y_0) 2.01)", "unsat"),
        (DIFFERENCE, [(-1, 1), (-1, 1)], "(> (* X_0 X_1 Y_0) 1.9)", "sat"),
    ],
)
def test_verdicts(files, chain, network, box, condition, verdict):
    assert files.verify(query(box, condition), network, chain=chain).verdict == verdict


@pytest.mark.parametrize(("centre", "verdict"), [(0.5, "unsat"), (0.51, "sat")])
def test_choices_that_are_not_multiplied_out(files, centre, verdict):
    gaps = " ".join(
        f"(or (<= Y_0 {k / 20 - 0.005}) (>= Y_0 {k / 20 + 0.005}))" for k in range(20, 0, -1)
    )
    gaps += "(or (<= Y_0 0.495) (>= Y_0 0.505))"
    assert (
        files.verify(query([(centre - 0.004, centre + 0.004)], f"(and {gaps})"), IDENTITY).verdict
        == verdict
    )


@pytest.mark.parametrize(
    ("condition", "reason"),
    [
        ("(>= X_0 2)", "vacuous"),
        ("(> X_0 1)", "vacuous"),
        ("(and (>= X_0 0.1) (< X_0 0.1))", "vacuous"),
        ("(>= X_0 (+ X_1 2))", "vacuous"),
        ("(>= (+ X_0 X_1) 2.5)", "vacuous"),
        ("(>= (+ X_0 X_1) 1.8)", ""),
    ],
)
def test_an_empty_region_is_vacuous(files, condition, reason):
    result = files.verify(query([(0, 1), (0, 1)], f"(and {condition} (>= Y_0 0.5))"), DIFFERENCE)
    assert (result.verdict, result.reason[:7]) == ("unsat", reason)


def test_unbounded_inputs(files):
    assert files.verify(query([(0, None)], "(>= Y_0 5)"), RELU).verdict == "sat"
    result = files.verify(query([(0, None)], "(<= Y_0 -1)"), IDENTITY, timeout=None)
    assert result.verdict == "unknown"
    assert "X_0 is unbounded" in result.reason


def test_a_witness_lies_inside_the_decimal_box_and_has_a_margin(files):
    x, y = files.verify(query([(0.1, 0.3)], "(>= Y_0 0.15)"), IDENTITY).witness
    assert x.value.dtype == np.float32
    assert 0.1 <= x.value.item() <= 0.3
    assert y.value.item() > 0.16


def test_no_time_is_no_proof(files):
    assert files.verify(query([(0, 1)], "(> Y_0 2)"), RELU, timeout=0).verdict == "timed-out"


def test_incomplete_chains_say_what_to_try(files):
    result = files.verify(query([(0, 1)], "(> Y_0 0.5)"), RELU, chain="interval")
    assert result.verdict == "unknown"
    assert "--chain default" in result.reason


def network2(name, x, y, kind="real", inputs="[1,2]", clause=""):
    tensors = f"(declare-input {x} {kind} {inputs}) (declare-output {y} {kind} [1,1])"
    return f"(declare-network {name} {clause} {tensors})"


def unit(*names):
    return [f"(and (>= {name} -1.0) (<= {name} 1.0))" for name in names]


def test_float32_proofs_cover_the_models_own_rounding(files):
    """Over the reals (x + 2^24) - 2^24 is x. In float32 it is 0 up to x = 1."""
    network = model([node("Add", "X,B", "a"), node("Sub", "a,B")], [1, 1], {"B": [2.0**24]})

    def verify(kind, condition, **options):
        text = query2(
            network2("f", "X", "Y", kind, "[1,1]"), "(>= X[0,0] 0.5)", "(<= X[0,0] 0.75)", condition
        )
        return files.verify(text, network, **options)

    assert verify("float32", "(<= Y[0,0] 0.25)", chain=BLIND).verdict != "unsat"
    assert verify("float32", "(<= Y[0,0] 0.25)").verdict == "sat"
    assert verify("real", "(>= Y[0,0] 1.0)").verdict == "unsat"
    assert verify("float32", "(>= Y[0,0] 1.0)", arithmetic="real").verdict == "unsat"
    assert verify("float32", "(>= Y[0,0] 100.0)").verdict == "unsat"
    result = verify("float32", "(>= Y[0,0] 1.0)")
    assert result.verdict == "unknown"
    assert "holds over the reals" in result.reason


def test_float32_overflow_is_no_proof(files):
    network = model(
        [node("Mul", "X,B", "a"), node("Div", "a,B", "b"), node("Tanh", "b")], [1, 1], {"B": [3e38]}
    )
    text = query2(
        network2("f", "X", "Y", "float32", "[1,1]"),
        "(>= X[0,0] 1.5)",
        "(<= X[0,0] 2.0)",
        "(>= Y[0,0] 0.99)",
    )
    assert files.verify(text, network, chain=BLIND, timeout=3).verdict != "unsat"


@pytest.mark.parametrize("inputs", [2, 30])
@pytest.mark.parametrize(("relation", "verdict"), [("<=", "unsat"), (">=", "sat")])
def test_monotonicity(files, inputs, relation, verdict):
    layers = [
        (np.abs(weight), bias - 0.3) for weight, bias in random_layers(0, [inputs, 12, 12, 1])
    ]
    shape, pairs = f"[1,{inputs}]", [(f"A[0,{i}]", f"B[0,{i}]") for i in range(inputs)]
    text = query2(
        network2("f", "A", "U", inputs=shape)
        + network2("g", "B", "V", inputs=shape, clause="(equal-to f)"),
        *unit(*(name for pair in pairs for name in pair)),
        *(f"({'==' if i else relation} {a} {b})" for i, (a, b) in enumerate(pairs)),
        "(> U[0,0] (+ V[0,0] 0.001))",
    )
    result = files.verify(text, {"f": to_onnx(layers)})
    assert result.verdict == verdict
    assert [variable.name for variable in result.witness] == (
        ["A", "U", "B", "V"] if result.witness else []
    )


@pytest.mark.parametrize(("change", "verdict"), [(0, "unsat"), (1e-5, "unsat"), (0.1, "sat")])
def test_equivalence_of_a_network_with_many_inputs_and_its_perturbed_copy(files, change, verdict):
    layers = random_layers(1, [30, 24, 24, 1])
    pairs = [(f"A[0,{i}]", f"B[0,{i}]") for i in range(30)]
    text = query2(
        network2("f", "A", "U", inputs="[1,30]")
        + network2("g", "B", "V", inputs="[1,30]", clause="(isomorphic-to f)"),
        *unit(*(a for a, _ in pairs)),
        *(f"(== {a} {b})" for a, b in pairs),
        "(or (> (- U[0,0] V[0,0]) 0.01) (< (- U[0,0] V[0,0]) -0.01))",
    )
    networks = {
        "f": to_onnx(layers),
        "g": to_onnx([(weight * (1 + change), bias) for weight, bias in layers]),
    }
    assert files.verify(text, networks).verdict == verdict


@pytest.mark.parametrize(("limit", "verdict"), [(1.9, "sat"), (2.1, "unsat")])
def test_hidden_tensors_and_several_inputs_and_outputs(files, limit, verdict):
    network = model(
        [node("Sub", "A,B", "d"), node("Relu", "d", "P"), node("Neg", "P", "Q")],
        {"A": [1], "B": []},
        outputs="P,Q",
    )
    declarations = """(declare-network f (declare-input A float32 [1]) (declare-input B float32 [])
        (declare-hidden H float32 [1] "d") (declare-output P float32 [1])
        (declare-output Q float32 [1]))"""
    result = files.verify(
        query2(declarations, *unit("A[0]", "B"), f"(< H[0] -{limit})", "(== P[0] Q[0])"), network
    )
    assert result.verdict == verdict
    assert ("B float32 []\n" in result.assignment()) == (verdict == "sat")


@pytest.mark.parametrize(
    ("declarations", "networks", "message"),
    [
        (
            network2("f", "X", "Y", "float64"),
            DIFFERENCE,
            "X is declared float64, but the input is X float32",
        ),
        (network2("f", "X", "Y", inputs="[2]"), DIFFERENCE, r"X is declared \[2\]"),
        (network2("f", "X", "Y"), {"g": DIFFERENCE}, "--network f=MODEL"),
        (network2("f", "X", "Y") + network2("g", "P", "Q"), {"f": DIFFERENCE}, "--network g=MODEL"),
        (
            network2("f", "X", "Y") + network2("g", "P", "Q", clause="(equal-to f)"),
            {"f": DIFFERENCE, "g": RELU},
            "models differ",
        ),
        (
            network2("f", "X", "Y") + network2("g", "P", "Q", clause="(isomorphic-to f)"),
            {"f": DIFFERENCE, "g": RELU},
            "graphs differ",
        ),
    ],
)
def test_declarations_must_fit_the_models(files, declarations, networks, message):
    with pytest.raises(InputError, match=message):
        files.verify(query2(declarations), networks)


def test_softmax_outputs_are_compared_on_the_logits(files):
    network = model([node("Softmax", "X")], [1, 3])
    box = [(1, 2), (0, 0.999), (-1, 1)]
    assert not files.problem(query(box, "(>= Y_1 Y_0)", 3), network).graph.activations
    assert files.verify(query(box, "(>= Y_1 Y_0)", 3), network, chain="interval").verdict == "unsat"
    assert files.verify(query(box, "(>= Y_0 (+ Y_1 0.85))", 3), network).verdict == "unsat"
    assert files.verify(query(box, "(>= Y_0 (+ Y_1 0.7))", 3), network).verdict == "sat"


@pytest.mark.parametrize(("most", "verdict"), [(1000, "unsat"), (50_000, "unknown")])
def test_integer_overflow_is_no_proof(files, most, verdict):
    network = model([node("Mul", "X,C")], [1], {"C": np.int32([50_000])}, dtype=np.int32)
    assert (
        files.verify(query([(1, most)], "(<= Y_0 0)"), network, chain="multipath").verdict
        == verdict
    )


@pytest.mark.parametrize(("limit", "verdict"), [(0.29, "sat"), (0.31, "unsat")])
def test_an_input_takes_its_bounds_from_a_pinned_one(files, limit, verdict):
    network = model([node("Gemm", "X,W")], [1, 3], {"W": [[0.0], [1], [1]]})
    related = "(and (= X_0 X_1) (<= (- X_2 X_0) 0.1) (>= X_2 X_0)"
    text = query([(0.1, 0.1), (None, None), (None, None)], f"{related} (>= Y_0 {limit}))")
    assert files.verify(text, network).verdict == verdict
