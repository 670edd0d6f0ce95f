"""`bench` and `report` lose no result, and make none up."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import polypath
from polypath.bench import read_instances
from polypath.bench.comparison import Comparison
from support import IDENTITY, RELU, ROOT, command, install, query, query2, run

# It crashes on the limit 2, and its process dies while there is a file called `kill`.
FLAKY = """
import os
class Flaky:
    def run(self, task):
        if os.path.exists("kill"):
            os._exit(9)
        if task.problem.disjuncts.limit[0, 0] < -1.5:
            raise ZeroDivisionError("oops")
@polypath.hookimpl
def polypath_stages():
    return {"flaky": Flaky}
"""


class Bench:
    """A family with `a`, which is sat, and `b`, which is unsat."""

    def __init__(self, files, family="set"):
        self.files, self.family, self.environment = files, family, None
        self.out = files.folder / "out"
        self.write(RELU, "net.onnx")
        self.write("net.onnx,a.vnnlib,30\nnet.onnx,b.vnnlib,30\n", "instances.csv")
        self.ask("a", 0.5)
        self.ask("b", 2)

    def write(self, content, name):
        return self.files.write(content, f"{self.family}/{name}")

    def ask(self, name, limit):
        self.write(query([(0, 1)], f"(>= Y_0 {limit})"), f"{name}.vnnlib")

    def __call__(self, *options, out="out"):
        place = {"cwd": self.files.folder, "env": self.environment}
        return run("bench", self.family, "--out", out, *options, **place)

    def verdicts(self):
        with (self.out / "results.csv").open(newline="", encoding="utf-8") as file:
            return [row[4] for row in csv.reader(file)]

    def entries(self):
        lines = (self.out / "journal.jsonl").read_text().splitlines()[1:]
        return {entry["vnnlib"][0]: entry for entry in map(json.loads, lines)}

    def contents(self):
        return {path: path.read_bytes() for path in self.out.rglob("*") if path.is_file()}


@pytest.fixture
def bench(files):
    return Bench(files)


def test_a_filter_leaves_all_other_results_alone(bench):
    bench()
    before, witness = bench.entries(), bench.out / "set/net_a.counterexample"
    for option, seconds in (("--refresh", 60), ("--overwrite", 70)):
        assert bench("--match", "b.vnnlib", "--timeout", seconds, option).returncode == 0
        assert bench.entries()["b"]["timeout"] == seconds
        assert bench.entries()["a"] == before["a"] and witness.exists()
    assert bench.verdicts() == ["sat", "unsat"]


def test_a_run_that_cannot_work_replaces_nothing(bench):
    bench()
    before = bench.contents()
    for options in [
        ("--device", "gpu"),
        ("--device", "cuda:99"),  # only a worker finds that out
        ("--chain", "fast", "--match", "b.vnnlib"),  # it would have to drop `a`, or mix two runs
    ]:
        done = bench("--overwrite", *options)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
        assert bench.contents() == before
    (bench.files.folder / "set/net.onnx").unlink()
    for option in ("--refresh", "--overwrite"):
        done = bench(option)
        assert done.returncode == 2 and "kept" in done.stderr and bench.contents() == before


def test_failures_are_shown_and_tried_again_and_plugins_have_versions(bench):
    home, chain = bench.files.folder, ("--chain", "flaky,fast")
    bench.environment = install(home, FLAKY)
    (home / "kill").touch()
    done = bench(*chain)
    assert (done.returncode, bench.verdicts()) == (2, ["error", "error"])
    assert "nothing was checked" in done.stderr
    (home / "kill").unlink()
    for _ in ("at once", "and when the results are from before"):
        done = bench(*chain)
        assert (done.returncode, bench.verdicts()) == (0, ["sat", "unsat"])
        assert re.search("stage flaky of plugin extra.*oops", done.stderr)
    assert re.search("Stages that crashed\n.*\nout +1 .*oops", run("report", bench.out).stdout)
    assert bench("--chain", "flaky", "--match", "b.vnnlib", out="alone").returncode == 2
    (home / "extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 2\n")
    assert "another version of plugin extra (1, and now 2)" in bench(*chain).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the limit stands in for a full disk")
def test_a_short_write_to_the_journal_is_an_error(bench):
    import resource

    bench()
    most = (bench.out / "journal.jsonl").stat().st_size - 100  # within the last line
    shutil.rmtree(bench.out)
    done = subprocess.run(
        command("bench", bench.files.folder / "set", "--out", bench.out),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most, most)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "too large" in done.stderr
    assert bench().stderr == "1 of 2 results are from before\n"
    assert bench.verdicts() == ["sat", "unsat"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("onnx/net.onnx,a.vnnlib,sat\n", "no row names a listed instance"),
        ("onnx,vnnlib,verdict\n", "no row names a listed instance"),
        ("net.onnx,a.vnnlib,sat\n./net.onnx,a.vnnlib,unsat\n", ":2: unsat here, but sat in line 1"),
        ('net.onnx,a.vnnlib,sat,"why\nnet.onnx,b.vnnlib,sat\n', "quotation mark"),
    ],
)
def test_expectations_that_would_check_nothing_are_refused(bench, text, message):
    with pytest.raises(polypath.InputError, match=message):
        read_instances([bench.write(text, "expected.csv").parent])


def test_a_mistyped_expectation_is_pointed_out(bench):
    text = 'net.onnx,B.vnnlib,sat\nnet.onnx,a.vnnlib,sat,"a note\nof two lines"\n'
    path, heard = bench.write(text, "expected.csv"), []
    assert [i.expected for i in read_instances([path.parent], warn=heard.append)] == ["sat", None]
    assert "expected.csv:1: this row names no listed instance" in str(*heard)


def test_names_may_start_like_a_comment(bench):
    bench.write(RELU, "#1.onnx")
    bench.write("# a note\n#1.onnx,a.vnnlib,30\n#net.onnx,b.vnnlib,30\n", "instances.csv")
    path = bench.write("# a note\n#1.onnx,a.vnnlib,sat\n", "expected.csv")
    assert [(i.onnx, i.expected) for i in read_instances([path.parent])] == [("#1.onnx", "sat")]
    table = bench.files.write("# a note\n#set,#1.onnx,a.vnnlib,0,sat,1\n", "theirs.csv")
    assert [key.category for key in Comparison([table]).instances] == ["#set"]


def test_counterexamples_are_as_the_scorer_wants_them(bench):
    declarations = (
        "(declare-network f (declare-input U float32 [1,1]) (declare-output V float32 [1,1]))"
        "(declare-network g (declare-input P float32 [1,1]) (declare-output Q float32 [1,1]))"
    )
    conditions = ("(== U[0,0] -1.0)", "(== P[0,0] -1.0)", "(> V[0,0] Q[0,0])")
    bench.write(query2(declarations, *conditions), "two.vnnlib")
    bench.write(IDENTITY, "other (é).onnx")
    both = "[('f', 'net.onnx'), ('g', 'other (é).onnx')]"
    bench.write(f'other (é).onnx,a.vnnlib,30\n"{both}",two.vnnlib,30\n', "instances.csv")
    bench.write(f'"{both.replace(", ", ",")}",two.vnnlib,sat\n', "expected.csv")
    assert bench().stdout.split()[-3:-1] == ["1", "0"]  # right and wrong
    text = (bench.out / "set/other (é)_a.counterexample").read_text()
    x, y = np.float32(re.fullmatch(r"\(\(X_0 (\S+)\)\s+\(Y_0 (\S+)\)\)\n", text).groups())
    assert 0.5 <= x == y <= 1
    lines = (bench.out / "set/f_g_two.counterexample").read_text().splitlines()
    assert lines[:2] == ["U float32 [1,1]", "-1.0"] and len(lines) == 8


def test_nnet_units_reach_the_reader_and_are_not_mixed(bench):
    header = "2,1,1,1\n1,1,1\n0\n-10\n10\n0,5\n1,1\n"  # in raw units, 5 is added to the output
    bench.write(header + "1\n0\n1\n0\n", "net.nnet")
    bench.write("net.onnx,a.vnnlib,30\nnet.nnet,b.vnnlib,30\n", "instances.csv")
    assert "--nnet-units" in bench().stderr and bench.verdicts() == ["sat", "error"]
    assert (bench("--nnet-units", "raw").returncode, bench.verdicts()) == (0, ["sat", "sat"])
    assert "another --nnet-units" in bench("--nnet-units", "normalised").stderr
    bench("--nnet-units", "normalised", "--overwrite")
    assert bench.verdicts() == ["sat", "unsat"]


def test_the_report_judges_each_answer_by_the_files_that_it_is_about(bench):
    home = bench.files.folder
    bench.write("net.onnx,a.vnnlib,sat\n", "expected.csv")
    bench(out="before")
    bench.ask("a", 3)
    bench.write("net.onnx,a.vnnlib,unsat\n", "expected.csv")
    bench(out="after")
    lists = [read_instances([home / "set"])]
    for paths in (["before", "after"], ["before/results.csv", "after/results.csv"], ["before"]):
        for given in ((), lists):
            runs = Comparison([home / path for path in paths], given)
            assert not runs.conflicts
            assert [len(runs.solved(tool)) for tool in runs.tools] == [2] * len(paths)
    text = run("report", home / "before", home / "after", "--benchmarks", home / "set").stdout
    assert re.search(r"judged apart\n.*\nset +net.onnx +a.vnnlib +\w+ +before\n\n", text)
    runs = Comparison([home / "after"], timeout=0)
    assert not runs.solved(runs.tools[0])
    Bench(bench.files, "unrelated")
    with pytest.raises(polypath.InputError, match="none of the runs' instances is listed"):
        Comparison([home / "after"], [read_instances([home / "unrelated"])])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_folder_name_in_latin_1(files):
    name = os.fsdecode(b"caf\xe9")
    bench = Bench(files, name)
    bench.out = files.folder / f"{name} run"
    assert (bench(out=bench.out).returncode, bench.verdicts()) == (0, ["sat", "unsat"])
    assert (bench.out / name / "net_a.counterexample").exists()
    shutil.copy(bench.out / "results.csv", files.folder / "copy.csv")
    options = ("--benchmarks", name, "--csv", f"{name}/r.csv", "--report", f"{name}/r.html")
    done = run("report", bench.out, "copy.csv", *options, cwd=files.folder)
    assert len(re.findall(r" 100.0 +2 +2 +0 ", done.stdout)) == 2, done.stderr
    assert (files.folder / name / "r.csv").read_text("utf-8").count("\n") == 3


def test_every_documented_dask_command_keeps_its_http_server_on_loopback():
    text = (ROOT / "docs/benchmarks.md").read_text().replace("\\\n", "")
    commands = re.findall(r"dask (?:scheduler|worker) .*", text)
    assert commands and all("--dashboard-address 127.0.0.1:0" in line for line in commands)
