"""Measures report no more than was checked, and no proof that onnxruntime contradicts."""

import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import polypath
from polypath.report import findings as tables
from support import dense, model, node, outputs_of, query, run

IDENTITY = dense([(np.eye(2), [0, 0])])
NNET = "1,1,1,1,\n1,1,\n0,\n-100,\n100,\n1,10,\n2,4,\n1,\n0,\n"  # y = 4 * (x - 1) / 2 + 10


def coarse(shape, big, weights, bias):
    """(x + big) - big is x over the reals, but float32 rounds it to a coarse grid."""
    nodes = [node("Add", "X,big", "a"), node("Sub", "a,big", "b"), node("Flatten", "b", "c")]
    return model([*nodes, node("Gemm", "c,W,B")], shape, {"big": big, "W": weights, "B": bias})


# Class 0 leads while x < 7 over the reals. In float32, x becomes 8 as soon as it passes 4.
STEP = coarse([1, 1], 1e8, [[0.0, 1.0]], [7.0, 0.0])


def is_fooled(network, finding):
    (y,) = outputs_of(network, [finding.counterexample])
    return y[1] >= y[0]


@pytest.mark.parametrize("norm", ["inf", "2", "1"])
def test_no_radius_is_certified_past_a_rounding_that_flips_the_label(norm):
    (found,) = polypath.radius(STEP, [1.0], norm=norm, chain="interval")
    assert 2.99 < found.certified <= 3 < found.attacked and is_fooled(STEP, found)
    assert "rounding" in found.note
    (fast,) = polypath.lipschitz(STEP, [1.0], norm=norm)
    assert 2.9 < fast.certified <= 3 and is_fooled(STEP, fast) and "rounding" in fast.note
    (decision,) = polypath.certify(STEP, [1.0], 4, norm=norm)
    assert decision.verdict == "attacked" and is_fooled(STEP, decision)
    (decision,) = polypath.certify(STEP, [1.0], 2, norm=norm)
    assert (decision.verdict, decision.note) == ("certified", "")


def test_no_haze_is_proved_where_only_rounding_flips_the_label():
    """Both pixels are rounded to whole numbers, and only the first is 1 from 0.17 to 0.44."""
    weights = np.zeros((4, 2))
    weights[:2, 1] = 1, -1
    network = coarse([1, 2, 2], 2.0**23, weights, [0.7, 0.0])
    (found,) = polypath.context(network, np.array([[0.4, 0.1], [0, 0]]), "haze")
    assert 0.16 < found.proved < 1 / 6 < found.failing and is_fooled(network, found)
    assert "rounding" in found.note


def test_bounds_are_widened_to_onnxruntimes_outputs_but_not_to_its_noise(files):
    around = polypath.input_bounds(STEP, [4.0], 1)[0]
    for found in (around, polypath.query_bounds(files.write(query([(3, 5)], "", 2)), STEP)):
        assert (found.lower[1], found.upper[1]) == (0, 8) and "rounding" in found.note
    (found,) = polypath.input_bounds(dense([([[0.1]], [0.3])]), [0.7], 0)
    assert found.upper[0] - found.lower[0] < 1e-12 and not found.note


def test_an_input_that_was_not_reached_is_not_counted_as_right(files):
    findings = polypath.certify(IDENTITY, np.eye(2), 0.1, labels=[0, 1])
    findings[1] = replace(findings[1], predicted=None, verdict="unknown")
    certified, attacked = polypath.accuracy(findings, [0, 0.1])
    assert (certified.tolist(), attacked.tolist()) == ([0.5, 0.5], [1, 1])
    (cells,) = tables.totals(findings).rows
    assert cells[1:] == [2, 1, "at least 50.0%", "at least 50.0%", "at most 100.0%"]


