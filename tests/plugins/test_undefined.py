"""Nothing is proved through a value that may be undefined, and odd nodes are not misread."""

import numpy as np
import pytest

import polypath
from polypath import InputError
from polypath.engine.chain import read_chain
from polypath.engine.run import run_chain
from polypath.engine.task import Task
from polypath.graph import Curve
from polypath.machine.budget import Budget
from polypath.machine.numerics import numerics
from polypath.model.fidelity import check_fidelity
from polypath.model.files import Model
from polypath.model.tensor import Builder
from polypath.testing import check_lowering
from support import IDENTITY, model, node, plugin, query, query2, run

STAGES = "interval symbolic multipath slopes exact lp milp input-split neuron-split"
CONSTANTS = {"Z": [[0.0]], "B": [[-1e6]], "T": 2.0, "N": [[0.0]]}
# Each turns u into something from -1000 to 1000, whatever number u is.
HIDING = {
    "sigmoid": [node("Sigmoid", "u")],
    "times zero": [node("Mul", "u,Z")],
    "zero weight": [node("MatMul", "u,Z")],
    "difference": [node("Sub", "u,u")],
    "dead relu": [node("Tanh", "u", "t"), node("Add", "t,B", "s"), node("Relu", "s")],
    "power zero": [node("Pow", "u,N")],
    "step": [node("Sign", "u")],
}


def proves(problem, stage):
    """By the bounds alone: no point is ever confirmed."""
    task = Task(problem, Budget().within(0.05 if stage.endswith("split") else 20))
    task.propose = lambda which, points: False
    with numerics():
        return run_chain(task, read_chain(stage, polypath.Registry()), None).verdict == "unsat"


@pytest.mark.parametrize("hiding", HIDING)
@pytest.mark.parametrize("operator", ["Log", "Sqrt", "Reciprocal"])
def test_an_undefined_value_cannot_be_hidden(files, operator, hiding):
    network = model([node(operator, "X", "u"), *HIDING[hiding]], [1, 1], CONSTANTS)
    stages = STAGES.split() if operator == "Log" else ["interval", "exact"]
    outside = files.problem(query([(-1, 2)], "(<= Y_0 -1000)"), network)
    assert not [stage for stage in stages if proves(outside, stage)]
    inside = files.problem(query([(1, 2)], "(<= Y_0 -1000)"), network)
    assert all(proves(inside, stage) for stage in ("interval", "exact", "lp", "input-split"))


@pytest.mark.parametrize("hiding", ["sigmoid", "times zero", "zero weight", "difference", "step"])
def test_an_overflow_cannot_be_hidden(hiding):
    nodes = [node("Exp", "X", "e"), node("Mul", "e,T", "f"), node("Sub", "f,e", "u")]
    network = model([*nodes, *HIDING[hiding]], [1, 1], CONSTANTS)
    check_lowering(network, inputs=[[np.full((1, 1), 100)]])


def _ignoring_the_first(shape):
    """Weights that are zero wherever they meet the first of 80 channels."""
    return np.diag(np.arange(80) > 0).reshape(shape).astype(float)


ZERO_WEIGHTS = {
    "sparse matrix": ("MatMul", [1, 80], (80, 80)),
    "sparse Gemm": ("Gemm", [1, 80], (80, 80)),
    "matrix on many rows": ("MatMul", [3, 80], (80, 80)),
    "Conv": ("Conv", [1, 80, 4, 4], (80, 80, 1, 1)),
    "ConvTranspose": ("ConvTranspose", [1, 80, 4, 4], (80, 80, 1, 1)),
}


@pytest.mark.parametrize("kind", ZERO_WEIGHTS)
def test_an_overflow_cannot_be_hidden_by_weights_that_are_not_stored(kind):
    operator, shape, weights = ZERO_WEIGHTS[kind]
    nodes = [node("Exp", "X", "u"), node(operator, "u,W")]
    point = np.zeros(shape)
    point[0, 0] = 100
    check_lowering(model(nodes, shape, {"W": _ignoring_the_first(weights)}), inputs=[[point]])


def test_zero_weights_stop_a_float32_proof_only_where_a_value_may_overflow(files):
    nodes = [node("Mul", "X,S", "z"), node("Relu", "z", "u"), node("MatMul", "u,W")]
    network = model(nodes, [1, 80], {"S": 1e30, "W": _ignoring_the_first((80, 80))})
    ports = "(declare-network f (declare-input X float32 [1,80]) (declare-output Y float32 [1,80]))"
    rest = [f"(and (>= X[0,{k}] -1.0) (<= X[0,{k}] 1.0))" for k in range(1, 80)]
    for upper, is_finite in ((1, True), (10**10, False)):
        first = f"(and (>= X[0,0] 0.0) (<= X[0,0] {upper}.0))"
        problem = files.problem(query2(ports, first, *rest, f"(>= Y[0,1] {10**31}.0)"), network)
        for stage in ("interval", "multipath", "lp"):
            assert proves(problem, stage) == is_finite, stage


