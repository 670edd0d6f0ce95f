import gzip

import numpy as np
import onnx
import pytest

import polypath
from polypath import InputError
from polypath.model.files import read_model
from support import RELU, model, node, outputs_of, plugin, query

NNET = "// |x| + 0.5\n2,1,1,2,\n1,2,1,\n0,\n-9,\n9,\n0,0,\n1,1,\n1.0,\n-1.0,\n0,\n0,\n1,1,\n0.5,\n"
GEMM = [node("Gemm", "X,W,B", name="dense")]
WEIGHTS = {"W": np.full((2, 1), 1.5), "B": [0.25]}
TWO = query([(0, 1), (0, 1)], "(>= Y_0 3.2)")


@pytest.mark.parametrize(
    "text",
    [NNET, "\ufeff" + NNET.replace("\n", "\r\n\r\n"), NNET.replace(",\n", "\n").replace(",", ", ")],
)
@pytest.mark.parametrize("name", ["net.nnet", "net.nnet.gz"])
def test_nnet(files, text, name):
    path = files.write(gzip.compress(text.encode()) if name.endswith("gz") else text, name)
    for limit, verdict in ((2.4, "sat"), (2.6, "unsat")):
        assert (
            polypath.verify(files.write(query([(-2, 1)], f"(>= Y_0 {limit})")), path).verdict
            == verdict
        )


def nnet_outputs(path, units, points):
    return outputs_of(read_model(path, units).proto, np.array(points)[:, None]).ravel().tolist()


def test_a_nnet_header_that_normalises_needs_its_units_said(files):
    path = files.write(NNET.replace("0,0,\n1,1,", "1,10,\n2,4,"), "net.nnet")
    with pytest.raises(InputError, match=r"ambiguous.*--nnet-units raw"):
        polypath.verify(files.write(query([(0, 1)], "")), path)
    assert nnet_outputs(path, "normalised", [-20, 3]) == [20.5, 3.5]
    # 4 (|(clip(x, -9, 9) - 1) / 2| + 0.5) + 10
    assert nnet_outputs(path, "raw", [-20, 3, 20]) == [32, 16, 28]
    (found,) = polypath.input_bounds(path, [8.0], 4, nnet_units="raw")
    assert [*found.lower, *found.upper] == pytest.approx([18, 28], abs=1e-4)
    with pytest.raises(InputError, match="expected raw or normalised"):
        read_model(path, "normalized")


def test_a_nnet_header_that_only_has_limits_is_applied(files):
    path = files.write(NNET, "net.nnet")
    assert nnet_outputs(path, None, [-20, 3]) == [9.5, 3.5]
    assert nnet_outputs(path, "normalised", [-20, 3]) == [20.5, 3.5]


def test_a_nnet_header_may_limit_some_inputs_only(files):
    text = "1,2,1,2,\n2,1,\n0,\n0,-3.4028235e+38,\ninf,1,\n0,0,0,\n1,1,1,\n1,1,\n0,\n"
    (found,) = polypath.input_bounds(files.write(text, "net.nnet"), [0.0, 0.0], 2)
    assert [*found.lower, *found.upper] == pytest.approx([-2, 3], abs=1e-4)


@pytest.mark.parametrize(
    ("header", "message"),
    [("1,\n2,", "expected 2 numbers for the header's means"), ("0,0,\n0,1,", "no range 0")],
)
def test_a_bad_nnet_header_matters_only_if_it_is_applied(files, header, message):
    path = files.write(NNET.replace("0,0,\n1,1,", header), "net.nnet")
    assert nnet_outputs(path, "normalised", [3]) == [3.5]
    with pytest.raises(InputError, match=message):
        read_model(path, "raw")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NNET[:-5], ":13: the file ends before layer 2's biases"),
        (NNET.replace("-1.0,", "-1.0,2,"), ":10: expected 1 numbers"),
        (NNET.replace("-1.0,", "nan,"), ":10: layer 1's weights must be finite"),
        (NNET.replace("-1.0,", "x,"), ":10: layer 1's weights: could not convert"),
        (NNET + "1,\n", ":15: more numbers"),
    ],
)
def test_bad_nnet(files, text, message):
    with pytest.raises(InputError, match=message):
        polypath.verify(files.write(query([(0, 1)], "")), files.write(text, "net.nnet"))


