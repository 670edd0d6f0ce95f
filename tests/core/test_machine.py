"""Time limits, threads, pools, and processes that go wrong."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import polypath
import threads
from polypath.machine import capacity
from polypath.machine.budget import Budget, OutOfTime
from polypath.machine.calls import call, in_this_process
from polypath.machine.executors import Local, Lost, local
from polypath.machine.numerics import numerics
from support import RELU, UNRULY, command, dense, install, query, random_layers, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's files and signals")

SAT, UNSAT, HANGS = (query([(0, 1)], f"(>= Y_0 {limit})") for limit in (0.5, 2, 8))

# A domain and a lowering that never come back, as a huge model's steps would not in time.
STUCK = """
import time
class Stuck:
    def bound(self, graph, batch):
        time.sleep(600)
@polypath.hookimpl
def polypath_domains():
    return {"stuck": Stuck}
@polypath.hookimpl
def polypath_lowerings():
    return {"Tan": lambda node, x: time.sleep(600)}
"""


def script(text, files, **options):
    """Its output, from a process that has no other threads."""
    done = subprocess.run(
        [sys.executable, "-c", "import polypath\n" + textwrap.dedent(text)],
        capture_output=True,
        text=True,
        timeout=120,
        cwd=files.folder,
        **options,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_calls_from_four_threads_end_and_leave_blas_alone():
    before = [library["num_threads"] for library in threadpool_info()]
    results = threads.run(8, 4)
    assert {(result.verdict, result.decided_by) for result in results} == {("unsat", "milp")}
    assert [library["num_threads"] for library in threadpool_info()] == before


def test_a_pool_ignored_children_and_the_users_own_highs(files):
    for name, content in (("net.onnx", dense(random_layers(0, [2, 6, 3]))), ("relu.onnx", RELU)):
        files.write(content, name)
    files.write(query([(-1, 1)], "(>= Y_0 0.5)"), "q.vnnlib")
    text = """
        import highspy, multiprocessing, signal, numpy as np
        def radii(_):
            return [f.certified for f in polypath.radius("net.onnx", np.eye(2), chain="deeppoly")]
        here = radii(0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(radii, [0, 1]) == [here, here], min(here) > 0)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        def theirs():
            highs = highspy.Highs()
            highs.silent()
            highs.setOptionValue("threads", 2)
            highs.minimize(highs.addVariable(1, 2))
            return highs.getObjectiveValue()
        def ours(**options):
            chain = [{"name": "milp", "solver": "highs"}]
            return polypath.verify("q.vnnlib", "relu.onnx", chain=chain, **options).verdict
        inside = polypath.Registry()
        print(ours(registry=inside), theirs(), ours(registry=inside), ours(), theirs())
        print(radii(0) == here)
    """
    assert script(text, files) == "True True\nsat 1.0 sat sat 1.0\nTrue\n"


def test_functions_keep_their_limit_and_the_best_they_have(files):
    layers = random_layers(0, [2, 6, 3])
    files.write(dense(layers), "net.onnx")
    files.write(dense(layers, "Tan"), "slow.onnx")
    files.write(query([(0, 1)] * 2, "(>= Y_0 9)", 3), "q.vnnlib")
    text = """
        import json, numpy as np
        x, brief = np.eye(2), {"timeout": 0.7}
        for found in [
            polypath.query_bounds("q.vnnlib", "net.onnx", chain="interval"),
            polypath.query_bounds("q.vnnlib", "net.onnx", chain="stuck", **brief),
            *polypath.input_bounds("net.onnx", x, 0.1, chain="interval", cores=1),
            *polypath.input_bounds("net.onnx", x, 0.1, chain="stuck", cores=1, **brief),
            *polypath.radius("net.onnx", x[:1], chain="interval,stuck", **brief),
            *polypath.certify("slow.onnx", x[:1], 0.1, **brief),
            polypath.verify("q.vnnlib", "slow.onnx", **brief),
        ]:
            print(json.dumps(found.as_json()))
    """
    lines = script(text, files, env=install(files.folder, STUCK)).splitlines()
    cheap, cut, *around, radius, decision, result = map(json.loads, lines)
    for whole, stopped in [(cheap, cut), *zip(around[:2], around[2:], strict=True)]:
        assert (whole["note"], stopped["note"]) == ("", "timed out")
        assert (stopped["lower"], stopped["upper"]) == (whole["lower"], whole["upper"])
    assert radius["certified"] > 0 and radius["note"] == "timed out"
    assert decision["verdict"] == "unknown" and "timed out" in decision["note"]
    assert result["verdict"] == "timed-out" and "compiling" in result["reason"]


def test_a_large_modules_export_is_within_the_limit(files):
    pytest.importorskip("torch")
    text = """
        import time, torch
        class Slow(torch.nn.Linear):
            def forward(self, x):
                time.sleep(600)
        claim = polypath.Property(1, 1)
        claim.assume(claim.x >= 0, claim.x <= 1).prove(claim.y[0] < 99)
        print(polypath.verify(claim, Slow(1, 1 << 20), timeout=0.5).verdict)
    """
    assert script(text, files) == "timed-out\n"


def test_a_domain_without_time_is_no_looser_than_intervals(files):
    path = files.write(query([(-1, 1)] * 2, "(>= Y_0 9)", 3))
    problem = polypath.load_problem(path, dense(random_layers(0, [2, 6, 6, 6, 3])))
    region, registry = problem.region(np.zeros(1, int)), polypath.Registry()
    batch = polypath.bounds.Batch(region, np.zeros((1, 1), int), {}, Budget(deadline=0))
    with numerics():
        cut, cheap = (
            registry.make("domains", name).bound(problem.graph, batch).bounds[problem.graph.output]
            for name in ("multipath", "interval")
        )
    assert (cut.lower >= cheap.lower).all() and (cut.upper <= cheap.upper).all()


def test_json_at_the_limit_has_the_stages_so_far(files):
    arguments = ("verify", files.write(HANGS.replace("1))", "9))")), "--network", files.write(RELU))
    arguments += ("--chain", "interval,unruly", "--timeout", 3, "--json")
    result = json.loads(run(*arguments, env=install(files.folder, UNRULY)).stdout)
    assert (result["verdict"], result["query_version"]) == ("timed-out", "1.0")
    assert [stage["name"] for stage in result["stages"]] == ["interval", "unruly"]
    assert result["seconds"] >= result["stages"][1]["seconds"] > 0


def test_a_worker_is_held_to_its_memory():
    with pytest.raises(MemoryError):
        call(partial(bytearray, 1 << 30), Budget(memory=1 << 20))
    assert call(partial(np.searchsorted, [1, 2], 2), Budget()) == 1


def test_a_kept_worker_follows_its_caller_and_is_replaced_if_killed(tmp_path, monkeypatch):
    first = call(os.getpid, Budget())
    monkeypatch.chdir(tmp_path)
    assert call(os.getcwd, Budget()) == str(tmp_path)
    os.kill(first, signal.SIGKILL)
    assert call(os.getpid, Budget()) not in (first, os.getpid())
    assert call(partial(time.sleep, 600), Budget().within(0.1)).hung
    with in_this_process():
        assert call(os.getpid, Budget()) == os.getpid()


def test_a_worker_killed_as_it_starts_costs_only_its_item(monkeypatch):
    start = local.start_worker

    def killed_once(*arguments):
        monkeypatch.setattr(local, "start_worker", start)
        worker = start(*arguments)
        worker._worker.kill()
        return worker

    monkeypatch.setattr(local, "start_worker", killed_once)
    outcomes = dict(Local(1, Budget()).map("{} {}".format, [("a", 60), ("b", 60)]))
    assert isinstance(outcomes["a"], Lost) and outcomes["b"] == f"b {Budget()}"


@pytest.mark.parametrize(
    ("membership", "contents", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_a_cgroups_quota_limits_the_cores(files, monkeypatch, membership, contents, cores):
    for name, text in contents.items():
        files.write(text, name)
    monkeypatch.setattr(capacity, "_MEMBERSHIP", files.write(membership, "own"))
    monkeypatch.setattr(capacity, "_CGROUPS", files.folder)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert capacity.available_cores() == cores


def test_no_solver_starts_without_time():
    from polypath_plugins.solvers import programs

    for solve in (programs.solve_gurobi, programs.solve_highs):
        with pytest.raises(OutOfTime):
            solve(SimpleNamespace(problem=SimpleNamespace(solve=None)), 0.0, Budget(deadline=0))


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_an_answer_that_cannot_be_written_is_one_line(files, redirection):
    arguments = command("verify", files.write(SAT), "--network", files.write(RELU))
    shell = ["sh", "-c", f'"$@" {redirection}', "sh", *arguments]
    done = subprocess.run(shell, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), done.stderr[:6]) == (2, 1, "error:")


def test_a_folder_name_in_latin_1(tmp_path):
    strict = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    done = run("examples", tmp_path / os.fsdecode(b"caf\xe9"), env=strict)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_repeated_option_is_refused():
    done = run("radius", "m.onnx", "--inputs", "x.csv", "--chain", "lp", "--chain=interval")
    assert (done.returncode, done.stderr[:43]) == (2, "error: --chain: it is given more than once,")


def test_no_stale_witness_is_left(files):
    mine, network = files.write("notes", "out/mine.pb"), files.write(RELU)

    def saved(text, folder):
        return run("verify", files.write(text), "--network", network, "--assignments", folder)

    assert saved(SAT, mine.parent).stdout == "sat\n" and (mine.parent / "X.pb").exists()
    assert saved(UNSAT, mine.parent).stdout == "unsat\n"
    assert list(mine.parent.iterdir()) == [mine]
    assert "expected a folder" in saved("not even read", mine / "below").stderr
