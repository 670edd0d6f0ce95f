"""`bench`: lists, results, and going on after any interruption."""

import csv
import gzip
import json
import random
import re
import shutil
import subprocess
import time

import numpy as np
import onnxruntime
import pytest

import polypath
from polypath.bench import read_instances
from support import IDENTITY, RELU, ROOT, SUITE, UNRULY, command, install, query, run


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
    assert re.fullmatch(r"\((\s*\([XY]_\d \S+\)){5}\)\n", text)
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


def family(files, folder, limits, timeout=30):
    """Gzipped, with CRLF, as competitions ship them. A limit of 1 or less is reached."""
    files.write(gzip.compress(RELU.SerializeToString()), f"{folder}/onnx/net.onnx.gz")
    for limit in limits:
        text = query([(0, 1)], f"(>= Y_0 {limit})")
        files.write(gzip.compress(text.encode()), f"{folder}/vnnlib/p{limit}.vnnlib.gz")
    rows = [f"onnx/net.onnx,vnnlib/p{limit}.vnnlib,{timeout:.1f}\r\n" for limit in limits]
    files.write("".join(rows), f"{folder}/instances.csv")


def test_a_checkout_with_version_folders_and_filters(files):
    for folder, limits in {
        "one/1.0": [1, 2],
        "one/2.0": [3],
        "two/2.0": [0, 4],
        "old": [5],
    }.items():
        family(files, f"benchmarks/{folder}", limits)

    def results(*options):
        shutil.rmtree(out := files.folder / "out", ignore_errors=True)
        assert run("bench", files.folder, "--out", out, *options).returncode == 0
        return [f"{row[0]} {row[2][8]} {row[4]}" for row in read_rows(out / "results.csv")]

    assert results() == ["old 5 unsat", "one 1 sat", "one 2 unsat", "two 0 sat", "two 4 unsat"]
    assert results("--family", "o*", "--vnnlib-version", "2.0") == ["old 5 unsat", "one 3 unsat"]
    assert results("--family", "one,two", "--match", "p[24].") == ["one 2 unsat", "two 4 unsat"]
    done = run("bench", files.folder, "--out", files.folder / "out", "--family", "three")
    assert (done.returncode, done.stderr) == (
        2,
        "error: --family: none is called 'three'; there are old, one, two\n",
    )


def test_results_are_neither_mixed_nor_overwritten_unasked(files):
    family(files, "set", [0.5, 2])
    out, files_of = files.folder / "out", lambda: {p: p.read_bytes() for p in out.rglob("*.*")}

    def bench(*options):
        return run("bench", files.folder / "set", "--out", out, *options)

    assert bench("--match", "p2").returncode == 0
    assert bench().stderr == "1 of 2 results are from before\n"
    before = files_of()
    files.write(query([(0, 1)], "(>= Y_0 2)"), "set/vnnlib/p2.vnnlib")  # only unpacked
    assert bench().stderr == "2 of 2 results are from before\n"
    assert "another --chain" in bench("--chain", "fast").stderr
    assert "the timeout has changed" in bench("--timeout", 5).stderr
    files.write(query([(0, 0.1)], "(>= Y_0 0.5)"), "set/vnnlib/p0.5.vnnlib")
    assert "a file has changed for set onnx/net.onnx vnnlib/p0.5.vnnlib" in bench().stderr
    assert files_of() == before
    assert bench("--refresh").stderr == "1 of 2 results are from before\n"
    assert [row[4] for row in read_rows(out / "results.csv")] == ["unsat", "unsat"]
    assert not list(out.rglob("*.counterexample"))
    files.write(IDENTITY, "set/onnx/net.onnx")
    assert bench().returncode == 2
    (out / "journal.jsonl").unlink()
    assert "of an unknown run" in bench().stderr
    assert (bench("--overwrite").stderr, len(read_rows(out / "results.csv"))) == ("", 2)


