"""Bounds that cover a model's rounding hold under onnxruntime's default optimisations."""

import numpy as np
import pytest

from polypath import InputError
from polypath.model import runtime
from polypath.testing import check_lowering
from polypath_plugins.lowerings import windows
from support import model, node, query2

LONG = 4096
HALF_ULP = 2.0**-24  # of 1 in float32


def swallowed(shape, block=256):
    """Weights whose sum over a block is just too small to change 1, so a fused kernel loses all."""
    return np.full(shape, 0.9 * HALF_ULP / block)


def spelt_out_gelu(root=2**0.5, one=1.0, half=0.5):
    nodes = [node("Div", "X,R", "a"), node("Erf", "a", "b"), node("Add", "b,O", "c")]
    nodes += [node("Mul", "X,c", "d"), node("Mul", "d,H")]
    return nodes, [1, 64], {"R": root, "O": one, "H": half}


def spelt_out_layer_norm(size):
    nodes = [node("ReduceMean", "X", "m", axes=[-1]), node("Sub", "X,m", "c")]
    nodes += [node("Pow", "c,T", "p"), node("ReduceMean", "p", "v", axes=[-1])]
    nodes += [node("Add", "v,E", "e"), node("Sqrt", "e", "s"), node("Div", "c,s", "n")]
    nodes += [node("Mul", "n,S", "o"), node("Add", "o,B")]
    return nodes, [1, 2, size], {"T": 2.0, "E": 1e-5, "S": np.ones(size), "B": np.zeros(size)}


ONE, STATISTICS = np.ones(2), {"S": [3.0, 0.7], "B": [1.0, 1], "M": [1e-3, 0], "V": [1.0, 0.3]}
PRODUCT, CONV = node("MatMul", "X,W", "a"), node("Conv", "X,W", "a")
ROW, IMAGE = [1, LONG], [1, LONG, 1, 1]
MATRIX, KERNEL = swallowed((LONG, 2)), swallowed((2, LONG, 1, 1))
PATTERNS = {
    "matmul-add": ([PRODUCT, node("Add", "a,B")], ROW, {"W": MATRIX, "B": ONE}),
    "matmul-identity-add": (
        [PRODUCT, node("Identity", "a", "b"), node("Add", "B,b")],
        ROW,
        {"W": MATRIX, "B": ONE},
    ),
    "tokens-add": ([PRODUCT, node("Add", "a,B")], [1, 2, LONG], {"W": MATRIX, "B": ONE}),
    "gemm-sum": ([node("Gemm", "X,W", "a"), node("Sum", "a,B")], ROW, {"W": MATRIX, "B": [ONE]}),
    "matmul-batchnorm": (
        [PRODUCT, node("BatchNormalization", "a,S,B,M,V")],
        ROW,
        {"W": MATRIX} | STATISTICS,
    ),
    "conv-batchnorm": (
        [CONV, node("BatchNormalization", "a,S,B,M,V")],
        IMAGE,
        {"W": KERNEL} | STATISTICS,
    ),
    "conv-mul-add": (
        [CONV, node("Mul", "a,B", "b"), node("Add", "b,B")],
        IMAGE,
        {"W": KERNEL, "B": ONE.reshape(2, 1, 1)},
    ),
    "conv-residual-relu": (
        [CONV, node("Conv", "X,U", "b"), node("Add", "a,b", "c"), node("Relu", "c")],
        [1, 256, 2, 2],
        {"W": swallowed((16, 256, 1, 1), 16), "U": np.eye(16, 256).reshape(16, 256, 1, 1)},
    ),
    "scale-matmul-scale": (
        [node("Mul", "X,C", "s"), node("MatMul", "s,W", "a"), node("Div", "a,D")],
        [1, 3],
        {"W": np.ones((3, 2)), "C": 0.1, "D": 0.3},
    ),
    "nearly-nothing": (
        [node("Mul", "X,C", "a"), node("Add", "a,D", "b"), node("Neg", "b")],
        [4],
        {"C": 1 + 1e-9, "D": 1e-60},
    ),
    "div-mul": ([node("Div", "O,X", "a"), node("Mul", "a,C")], [4], {"O": 1.0, "C": [3.0] * 4}),
    "relu-clip": ([node("Relu", "X", "a"), node("Clip", "a,A,B")], [9], {"A": -1.0, "B": 0.7}),
    "quick-gelu": (
        [node("Mul", "X,C", "a"), node("Sigmoid", "a", "b"), node("Mul", "X,b")],
        [64],
        {"C": 1.702},
    ),
    "gelu": spelt_out_gelu(),
    "nearly-gelu": spelt_out_gelu(1.414205, 1.000009, 0.500004),
    "layer-norm": spelt_out_layer_norm(8),
    "long-layer-norm": spelt_out_layer_norm(200),
    "pad-average": (
        [node("Pad", "X,P", "a"), node("AveragePool", "a", kernel_shape=[3, 3])],
        [1, 1, 2, 2],
        {"P": [0, 0, 1, 1] * 2},
    ),
    "pad-max": (
        [node("Pad", "X,P", "a"), node("MaxPool", "a", kernel_shape=[3, 3])],
        [1, 1, 2, 2],
        {"P": [0, 0, 1, 1] * 2},
    ),
}
IN_FLOAT64 = ["scale-matmul-scale", "nearly-nothing", "quick-gelu", "layer-norm"]
IN_FLOAT16 = ["scale-matmul-scale", "div-mul", "quick-gelu", "gelu", "layer-norm"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float32") for name in PATTERNS]
    + [(name, "float64") for name in IN_FLOAT64]
    + [(name, "float16") for name in IN_FLOAT16],
)
def test_fused_patterns(name, dtype):
    nodes, shape, weights = PATTERNS[name]
    ramp = np.linspace(-1, 1, np.prod(shape)).reshape(shape)
    points = [[np.ones(shape)], [-np.ones(shape)], [100 + ramp], [8 * ramp]]
    check_lowering(model(nodes, shape, weights, opset=17, dtype=dtype), inputs=points)