POW = model([node("Split", "X", "a,b", axis=1, num_outputs=2), node("Pow", "a,b")], [1, 2])


def test_a_negative_base_with_a_pinned_exponent(files):
    box = [(-2, 2), (3, 3)]
    assert files.verify(query(box, "(<= Y_0 -1)"), POW).verdict == "sat"
    assert files.verify(query(box, "(<= Y_0 -8.1)"), POW).verdict == "unsat"


def test_a_negative_base_with_a_varying_exponent(files):
    problem = files.problem(query([(-2, 2), (2.5, 3.5)], "(<= Y_0 -1)"), POW)
    assert not [stage for stage in STAGES.split() if proves(problem, stage)]


def test_a_wide_range_does_not_excuse_a_negative_root(files):
    root = model([node("Sqrt", "X")], [1, 1])
    assert proves(files.problem(query([(0, 1e3)], "(<= Y_0 -1)"), root), "interval")
    assert not proves(files.problem(query([(-1, 1e13)], "(<= Y_0 -1e7)"), root), "interval")


def test_a_plugins_restricted_domain(files):
    arcsine = Curve("asin", np.arcsin, lambda z: (1 - z * z) ** -0.5, (0,))
    registry = polypath.Registry({"mine": plugin(activations={"Asin": lambda: arcsine})})
    network = model([node("Asin", "X", "u"), node("Sigmoid", "u")], [1, 1])
    for upper, proved in ((0.9, True), (1.1, False)):
        problem = files.problem(query([(0, upper)], "(<= Y_0 -1)"), network, registry=registry)
        assert proves(problem, "interval") == proved


def test_the_comparison_at_load_does_not_skip_nan():
    builder, point = Builder(1), np.ones((1, 1))
    graph = builder.graph(builder.tensor(0) * 2.0)
    for ours, theirs in ((2.0, np.nan), (2.0, np.inf), (np.nan, 3.0)):
        with numerics(), pytest.raises(InputError, match="would misread"):
            check_fidelity(Model("m", IDENTITY), ours * point, theirs * point, point, lambda: graph)


def test_omitted_outputs_keep_their_places():
    normalise = node("LayerNormalization", "X,S", "n,,Y")
    check_lowering(model([normalise], [2, 4], {"S": np.ones(4)}))
    constant = [node("LayerNormalization", "C,S", "n,,i"), node("Mul", "X,i")]
    check_lowering(model(constant, [1, 1], {"C": [[1.0, 2, 4, 9]], "S": np.ones(4)}))


def test_the_indices_of_a_max_pool_are_refused(files):
    nodes = [node("MaxPool", "X", "m,i", kernel_shape=[2]), node("Cast", "i", to=1)]
    with pytest.raises(InputError, match=r"MaxPool.*output number 2 is unsupported"):
        files.problem(query([(0, 1)] * 2, "(<= Y_0 -1)"), model(nodes, [1, 1, 2]))


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("stride", [1, 2, 4])
def test_dilated_windows_with_automatic_padding_are_right_or_refused(operator, stride):
    pool = node(
        operator, "X", kernel_shape=[3], dilations=[2], strides=[stride], auto_pad="SAME_UPPER"
    )
    try:
        check_lowering(model([pool], [1, 1, 9], opset=19))
    except InputError as error:
        assert "explicit pads" in str(error)


def test_a_float64_clip_at_the_largest_float32(files):
    network = model([node("Clip", "X,,M")], [1], {"M": float(np.finfo("f4").max)}, dtype=np.float64)
    ports = "(declare-network f (declare-input X float64 [1]) (declare-output Y float64 [1]))"
    text = query2(
        ports, f"(>= X[0] {10**39}.0)", f"(<= X[0] {10**40}.0)", f"(<= Y[0] {5 * 10**38}.0)"
    )
    assert not proves(files.problem(text, network), "interval")


def test_the_oldest_opset_that_is_claimed_has_gemm(files):
    oldest = int(run("supports", "--onnx-opset-versions").stdout.split()[0])
    network = model([node("Gemm", "X,W,B")], [1, 1], {"W": [[2.0]], "B": [1.0]}, opset=oldest)
    assert files.verify(query([(0, 1)], "(>= Y_0 2)"), network).verdict == "sat"