def test_after_kills_at_random_moments_every_instance_has_one_result(files):
    limits = [k / 200 for k in range(400)]
    family(files, "set", [*limits, 0.5])  # one is listed twice
    out, moments = files.folder / "out", random.Random(0)
    arguments, journal = ("bench", files.folder / "set", "--out", out), out / "journal.jsonl"
    kept = b""
    for _ in range(5):
        with subprocess.Popen(command(*arguments), stderr=subprocess.DEVNULL) as process:
            goal = kept.count(b"\n") + moments.randint(2, 30)
            while process.poll() is None and not (
                journal.exists() and journal.read_bytes().count(b"\n") >= goal
            ):
                time.sleep(moments.uniform(0, 0.01))
            process.kill()
        assert journal.read_bytes().startswith(kept)
        kept = journal.read_bytes().rpartition(b"\n")[0] + b"\n"
        journal.write_bytes(kept + b'{"category": "se')  # as if in the middle of a line
    assert run(*arguments).returncode == 0
    rows = read_rows(out / "results.csv")
    assert [row[4] for row in rows] == ["sat" if x <= 1 else "unsat" for x in [*limits, 0.5]]
    assert len(journal.read_text().splitlines()) == 1 + 401
    assert len(list(out.rglob("*.counterexample"))) == 202


def test_a_journal_of_format_1_still_opens(tmp_path):
    shutil.copytree(ROOT / "tests/stored/journal-1", tmp_path / "old")
    assert re.search(r"old +100.0 +12 +12 +0", run("report", tmp_path / "old").stdout)
    lines = (tmp_path / "old/journal.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "old/journal.jsonl").write_text("".join([*lines[:3], "{}\n"]))
    assert "journal.jsonl:4: the entry is damaged" in run("report", tmp_path / "old").stderr
    (tmp_path / "old/journal.jsonl").write_text(json.dumps({"format": 2}) + "\n")
    assert "newer polypath" in run("report", tmp_path / "old").stderr


def test_the_report_scores_as_the_competition_does_and_names_stay_text(files):
    family(files, "benchmarks/=<b>", [0.5, 2, 3])
    assert run("bench", files.folder, "--out", files.folder / "runs/ours").returncode == 0

    def theirs(name, *answers):
        home = "./benchmarks/=<b>/1.0"
        rows = [
            f"=<b>,{home}/onnx/net.onnx,{home}/vnnlib/p{k}.vnnlib,1.5,{a}\r\n" for k, a in answers
        ]
        files.write("".join(rows), f"runs/{name}/results.csv")

    theirs("slow", (0.5, "violated,2"), (2, "holds,31"), (3, "run_instance_timeout,90"))
    theirs("$wrong$", (0.5, "unsat,1"), (2, "unsat,1"), (3, "sat,1"))
    page, sheet = files.folder / "r.html", files.folder / "r.csv"
    options = ("--benchmarks", files.folder / "benchmarks", "--report", page, "--csv", sheet)
    done = run("report", files.folder / "runs", *options)
    # The last instance is unsettled, and the late answer does not count.
    assert re.search(
        r"ours +100.0 +3 +2 +0.*\nslow +50.0 +3 +1 +0.*\n.wrong. +0.0 +3 +1 +1", done.stdout
    )
    assert re.search(r"Conflicts: 2\n.*\n.*sat, replayed\n.*unsettled", done.stdout), done.stdout
    assert "cactus" in done.stdout and "Time by stage in ours" in done.stdout
    assert "<b>" not in page.read_text() and page.read_text().count("<img") == 3
    assert {row[0] for row in read_rows(sheet)[1:]} == {"'=<b>"}
    table = files.folder / "runs/slow/results.csv"
    assert run("report", table, "--csv", table).returncode == 2
    assert (
        "results.csv:1: expected category"
        in run("report", files.write("a;b;c", "results.csv")).stderr
    )
