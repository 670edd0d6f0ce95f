import contextlib
import csv
import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import onnxruntime
import pytest

import polypath
from generate import to_onnx
from polypath.bench import read_instances
from support import RELU, ROOT, SUITE, command, install, model, node, query, random_layers, run

SAT, UNSAT = (query([(-1, 1)], f"(>= Y_0 {limit})") for limit in (0.5, 2))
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


def test_sat_prints_the_assignment(files):
    done = run(
        "verify", files.write(SAT), "--network", f"any={files.write(RELU)}", "--timeout", "5.0"
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert re.fullmatch(r"sat\nX float32 \[1,1\]\n([\d.]+)\nY float32 \[1,1\]\n\1\n", done.stdout)


def test_json_and_paths_with_an_equals_sign(files):
    files.write(RELU, "n=2 a.onnx")
    done = run(
        "verify",
        files.write(UNSAT),
        "--network",
        "n=2 a.onnx",
        "--json",
        "--chain",
        "interval",
        cwd=files.folder,
    )
    result = json.loads(done.stdout)
    assert (result["verdict"], result["decided_by"], result["witness"]) == (
        "unsat",
        "interval",
        None,
    )


def test_serialised_assignments(files):
    done = run(
        "verify",
        files.write(SAT),
        "--network",
        files.write(RELU),
        "--serialise-assignments",
        files.folder / "out",
    )
    assert done.stdout == "sat\n"
    assert onnx.numpy_helper.to_array(onnx.load_tensor(files.folder / "out" / "Y.pb")).item() >= 0.5


def test_bad_input_is_one_line_and_status_2(files):
    path = files.write(SAT[:-1])
    done = run("verify", path, "--network", files.write(RELU))
    assert (done.returncode, done.stdout, done.stderr) == (
        2,
        "",
        f"error: {path}:5: this bracket is never closed\n",
    )


def test_an_easy_query_imports_nothing_heavy(files):
    arguments = command("verify", files.write(UNSAT), "--network", files.write(RELU))
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments[1:]], capture_output=True, text=True
    )
    assert done.stdout == "unsat\n"
    assert not re.findall(
        r"\| +(onnx|scipy|pulp|gurobipy|highspy|rich)$", done.stderr, re.MULTILINE
    )


def test_descriptions(files):
    assert (run("--name").stdout, run("--version").stdout) == (
        "polypath\n",
        f"{polypath.__version__}\n",
    )
    assert {"Relu", "Softmax", "Conv"} <= set(run("supports", "--onnx-operators").stdout.split())
    assert run("supports", "--nonsense").returncode == 2
    listing = run("plugins").stdout
    assert all(
        text in listing
        for text in ("input-split", 'paths = ["area", 0.0, 1.0]', "Presets", "default")
    )
    network = model([node("Tan", "X", "a"), node("Relu", "a", "b"), node("Det", "b")], ["batch", 2])
    shown = run("inspect", files.write(network)).stdout
    assert all(text in shown for text in ("X float32 [?,2]", "node 'a' (Tan)", "node 'Y' (Det)"))


def test_commands_and_faults_of_installed_plugins(tmp_path):
    environment = install(tmp_path, UNRULY)
    assert run("greet", "you", env=environment).stdout == "hello you\n"
    (tmp_path / "extra_plugin.py").write_text("raise ImportError('no luck')")
    done = run("plugins", env=environment)
    assert (done.returncode, done.stderr) == (
        2,
        "error: plugin extra: cannot load extra_plugin: ImportError('no luck')\n",
    )


def test_the_watchdog_answers_for_a_stage_that_hangs(files):
    arguments = (
        "verify",
        files.write(query([(0, 1)], "(>= Y_0 8)")),
        "--network",
        files.write(RELU),
    )
    done = run(*arguments, "--chain", "unruly", "--timeout", 2, env=install(files.folder, UNRULY))
    assert (done.returncode, done.stdout) == (0, "timed-out\n")


def processes_in_session(session):
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat") as file:
            state, _, _, own = file.read().rpartition(")")[2].split()[:4]
            found += [name] * (int(own) == session and state != "Z")
    return found


