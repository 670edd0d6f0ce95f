import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import onnx
import pytest

import polypath
from generate import to_onnx
from support import RELU, UNRULY, command, install, model, node, query, random_layers, run

SAT, UNSAT = (query([(-1, 1)], f"(>= Y_0 {limit})") for limit in (0.5, 2))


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
            state, _, _, its_session = file.read().rpartition(")")[2].split()[:4]
            if int(its_session) == session and state != "Z":
                found.append(name)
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
        # A shell's background job passes on that it ignores this signal.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert eventually(lambda: len(processes_in_session(process.pid)) >= count)
            time.sleep(0.7 * (name == "bench"))
        finally:
            process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert eventually(lambda: not processes_in_session(process.pid))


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