def test_a_run_that_measured_nothing_fails(files):
    network, inputs = files.write(IDENTITY), files.write("label,a,b\n0,1,0\n1,0,1\n", "x.csv")
    slow_start = "import polypath, time; time.sleep(0.6); from polypath.cli.app import run; run()"
    report = files.folder / "report.html"
    arguments = ["radius", network, "--inputs", inputs, "--timeout", 0.001, "--report", report]
    done = subprocess.run(
        [sys.executable, "-c", slow_start, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 1 and "nothing was measured" in done.stderr
    assert "not reached" in done.stdout and "100.0%" not in done.stdout + report.read_text()


def test_every_chains_note_is_shown():
    (first,) = polypath.input_bounds(IDENTITY, [1.0, 0.0], 0.1, chain="interval")
    second = replace(first, chain="milp", note="timed out")
    assert tables.ranges([first, second]).title.endswith("; milp: timed out")


@pytest.mark.parametrize("option", [["--white", 255], ["--shape", 2], ["--no-header"]])
def test_bounds_of_a_query_refuse_the_options_of_data(files, option):
    box = files.write(query([(0, 1)] * 2, "", 2))
    done = run("bounds", files.write(IDENTITY), "--query", box, *option)
    assert done.returncode == 2 and "is for --inputs" in done.stderr


@pytest.mark.parametrize(("units", "most"), [("raw", 14), ("normalised", 3)])
def test_nnet_units_reach_everything_that_takes_a_query(files, units, most):
    network, box = files.write(NNET, "net.nnet"), files.write(query([(1, 3)], "(>= Y_0 5)"))
    verdict = polypath.verify(box, network, nnet_units=units).verdict
    assert verdict == ("sat" if most >= 5 else "unsat")
    graph = polypath.load_problem(box, network, nnet_units=units).graph
    assert abs(graph.evaluate(np.array([[3.0]]))[-1][0, 0]) == most
    assert polypath.query_bounds(box, network, nnet_units=units).upper == pytest.approx([most])
    done = run("bounds", network, "--query", box, "--nnet-units", units, "--json")
    assert json.loads(done.stdout)["upper"] == pytest.approx([most])


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="no paths for open files")
@pytest.mark.parametrize("kind", [str, Path])
def test_a_pipe_that_is_opened_after_a_worker_started_can_be_read(files, kind):
    text = query([(0, 1)] * 2, "(>= Y_0 2)", 2)
    assert polypath.verify(files.write(text), IDENTITY).verdict == "unsat"
    reading, writing = os.pipe()
    os.write(writing, text.encode())
    os.close(writing)
    try:
        assert polypath.verify(kind(f"/dev/fd/{reading}"), IDENTITY, timeout=60).verdict == "unsat"
    finally:
        os.close(reading)


def test_findings_keep_their_inputs_as_they_were_stored(files):
    images = np.random.default_rng(0).integers(0, 256, (200, 20_000), np.uint8)
    np.save(files.folder / "x.npy", images)
    always_first = dense([(np.zeros((20_000, 2)), [1, 0])])
    options = {"labels": [1] * 200, "clip": (0, 1), "white": 255}
    polypath.radius(always_first, images[:1], clip=(0, 1), white=255, labels=[1])  # for imports
    tracemalloc.start()
    findings = polypath.radius(always_first, files.folder / "x.npy", **options)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1.5 * images.nbytes
    expected = np.float32(images[7:8] / 255)
    assert (pickle.loads(pickle.dumps(findings[7])).original == expected).all()
    findings = polypath.radius(always_first, images, limit=8, **options)
    images[:] = 0
    assert (findings[7].original == expected).all()


def test_a_large_modules_export_is_cut_off(files):
    pytest.importorskip("torch")
    script = """if True:
        import time, numpy, polypath, torch
        class Slow(torch.nn.Linear):
            def forward(self, x):
                time.sleep(600)
        (found,) = polypath.radius(Slow(1, 1 << 20), numpy.ones((1, 1)), timeout=0.3)
        print(found.model, found.is_reached, found.note)
        (found,) = polypath.certify(torch.nn.Linear(1 << 19, 3), numpy.ones((1, 1 << 19)), 1e-9)
        print(found.is_reached)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert done.stdout == b"Slow False timed out before this input was reached\nTrue\n"


def test_a_malformed_cluster_address_is_one_line(files):
    pytest.importorskip("distributed")
    network, inputs = files.write(IDENTITY), files.write("0.5,0.25\n", "x.csv")
    done = run("radius", network, "--inputs", inputs, "--cluster", "nonsense://127.0.0.1:1")
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