def eventually(condition):
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.05)
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGKILL", None)]
)
@pytest.mark.parametrize("name", ["verify", "bench"])
def test_signals_leave_no_worker_behind(files, name, number):
    hard = (
        files.write(query([(-1, 1)] * 40, "(>= Y_0 2.5)")),
        files.write(to_onnx(random_layers(0, [40, 60, 60, 60, 1]))),
    )
    if name == "verify":
        arguments, count = (
            ["verify", hard[0], "--network", hard[1], "--cores", 2, "--timeout", 99],
            4,
        )
    else:
        arguments, count = (
            ["bench", files.write(f"{hard[1]},{hard[0]},100", "list.csv"), "--out", files.folder],
            3,
        )
    with subprocess.Popen(
        command(*arguments, "--chain", "input-split"),
        start_new_session=True,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            assert eventually(lambda: len(processes_in_session(process.pid)) >= count)
            time.sleep(0.7 * (name == "bench"))
        finally:
            process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert eventually(lambda: not processes_in_session(process.pid))


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def test_bench_decides_our_suite(tmp_path):
    done = run("bench", SUITE, "--out", tmp_path, "--jobs", 2)
    assert (done.returncode, done.stderr) == (0, "")
    rows = read_rows(tmp_path / "results.csv")
    assert [[row[1], row[2], row[4]] for row in rows] == read_rows(SUITE / "expected.csv")[1:]
    assert len(list(tmp_path.glob("suite/*.counterexample"))) == sum(
        row[4] == "sat" for row in rows
    )
    text = (tmp_path / "suite/pendulum_pendulum_wide_sat.counterexample").read_text()
    assert re.fullmatch(r"sat\n\((\s*\([XY]_\d \S+\)){5}\)\n", text)
    x = np.float32([re.findall(r"X_\d (\S+)\)", text)])
    (y,) = onnxruntime.InferenceSession(SUITE / "onnx/pendulum.onnx").run(None, {"X": x})
    assert abs(x).max() <= 0.5
    assert y.item() >= float(
        re.search(r">= Y_0 (\S+?)\)", (SUITE / "vnnlib/pendulum_wide_sat.vnnlib").read_text())[1]
    )


def test_bench_survives_crashes_and_hangs_and_exits_1_on_a_wrong_verdict(files):
    files.write(RELU, "set/net.onnx")
    for limit in (7, 8, 0.5, 2):
        files.write(query([(0, 1)], f"(>= Y_0 {limit})"), f"set/{limit}.vnnlib")
    files.write(
        "".join(f"net.onnx,{name}.vnnlib,1\n" for name in (7, 8, "missing", 0.5, 2)),
        "set/instances.csv",
    )
    files.write("onnx,vnnlib,verdict\nnet.onnx,2.vnnlib,sat\n", "set/expected.csv")
    out = files.folder / "out"
    done = run(
        "bench",
        files.folder,
        "--out",
        out,
        "--chain",
        "unruly,fast",
        env=install(files.folder, UNRULY),
    )
    assert [row[4] for row in read_rows(out / "results.csv")] == [
        "error",
        "timeout",
        "error",
        "sat",
        "unsat",
    ]
    assert done.returncode == 1
    assert "WRONG: set net.onnx 2.vnnlib" in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "my net.onnx,q.vnnlib,30",
        "\ufeffonnx,vnnlib,timeout\r\n\r\nmy net.onnx,q.vnnlib,30.0\r\n,,\r\n",
        '# a comment\n "my net.onnx" , q.vnnlib , 30 ,\n',
        ".\\my net.onnx,./q.vnnlib,3e1\n",
    ],
)
def test_instance_lists_as_people_save_them(files, text):
    network, packed = files.write("", "my net.onnx"), files.write("", "q.vnnlib.gz")
    files.write("my net.onnx,q.vnnlib.gz,Violated\n", "expected.csv")
    (instance,) = read_instances([files.write(text, "instances.csv")])
    assert (instance.networks, instance.locate(instance.vnnlib)) == (network, packed)
    assert (instance.timeout, instance.expected) == (30, "sat")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.onnx;b.vnnlib;30", ":1: expected onnx,vnnlib,timeout"),
        ("a.onnx,b.vnnlib,30\na.onnx,b.vnnlib,soon", ":2: expected a timeout"),
        ("\"[('f', open('x'))]\",b.vnnlib,30", ":1: expected models as"),
        ("\n", "lists no instance"),
    ],
)
def test_bad_instance_lists(files, text, message):
    with pytest.raises(polypath.InputError, match=message):
        read_instances([files.write(text, "instances.csv")])


def test_the_readmes_example():
    example = re.search(
        r"polypath (verify .*)", (ROOT / "README.md").read_text("utf-8").replace("\\\n", "")
    )
    assert run(*example[1].split(), cwd=ROOT).stdout == "unsat\n"


def test_a_process_that_dies_is_unknown(files):
    arguments = (
        "verify",
        files.write(query([(0, 1)], "(>= Y_0 7)")),
        "--network",
        files.write(RELU),
    )
    done = run(*arguments, "--chain", "unruly", "--timeout", 60, env=install(files.folder, UNRULY))
    assert (done.returncode, done.stdout) == (0, "unknown\n")


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_too_little_memory_is_unknown_with_the_reason(files):
    network = model(
        [
            node("Expand", "X,S", "a"),
            node("Relu", "X", "b"),
            node("Add", "a,b", "c"),
            node("ReduceSum", "c"),
        ],
        [1],
        {"S": [6 * 10**7]},
    )
    done = run("verify", files.write(UNSAT), "--network", files.write(network), "--memory", 50)
    assert (done.returncode, done.stdout) == (0, "unknown\n")
    assert "ran out of memory" in done.stderr