@pytest.mark.parametrize(("weight", "factor", "x"), [(1e25, 1e15, 1e-30), (1e-25, 1e-21, 1e30)])
def test_folded_weights_that_leave_the_range(weight, factor, x):
    shape = [1, 1, 1, 1]
    weights = {"W": np.full(shape, weight), "S": [[[factor]]]}
    check_lowering(model([CONV, node("Mul", "a,S")], shape, weights), inputs=[[np.full(shape, x)]])


def test_float16_constants_that_are_not_rounded():
    nodes = [node("Add", "A,B", "c"), node("Sub", "c,A", "d"), node("Mul", "X,d")]
    check_lowering(model(nodes, [4], {"A": 1000.0, "B": 0.3}, dtype=np.float16))


def test_a_layer_norm_with_another_power_is_refused():
    nodes, shape, weights = spelt_out_layer_norm(8)
    with pytest.raises(InputError, match="central moment"):
        check_lowering(model(nodes, shape, weights | {"T": 4.0}, opset=17))


@pytest.mark.parametrize("scales", [(1.1, 1.1), (2.0, 1.1)])
def test_a_resize_that_keeps_a_size(scales):
    resize = node("Resize", "X,,S", mode="linear")
    check_lowering(model([resize], [1, 1, 4, 4], {"S": [1.0, 1.0, *scales]}))


def test_casts_that_the_runtime_may_drop():
    nodes = [node("Cast", "X", "a", to=10), node("Cast", "a", "b", to=1), node("Sub", "b,X")]
    check_lowering(model(nodes, [16]))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "attributes",
    [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "exclude_outside": 1}],
    ids=str,
)
@pytest.mark.parametrize("places", ["half_pixel", "align_corners", "half_pixel_symmetric"])
def test_the_weights_of_a_long_resize_are_rounded(places, attributes, dtype):
    resize = node("Resize", "X,,,S", coordinate_transformation_mode=places, **attributes)
    shape = [1, 1, 1, 300]
    network = model([resize], shape, {"S": [1, 1, 1, 701]}, opset=19, dtype=dtype)
    stripes = np.arange(300).reshape(shape)
    check_lowering(network, inputs=[[stripes % 2], [stripes % 5 == 0]])


def padded_pool(*before):
    nodes = [*before, node("Pad", f"{'r' if before else 'X'},P", "a")]
    nodes.append(node("MaxPool", "a", kernel_shape=[3, 3]))
    return model(nodes, [1, 1, 1, 1], {"P": [0, 0, 1, 1] * 2})


@pytest.mark.parametrize("element", ["real", "float32"])
def test_a_runtime_that_drops_the_zeros_before_a_max_pool(files, monkeypatch, element):
    ports = f"(declare-input X {element} [1,1,1,1]) (declare-output Y {element} [1,1,1,1])"
    box = ("(>= X[0,0,0,0] -0.5)", "(<= X[0,0,0,0] 2.5)")
    text = query2(f"(declare-network f {ports})", *box, "(<= Y[0,0,0,0] -0.4)")
    options = {"chain": "interval,multipath,exact"}
    if not runtime.drops_zeros_before("MaxPool"):
        assert files.verify(text, padded_pool(), **options).verdict == "unsat"
    monkeypatch.setattr(windows, "drops_zeros_before", lambda pooling: True)
    assert files.verify(text, padded_pool(), **options).verdict != "unsat"
    assert files.verify(text, padded_pool(node("Relu", "X", "r")), **options).verdict == "unsat"
