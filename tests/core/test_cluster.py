"""A real Dask scheduler and two workers on loopback, which cannot see the client's files."""

import contextlib
import json
import shutil
import subprocess
import sys
import time

import pytest

from support import RELU, SUITE, UNRULY, command, dense, install, query, random_layers, run

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cluster(tmp_path):
    """The workers run in another folder, so that the client's relative paths lead nowhere."""
    (home := tmp_path / "cluster").mkdir()
    environment, processes = install(tmp_path, UNRULY), []

    def start(*arguments):
        words = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        words += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", "scheduler.json"]
        processes.append(
            subprocess.Popen(words, cwd=home, env=environment, stderr=subprocess.DEVNULL)
        )

    with contextlib.ExitStack() as stack:
        stack.callback(
            lambda: [(process.terminate(), process.wait()) for process in processes[::-1]]
        )
        start("scheduler", "--port", "0")
        start("worker", "--nthreads", "1", "--no-nanny")
        start("worker", "--nthreads", "1")
        with distributed.Client(scheduler_file=home / "scheduler.json", timeout=60) as client:
            client.wait_for_workers(2, 60)
            address = client.scheduler.address
        yield address, *processes[:2], environment


def test_a_cluster_gives_the_local_results_and_survives_losses(cluster, files):
    address, scheduler, victim, environment = cluster
    here = {"cwd": files.folder, "env": environment}
    files.write(dense(random_layers(3, [2, 8, 8, 3])), "net.onnx")
    files.write("0.3,0.6\n-1,0.25\n0,0\n", "x.csv")
    arguments = ("radius", "net.onnx", "--inputs", "x.csv", "--json")
    local, remote = (run(*arguments, *more, **here) for more in ((), ("--cluster", address)))
    radii = [
        [json.loads(line)["certified"] for line in done.stdout.splitlines()]
        for done in (local, remote)
    ]
    assert radii[0] == radii[1] and len(radii[0]) == 3 and not remote.stderr

    done = run("bench", ".", "--out", files.folder / "suite", "--cluster", address, cwd=SUITE)
    assert done.stdout.split()[-3:-1] == ["12", "0"], done.stderr

    # One instance crashes and one hangs, and then a Dask worker is killed.
    files.write(RELU, "set/net.onnx")
    limits = [7, *(k / 40 for k in range(80)), 8]
    for limit in limits:
        files.write(query([(0, 1)], f"(>= Y_0 {limit})"), f"set/{limit}.vnnlib")
    files.write(
        "".join(f"net.onnx,{k}.vnnlib,{0.5 if k == 8 else 30}\n" for k in limits),
        "set/instances.csv",
    )
    arguments = ("bench", "set", "--out", "out", "--chain", "unruly,fast", "--cluster", address)
    table = files.folder / "out/results.csv"

    def bench_and_kill(part, results):
        with subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, **here) as process:
            while process.poll() is None and not (
                table.exists() and table.read_text().count("\n") > results
            ):
                time.sleep(0.005)
            part.kill()
            return process.communicate(timeout=100)[1].decode(), process.returncode

    assert bench_and_kill(victim, 10)[1] == 0
    verdicts = [line.split(",")[4] for line in table.read_text().splitlines()]
    assert verdicts == ["error", *["sat"] * 41, *["unsat"] * 39, "timeout"]

    shutil.rmtree(table.parent)
    errors, status = bench_and_kill(scheduler, 1)
    assert status == 2 and "Traceback" not in errors and address in errors.splitlines()[-1]