def test_external_data_is_read_but_only_from_the_models_folder(files):
    path = files.folder / "inner" / "net.onnx"
    path.parent.mkdir()
    onnx.save(
        model(GEMM, [1, 2], WEIGHTS),
        path,
        save_as_external_data=True,
        location="w.bin",
        size_threshold=0,
    )
    assert polypath.verify(files.write(TWO), path).witness[1].value.item() >= 3.2
    moved = path.with_name("w.bin").rename(files.folder / "w.bin")
    with pytest.raises(InputError, match=r"external data 'w\.bin' of W: No such file"):
        polypath.verify(files.write(TWO), path)
    path.with_name("w.bin").symlink_to(moved)
    with pytest.raises(InputError, match="outside the model's folder"):
        polypath.verify(files.write(TWO), path)


def test_old_models_with_weights_among_their_inputs_and_dynamic_batches(files):
    network = model(GEMM, {"W": [2, 1], "X": ["batch", 2], "B": [1]}, WEIGHTS, opset=8)
    assert files.verify(TWO.replace("3.2", "3.3"), network).verdict == "unsat"
    assert files.verify(TWO, network).witness[0].value.shape == (1, 2)


def test_local_functions(files):
    network = model([node("Twice", "X", domain="mine")], [1, 1])
    opsets = [onnx.helper.make_opsetid("", 18)]
    network.functions.append(
        onnx.helper.make_function("mine", "Twice", ["a"], ["b"], [node("Add", "a,a", "b")], opsets)
    )
    network.opset_import.add(domain="mine", version=1)
    assert files.verify(query([(0, 1)], "(> Y_0 2.1)"), network).verdict == "unsat"


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (model(GEMM, [1, 2], WEIGHTS).SerializeToString()[:50], "damaged"),
        (b"", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:a86f\n", "Git LFS pointer"),
        (model(GEMM, [1, 2], WEIGHTS | {"B": [np.nan]}), r"node 'dense' \(Gemm\): 'B' holds NaN"),
        (
            model(GEMM, [1, 2], WEIGHTS | {"W": np.ones((3, 1))}),
            r"node 'dense' \(Gemm\): cannot multiply",
        ),
        (model(GEMM, [1, 2], {"W": np.ones((2, 1))}), "no earlier node computes the tensor 'B'"),
        (model(GEMM, [1, 3], WEIGHTS), "2 inputs X_i declared, but the input is X float32"),
        (model([node("Relu", "X")], [1, 2]), "1 outputs Y_j declared, but the output has 2"),
        (
            model([node("Det", "X", "a"), node("Tan", "a")], [1, 2]),
            r"\(Det\): the operator is unsupported; so are Tan",
        ),
        (
            model([node("RandomUniform", "", "a", shape=[1]), node("Add", "X,a")], [1, 2]),
            "RandomUniform",
        ),
        (model([node("Expand", "X,S")], [1, 2], {"S": [1 << 20, 1 << 20, 2]}), "exceeds the limit"),
    ],
)
def test_bad_models(files, network, message):
    with pytest.raises(InputError, match=message):
        polypath.verify(files.write(TWO), files.write(network, "bad.onnx"))


def test_a_wrong_lowering_is_refused(files):
    registry = polypath.Registry({"wrong": plugin(lowerings={"Tan": lambda node, x: x})})
    with pytest.raises(InputError, match=r"would misread this model.*onnxruntime gives"):
        files.verify(
            query([(0, 1)], "(>= Y_0 1.2)"), model([node("Tan", "X")], [1, 1]), registry=registry
        )


def test_missing_file(files):
    with pytest.raises(InputError, match=r"nowhere\.vnnlib: No such file"):
        polypath.verify(files.folder / "nowhere.vnnlib", files.write(RELU))
