"""Every lowering against onnxruntime."""

import runpy

import numpy as np
import onnxruntime
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from polypath.bounds import Batch, Box
from polypath.machine.numerics import numerics
from polypath.model.files import Model
from polypath.plugin.registry import installed_plugins
from polypath.testing import check_lowering, lowerings
from polypath_plugins.domains.paths import MultiPath
from support import ROOT, model, node

RULES = installed_plugins().lowerings
random = np.random.default_rng(0)


def graph_of(network, rounding=False):
    return lowerings.graph_of(Model("test", network), RULES, rounding)


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays], dtype=float)[None]


def session_of(network):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(network.SerializeToString(), options)


def compare(network, low=-2.0, high=2.0, extremes=True):
    """Values agree, and the bounds that cover float32 rounding hold onnxruntime's values."""
    if extremes:
        check_lowering(network)
    session, draws = session_of(network), np.random.default_rng(1)
    feeds = {
        i.name: draws.uniform(low, high, i.shape).astype(np.float32) for i in session.get_inputs()
    }
    expected, point = session.run(None, feeds), flat(feeds.values())
    with numerics():
        graph, shapes = graph_of(network)
        assert shapes == [value.shape for value in expected]
        np.testing.assert_allclose(graph.evaluate(point)[-1], flat(expected), rtol=2e-4, atol=2e-5)
        graph, _ = graph_of(network, rounding=True)
        for radius in (0, 0.1):
            batch = Batch(
                Box(point - radius, point + radius), np.arange(min(graph.outputs, 20))[None]
            )
            lower_, upper = MultiPath(screen=True).bound(graph, batch).bounds[graph.output]
            assert np.isfinite(upper - lower_).all()
            for _ in range(4):
                near = {
                    k: v
                    + np.float32(0.99 * radius) * draws.choice(np.float32([-1, 0.3, 1]), v.shape)
                    for k, v in feeds.items()
                }
                values = flat(session.run(None, near))
                assert (lower_ <= values).all() and (values <= upper).all()


def weights(**shapes):
    return {name: random.normal(size=shape) for name, shape in shapes.items()}


UNARY = """Abs Atan Ceil Celu Cos Dropout Elu Erf Exp Flatten Floor Gelu GlobalAveragePool
GlobalMaxPool HardSigmoid HardSwish Identity LeakyRelu LogSoftmax Mish Neg ReduceL1 ReduceL2
ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare Relu Round Selu Sigmoid
Sign Sin Softmax Softplus Softsign Squeeze Tanh ThresholdedRelu Transpose"""
POSITIVE = ["Log", "Sqrt", "Reciprocal", "ReduceLogSum", "ReduceProd"]
BINARY = ["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", "Pow"]
WINDOWS = ["Conv", "ConvTranspose", "MaxPool", "AveragePool"]


@pytest.mark.parametrize("op", UNARY.split())
def test_unary(op):
    compare(model([node(op, "X")], [1, 2, 3, 4], opset=20))


@pytest.mark.parametrize("op", POSITIVE)
def test_unary_on_positive_numbers(op):
    compare(model([node(op, "X")], [2, 3]), low=0.5)


@pytest.mark.parametrize("op", BINARY)
@pytest.mark.parametrize("operands", ["X,Z", "X,C", "C,X", "X,X"])
def test_binary(op, operands):
    compare(
        model([node(op, operands)], {"X": [2, 1, 3], "Z": [4, 1]}, {"C": [[0.5], [2.0]]}), low=0.5
    )


def choosing(*nodes):
    return model([*nodes, node("Where", "c,X,Z")], {"X": [2, 3], "Z": [3]}, {"C": [0.5]})


def with_ints(nodes, shape, opset=18, **constants):
    return model(nodes, shape, constants, opset=opset)


