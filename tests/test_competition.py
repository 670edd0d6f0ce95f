"""The VNN-COMP scripts, driven and judged as the competition does it."""

import gzip
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from support import ROOT, dense, outputs_of, query, query2, random_layers

FIRST, SECOND = (dense(random_layers(seed, [2, 6, 1])) for seed in (0, 1))
LIMIT = round(float(outputs_of(FIRST, [[0.1, 0.7]]).item()), 3) - 0.01
F = "(declare-network f (declare-input U float32 [1,2]) (declare-output V float32 [1,1]))"
G = "(declare-network g {} (declare-input P float32 [1,2]) (declare-output Q float32 [1,1]))"
BOX = ["(>= U[0,0] 0.1)", "(<= U[0,0] 0.1)", "(>= U[0,1] 0.3)", "(<= U[0,1] 0.7)"]
TIED = [
    *BOX,
    "(== U[0,0] P[0,0])",
    "(== U[0,1] P[0,1])",
    "(or (> V[0,0] Q[0,0]) (< V[0,0] Q[0,0]))",
]


@pytest.fixture
def compete(files):
    for name, network in {"a": FIRST, "b": SECOND}.items():
        files.write(gzip.compress(network.SerializeToString()), f"my set/{name}.onnx.gz")

    def script(name, *arguments):
        own = [ROOT / "vnnlib_benchmarks" / name, "v1", "some_category", *arguments]
        environment = os.environ | {"POLYPATH_VENV": sys.prefix}
        done = subprocess.run(own, cwd=files.folder, env=environment, stdin=subprocess.DEVNULL)
        assert done.returncode == 0

    def compete(onnx, text, timeout="60.0"):
        files.write(text, "my set/q.vnnlib")
        result = files.write("", "out.txt")
        script("prepare_instance.sh", onnx, "my set/q.vnnlib")
        script("run_instance.sh", onnx, "my set/q.vnnlib", "out.txt", timeout)
        return result.read_text().splitlines()

    return compete


def in_box(x):
    """NumPy rounds each bound to float32, as the competition's checker does."""
    return x[0] == 0.1 and 0.3 <= x[1] <= 0.7


def test_version_1(compete):
    box = [(0.1, 0.1), (0.3, 0.7)]
    verdict, *rest = compete("my set/a.onnx", query(box, f"(>= Y_0 {LIMIT})"))
    assert verdict == "sat" and re.fullmatch(r"\((\s*\([XY]_\d+ \S+\))+\)", "".join(rest))
    names, values = zip(*re.findall(r"\((\w+) ([^)]+)\)", "".join(rest)), strict=True)
    x = np.float32(values[:2])
    assert names == ("X_0", "X_1", "Y_0") and in_box(x) and outputs_of(FIRST, [x]).item() >= LIMIT
    assert compete("my set/a.onnx", query(box, "(>= Y_0 100)")) == ["unsat"]
    assert compete("my set/a.onnx", query(box, "(>= Y_0 100)"), "0") == ["timeout"]
    assert compete("my set/none.onnx", query(box, "(>= Y_0 100)")) == ["error"]


def test_version_2_with_one_network_and_with_two(compete):
    lines = compete("my set/a.onnx", query2(F, *BOX, f"(> V[0,0] {LIMIT})"))
    assert (lines[:2], lines[4], len(lines)) == (["sat", "U float32 [1,2]"], "V float32 [1,1]", 6)
    assert in_box(x := np.float32(lines[2:4])) and outputs_of(FIRST, [x]) > LIMIT

    both = "[('f', 'my set/a.onnx'), ('g', 'my set/{}.onnx')]"
    lines = compete(both.format("b"), query2(F + G.format("(isomorphic-to f)"), *TIED))
    assert [line[0] for line in lines if "float32" in line] == list("UVPQ") and len(lines) == 11
    u, p = np.float32(lines[2:4]), np.float32(lines[7:9])
    assert in_box(u) and (u == p).all() and outputs_of(FIRST, [u]) != outputs_of(SECOND, [p])

    apart = [*TIED[:-1], "(> (- V[0,0] Q[0,0]) 0.01)"]
    assert compete(both.format("a"), query2(F + G.format("(equal-to f)"), *apart)) == ["unsat"]
