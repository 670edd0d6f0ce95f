"""The device path, on PyTorch's CPU tensors, against NumPy. POLYPATH_DEVICE=cuda takes a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest

import polypath
from polypath.bench import read_instances
from polypath.bounds import Batch, Box, checked_bound
from polypath.graph import RELU
from polypath.graph.activations.product import PRODUCT
from polypath.kernels import on_device, open_device, put
from polypath.machine.budget import Budget
from polypath.machine.calls import in_this_process
from polypath.machine.numerics import numerics
from polypath.search import Search
from polypath.testing import random_graph
from polypath_plugins.lowerings.activations import SIGMOID
from support import SUITE, dense, random_layers, run

torch = pytest.importorskip("torch")
DEVICE = os.environ.get("POLYPATH_DEVICE", "torch")


@pytest.fixture(autouse=True)
def even_small_work(monkeypatch):
    monkeypatch.setattr(Budget, "offloads", lambda self, is_large: self.device != "cpu")
    with in_this_process():  # a worker would not see the patch
        yield


def changed(array, change):
    change(array := array.copy())
    return array


EXPRESSIONS = [
    lambda a, b, i: a * b + 1 / a - 2 * i,
    lambda a, b, i: (a * np.float64(0.1), a * 0.1, a / 3, a * (b > 0), i / 2, a[0] @ b.T),
    lambda a, b, i: (np.maximum(a, 0), np.fmax(a, b), np.minimum(b, a), np.clip(a, -0.5, b)),
    lambda a, b, i: (a.max(0), b.min(), a.sum(1, keepdims=True), (a > 0).argmax(1), a.T.mean(0)),
    lambda a, b, i: (a[:0].min(0, initial=np.inf), b.max(1, initial=0), (a > 0).any(1)),
    lambda a, b, i: (a[i[:, 0]], a[::-1], a[a > 0], a[None][0, :, i[0]], a.take(i[0], 1)),
    lambda a, b, i: (np.where(a > 0, a, -np.inf), np.hstack([a, b]), np.nan_to_num(a / 0)),
    lambda a, b, i: (np.take_along_axis(b, i, 1), np.argsort(b, 1), np.repeat(a, 2, 0)),
    lambda a, b, i: (np.nextafter(a, -np.inf), np.rint(2 * b), np.sort(b, 0), np.roll(a, 1)),
    lambda a, b, i: changed(a, lambda x: np.add.at(x, (i, i), 0.5)),
    lambda a, b, i: changed(a, lambda x: np.minimum.at(x[0], i[0], -9)),
    lambda a, b, i: changed(a, lambda x: np.multiply(x, b, out=x)),
    lambda a, b, i: changed(a, lambda x: x.__setitem__(np.s_[::-1, 0], b[:, 1])),
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_device_arrays_give_numpys_values_and_types(expression):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 4, 4))
    arrays = (np.where(a > 1.2, np.nan, a).astype(np.float32), b, random.integers(4, size=(4, 4)))
    with numerics():
        results = [expression(*arrays), expression(*(put(x, DEVICE) for x in arrays))]
    for expected, ours in zip(*(r if isinstance(r, tuple) else [r] for r in results), strict=True):
        assert on_device(ours) == isinstance(expected, np.ndarray)
        np.testing.assert_allclose(np.asarray(ours), expected, 1e-6, strict=True)


@pytest.mark.parametrize("name", ["interval", "symbolic", "deeppoly", "multipath", "slopes"])
def test_bounds_keep_their_rounding_terms(name):
    """On a point, a bound's width is nothing but those terms."""
    domain = polypath.Registry().make("domains", name)
    for seed in range(8):
        random = np.random.default_rng(seed)
        graph = random_graph(random, [RELU, RELU, SIGMOID, PRODUCT]).float32
        centre = random.normal(size=(3, graph.inputs)).astype(np.float32)
        radius, wanted = np.float32([[0], [0.1], [0.5]]), np.tile(np.arange(3), (3, 1))
        region = Box(centre - radius, centre + radius)
        with numerics():
            expected = checked_bound(domain, graph, Batch(region, wanted)).bounds[graph.output]
            batch = Batch(region.map(lambda a: put(a, DEVICE)), wanted, {}, Budget(device=DEVICE))
            lower, upper = checked_bound(domain, graph, batch).bounds[graph.output]
        assert on_device(lower)
        np.testing.assert_allclose(np.asarray(upper - lower), np.subtract(*expected[::-1]), 0.05)


@pytest.mark.parametrize(
    ("chain", "kinds"),
    [
        ("default", "pendulum bars"),
        ("input-split", "pendulum"),
        ("neuron-split", "near bars"),
        ("hidden-split,neuron-split", "eps0.07"),
        ("attack,multipath,slopes,neuron-split", "bars"),
    ],
)
def test_the_same_verdicts_with_the_frontier_on_the_device(chain, kinds, monkeypatch):
    step, places = Search._step, set()

    def watched(search, budget):
        proposals = step(search, budget)
        places.update(
            on_device(a) for part in search.frontier.parts for a in vars(part.batch).values()
        )
        return proposals

    monkeypatch.setattr(Search, "_step", watched)
    for own in read_instances([SUITE]):
        if any(kind in own.vnnlib for kind in kinds.split()):
            query = own.locate(own.vnnlib)
            result = polypath.verify(query, own.networks, chain=chain, device=DEVICE, timeout=60)
            assert result.verdict == own.expected, result
            assert not any("failed" in stage.note for stage in result.stages), result
    assert False not in places and (places or "split" not in chain.split(",")[0])


@pytest.mark.parametrize("norm", ["inf", 2, 1])
def test_the_same_radius(norm):
    network, options = dense(random_layers(3, [2, 8, 8, 3])), {"norm": norm, "precision": 0.02}
    for chain in ("input-split", "neuron-split"):
        ours, expected = (
            polypath.radius(network, [0.3, 0.6], chain=chain, device=d, timeout=60, **options)[0]
            for d in (DEVICE, "cpu")
        )
        assert ours.certified == expected.certified


def test_coarse_products_are_refused():
    with torch.autocast("cpu" if DEVICE == "torch" else "cuda"), pytest.raises(polypath.InputError):
        open_device(DEVICE)


def test_a_gpu_that_is_not_there_is_a_clear_error(tmp_path):
    query, network = SUITE / "vnnlib/pendulum_all_sat.vnnlib", SUITE / "onnx/pendulum.onnx"
    for arguments in (("verify", query, "--network", network), ("bench", SUITE, "--out", tmp_path)):
        done = run(*arguments, "--device", "cuda:99")
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
        assert "finds no such GPU" in done.stderr


def test_pytorch_is_not_imported_otherwise():
    files = [str(SUITE / "vnnlib/bars_image0_eps0.07.vnnlib"), str(SUITE / "onnx/bars.onnx")]
    code = f"import sys, polypath; polypath.verify(*{files}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