BIG = 2**62
NETWORKS = {
    "gemm": model(
        [node("Gemm", "X,W,B", alpha=0.3, beta=-2.0, transA=1, transB=1)],
        [3, 2],
        weights(W=(4, 3), B=(4,)),
    ),
    "gemm-weight-first": model([node("Gemm", "W,X,Z")], {"X": [3, 2], "Z": [1]}, weights(W=(4, 3))),
    "matmul-tokens": model([node("MatMul", "X,W")], [2, 5, 3], weights(W=(3, 4))),
    "matmul-batched-weights": model([node("MatMul", "W,X")], [3, 2], weights(W=(2, 4, 3))),
    "matmul-vectors": model(
        [node("MatMul", "W,X", "a"), node("MatMul", "a,V")], [3], weights(W=(4, 3), V=(4,))
    ),
    "matmul-sparse": model([node("MatMul", "X,W")], [1, 80], {"W": np.eye(80) - np.eye(80, k=3)}),
    "attention": model(
        [
            node("Transpose", "X", "t", perm=[0, 2, 1]),
            node("MatMul", "X,t", "s"),
            node("Softmax", "s", "p"),
            node("MatMul", "p,X"),
        ],
        [2, 3, 2],
    ),
    "normalised-input": model(
        [
            node("Sub", "X,M", "a"),
            node("Div", "a,S", "b"),
            node("Transpose", "b", "c"),
            node("Flatten", "c", "d", axis=0),
            node("MatMul", "d,W"),
        ],
        [2, 3],
        weights(M=(3,), S=(2, 1), W=(6, 2)),
    ),
    "twins": model(
        [node("MatMul", "X,A", "a"), node("Relu", "a", "b"), node("MatMul", "b,B")],
        [1, 2],
        {
            "A": [[1.0, -1, 1, -1, 1], [1, -1, -1, 1, 1]],
            "B": [[0.5], [-0.5], [-0.5], [-0.5], [0.25]],
        },
    ),
    "silu": model([node("Sigmoid", "X", "a"), node("Mul", "a,X")], [5]),
    "conv-batchnorm": model(
        [node("Conv", "X,W,B", "a", strides=[2, 1]), node("BatchNormalization", "a,S,B,M,V")],
        [1, 2, 5, 4],
        weights(W=(3, 2, 2, 2), B=(3,), S=(3,), M=(3,)) | {"V": [0.5, 1, 2]},
    ),
    "conv-scaled-by-place": model(
        [node("Conv", "X,W", "a"), node("Mul", "a,S")],
        [1, 1, 4, 4],
        weights(W=(2, 1, 2, 2), S=(3, 3)),
    ),
    "channels-last": model(
        [
            node("Transpose", "X", "a", perm=[0, 3, 1, 2]),
            node("Conv", "a,W", "b"),
            node("Relu", "b", "c"),
            node("MaxPool", "c", "d", kernel_shape=[2, 2]),
            node("Transpose", "d", perm=[0, 2, 3, 1]),
        ],
        [1, 4, 4, 2],
        weights(W=(3, 2, 2, 2)),
    ),
    "layer-norm": model(
        [node("LayerNormalization", "X,S,B", axis=-1, epsilon=0.5)], [2, 6], weights(S=(6,), B=(6,))
    ),
    "instance-norm": model(
        [node("InstanceNormalization", "X,S,B", epsilon=0.5)], [1, 2, 6], weights(S=(2,), B=(2,))
    ),
    "long-softmax": model([node("Softmax", "X")], [1, 50]),
    "old-softmax": model([node("Softmax", "X", axis=1)], [2, 2, 3], opset=11),
    "prelu": model([node("PRelu", "X,S")], [2, 3], weights(S=(3,))),
    "clip": model(
        [node("Clip", "X,A,B", "a"), node("Clip", "a,,C")], [8], {"A": -1.0, "B": 1.5, "C": 0.5}
    ),
    "old-clip": model([node("Clip", "X", min=-0.5)], [8], opset=9),
    "tanh-gelu": model([node("Gelu", "X", approximate="tanh")], [8], opset=20),
    "powers": model([node("Pow", "X,P")], [2, 4], {"P": [0.0, 1, 2, 3]}),
    "scaler": model(
        [node("Scaler", "X", domain="ai.onnx.ml", offset=[1.0, 2.0], scale=[0.5, 3.0])], [1, 2]
    ),
    "casts": model(
        [node("Cast", "X", "a", to=6), node("Cast", "a", "b", to=11), node("Cast", "b", to=1)], [8]
    ),
    "where-constant": model(
        [node("Where", "M,X,C")], [2, 3], {"M": [True, False, True], "C": [0.5]}
    ),
    **{
        op: choosing(node(op, "X,Z", "c"))
        for op in ("Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal")
    },
    **{
        op: choosing(
            node("Less", "X,Z", "a"),
            node("Less", "C,X", "b"),
            node("Not", "b", "n"),
            node(op, "a,n", "c"),
        )
        for op in ("And", "Or", "Xor")
    },
    "slice": with_ints(
        [node("Slice", "X,S,E,A,T")], [4, 5], S=[-1, 1], E=[-BIG, BIG], A=[1, 0], T=[-2, 2]
    ),
    "old-slice": model([node("Slice", "X", starts=[1], ends=[-1], axes=[1])], [2, 5], opset=9),
    "split-concat": with_ints(
        [
            node("Split", "X", "a,b", axis=1, num_outputs=2),
            node("Relu", "a", "c"),
            node("Concat", "b,C,c,b", axis=-1),
        ],
        [2, 5],
        C=np.ones((2, 1)),
    ),
    "gather": with_ints(
        [node("Gather", "X,I", "a", axis=1), node("GatherElements", "a,J", axis=0)],
        [2, 3],
        I=[[2, -1], [0, 0]],
        J=[[[1, 0]]],
    ),
    "dynamic-shape": with_ints(
        [
            node("Shape", "X", "s", end=1),
            node("Concat", "s,R", "t", axis=0),
            node("Reshape", "X,t", "a"),
            node("Unsqueeze", "a,R", "b"),
            node("Expand", "b,E", "c"),
            node("Tile", "c,T"),
        ],
        [2, 3, 2],
        R=[-1],
        E=[2],
        T=[1, 2, 1],
    ),
    "depth-to-space": model(
        [
            node("DepthToSpace", "X", "a", blocksize=2),
            node("DepthToSpace", "a", blocksize=2, mode="CRD"),
        ],
        [1, 32, 1, 2],
    ),
    "upsample": with_ints([node("Upsample", "X,S")], [1, 2, 2, 3], opset=9, S=[1.0, 1, 2, 2]),
    **{
        f"pad-{mode}": with_ints([node("Pad", "X,P,V", mode=mode)], [3, 4], P=[1, 2, 0, 1], V=1.5)
        for mode in ("constant", "reflect", "edge")
    },
    "size": model([node("Size", "X", "n"), node("Cast", "n", "f", to=1), node("Div", "X,f")], [3]),
    "pad-negative": with_ints([node("Pad", "X,P")], [3, 4], P=[-1, 2, 0, -2]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_networks(name):
    compare(NETWORKS[name])


def compare_if_valid(network):
    try:
        session = session_of(network)
        (result,) = session.run(None, {"X": np.zeros(session.get_inputs()[0].shape, np.float32)})
    except Exception:
        assume(False)
    assume(result.size)
    compare(network, extremes=network.graph.node[0].op_type == "Resize")


@given(st.sampled_from(WINDOWS), st.integers(1, 3), st.data())
def test_windows_with_random_attributes(op, rank, data):
    def each(least, most, count=rank):
        return data.draw(st.lists(st.integers(least, most), min_size=count, max_size=count))

    kernel, group = each(1, 3), data.draw(st.integers(1, 2))
    attributes = {"kernel_shape": kernel, "strides": each(1, 3)}
    if padding := data.draw(st.sampled_from([None, None, "SAME_UPPER", "SAME_LOWER", "VALID"])):
        assume(
            padding == "VALID"
            or all(s <= k for s, k in zip(attributes["strides"], kernel, strict=True))
        )
        attributes["auto_pad"] = padding
    else:
        attributes |= {
            "pads": [min(p, k - 1) for p, k in zip(each(0, 2, 2 * rank), kernel * 2, strict=True)],
            "dilations": each(1, 2),
        }
    shape = [data.draw(st.integers(1, 2)), 2 * group, *each(5, 7 - rank // 2)]
    if op.startswith("Conv"):
        channels = (3 * group, 2) if op == "Conv" else (2 * group, 3)
        compare_if_valid(
            model(
                [node(op, "X,W,B", group=group, **attributes)],
                shape,
                weights(W=(*channels, *kernel), B=(3 * group,)),
            )
        )
    else:
        attributes |= {"ceil_mode": 0 if padding else each(0, 1)[0]} | (
            {"count_include_pad": each(0, 1)[0]} if op == "AveragePool" else {}
        )
        compare_if_valid(model([node(op, "X", **attributes)], shape, opset=19))


@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]),
    st.sampled_from(
        [("X,,S", [1.0, 1, 2, 1.5]), ("X,,S", [1.0, 1, 0.6, 3]), ("X,,,S", [1, 2, 7, 3])]
    ),
)
def test_resize_with_random_attributes(mode, coordinates, setting):
    compare_if_valid(
        model(
            [node("Resize", setting[0], mode=mode, coordinate_transformation_mode=coordinates)],
            [1, 2, 4, 5],
            {"S": setting[1]},
        )
    )


@given(
    st.sampled_from(["ReduceSum", "ReduceMax", "ReduceMean"]),
    st.lists(st.integers(-3, -1), unique=True),
    st.integers(0, 1),
)
def test_reductions_with_random_axes(op, axes, keep):
    compare(
        model([node(op, "X,A", keepdims=keep)], [2, 3, 4], {"A": np.array(axes, np.int64)}),
        extremes=False,
    )


def test_every_lowering_in_the_registry_is_among_these():
    tested = {n.op_type for network in NETWORKS.values() for n in network.graph.node}
    tested |= {*UNARY.split(), *POSITIVE, *BINARY, *WINDOWS, "Resize"}
    assert set(RULES) <= tested


def test_the_node_cases_that_come_with_onnx():
    script = ROOT / "vnnlib_benchmarks" / "node_tests.py"
    results = list(runpy.run_path(str(script))["outcomes"]())
    assert not [result for result in results if result.kind in ("misses", "crashes")]
    assert sum(result.kind == "contains" for result in results) > 1200
