"""Small models and queries, built in the test that uses them."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import polypath

ROOT = Path(__file__).resolve().parents[1]
SUITE = ROOT / "vnnlib_benchmarks" / "suite"
SHARED = ROOT.parent / "shared"


def node(op, inputs, outputs="Y", **attributes):
    return helper.make_node(op, inputs.split(","), outputs.split(","), **attributes)


def model(nodes, inputs, weights=None, outputs="Y", opset=18, dtype=np.float32):
    """`inputs` is the shape of X, or shapes by name. Python floats become weights of `dtype`."""
    shapes = inputs if isinstance(inputs, dict) else {"X": inputs}
    number = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    arrays = {name: np.asarray(value) for name, value in (weights or {}).items()}
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, number, shape) for name, shape in shapes.items()],
        [helper.make_tensor_value_info(name, number, None) for name in outputs.split(",")],
        [
            numpy_helper.from_array(a.astype(dtype) if a.dtype == float else a, n)
            for n, a in arrays.items()
        ],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, ir_version=8, opset_imports=opsets)


def random_layers(seed, sizes):
    random = np.random.default_rng(seed)
    layers = [
        (random.normal(size=(m, n)) / np.sqrt(m), random.normal(size=n) / 4)
        for m, n in itertools.pairwise(sizes)
    ]
    return [tuple(part.astype(np.float32).astype(float) for part in layer) for layer in layers]


def dense(layers, activation="Relu", shape=None, last=None):
    """From (weights, bias) pairs. `last` is an operator to end with."""
    nodes, weights = [node("Flatten", "X", "h0")], {}
    for k, (matrix, bias) in enumerate(layers):
        weights |= {f"W{k}": np.array(matrix, float), f"B{k}": np.array(bias, float)}
        operator = activation if k + 1 < len(layers) else last or "Identity"
        nodes += [node("Gemm", f"h{k},W{k},B{k}", f"z{k}"), node(operator, f"z{k}", f"h{k + 1}")]
    return model(nodes, shape or [1, len(layers[0][0])], weights, f"h{len(layers)}")


def outputs_of(network, points):
    session = onnxruntime.InferenceSession(network.SerializeToString())
    shape = session.get_inputs()[0].shape
    return np.array([session.run(None, {"X": np.float32(x).reshape(shape)})[0][0] for x in points])


def query(box, condition, outputs=1):
    lines = [f"(declare-const X_{i} Real)" for i in range(len(box))]
    lines += [f"(declare-const Y_{j} Real)" for j in range(outputs)]
    for i, ends in enumerate(box):
        lines += [
            f"(assert ({r} X_{i} {end}))"
            for r, end in zip((">=", "<="), ends, strict=True)
            if end is not None
        ]
    return "\n".join([*lines, f"(assert {condition})" if condition else ""])


def query2(declarations, *conditions):
    return f"(vnnlib-version <2.0>)\n{declarations}\n" + "\n".join(
        f"(assert {c})" for c in conditions
    )


RELU = model([node("Relu", "X")], [1, 1])
IDENTITY = model([node("Identity", "X")], [1, 1])


class Files:
    def __init__(self, folder):
        self.folder, self.count = folder, 0

    def write(self, content, name=None):
        self.count += 1
        is_model = isinstance(content, onnx.ModelProto)
        path = self.folder / (name or f"{self.count}.{'onnx' if is_model else 'vnnlib'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        data = content.SerializeToString() if is_model else content
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    def networks(self, network):
        return (
            {k: self.write(v) for k, v in network.items()}
            if isinstance(network, dict)
            else self.write(network)
        )

    def verify(self, text, network, overruled=False, **options):
        """onnxruntime's last word would hide an unsound bound, so a test has to expect it."""
        options = {"timeout": 30} | options
        result = polypath.verify(self.write(text), self.networks(network), **options)
        assert overruled or result.decided_by != "onnxruntime"
        return result

    def problem(self, text, network, **options):
        return polypath.load_problem(self.write(text), self.networks(network), **options)


def command(*arguments):
    return [sys.executable, "-m", "polypath", *map(str, arguments)]


def run(*arguments, **options):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=120, **options
    )


def plugin(**hooks):
    """A plugin object, from what each hook returns."""
    members = {
        f"polypath_{k}": staticmethod(polypath.hookimpl(lambda v=v: v)) for k, v in hooks.items()
    }
    return type("Plugin", (), members | {"POLYPATH_API": 1})()


def install(folder, source):
    """The environment of a process that finds `source` as the installed plugin `extra`."""
    (folder / "extra_plugin.py").write_text(f"import polypath\nPOLYPATH_API = 1\n{source}")
    (info := folder / "extra-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[polypath]\nextra = extra_plugin\n")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    }


# A stage that crashes on the limit 7 and hangs on 8, and a command.
UNRULY = """
import os, time
class Unruly:
    def run(self, task):
        limit = -task.problem.disjuncts.limit[0, 0]
        if limit == 7:
            os._exit(3)
        if limit == 8:
            time.sleep(600)
@polypath.hookimpl
def polypath_stages():
    return {"unruly": Unruly}
@polypath.hookimpl
def polypath_commands():
    def greet(name: str):
        print("hello", name)
    return {"greet": greet}
"""
