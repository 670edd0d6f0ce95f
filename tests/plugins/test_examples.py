"""The branching rules and the search in plugins/example, which rely on the docs alone."""

import tomllib
from importlib import import_module
from importlib.metadata import entry_points

import pytest

import polypath
from polypath.testing import check_stage
from support import ROOT, SUITE

EXAMPLE = ROOT / "plugins/example"
CHAINS = [
    {"name": "slices"},
    {"name": "input-split", "branching": "smear"},
    {"name": "neuron-split", "branching": "neuron-smear"},
]


@pytest.fixture(scope="module")
def registry():
    """With those two plugins as the package registers them, whether it is installed or not."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text("utf-8"))["project"]
    modules = project["entry-points"]["polypath"]
    missing = {"slices", "smear"} - entry_points(group="polypath").names
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        return polypath.Registry({name: import_module(modules[name]) for name in missing})


@pytest.mark.parametrize("stage", CHAINS, ids=str)
def test_they_pass_the_check(registry, stage):
    assert check_stage(stage, registry, problems=10) > 0


@pytest.mark.parametrize("stage", CHAINS, ids=str)
@pytest.mark.parametrize(
    "name", ["pendulum_near_sat", "pendulum_near_unsat", "pendulum_wide_unsat"]
)
def test_they_decide_the_bundled_queries(registry, stage, name):
    query, network = SUITE / f"vnnlib/{name}.vnnlib", SUITE / "onnx/pendulum.onnx"
    result = polypath.verify(query, network, chain=[stage], registry=registry, timeout=60)
    assert (result.verdict, result.decided_by) == (name.split("_")[-1], stage["name"])


def test_the_search_takes_turns_only_where_it_suits(registry):
    def stages_run(name, network):
        chain = [{"turns": ["slices", {"name": "attack", "restarts": 1, "steps": 1}]}]
        files = SUITE / f"vnnlib/{name}.vnnlib", SUITE / f"onnx/{network}.onnx"
        result = polypath.verify(*files, chain=chain, registry=registry, timeout=60)
        return result.verdict, "slices" in [stage.name for stage in result.stages]

    assert stages_run("pendulum_wide_unsat", "pendulum") == ("unsat", True)
    assert stages_run("bars_image0_eps0.02", "bars") == ("unknown", False)


def test_the_check_catches_the_search_if_it_forgets_half_of_a_box(registry, monkeypatch):
    from polypath_slices import Slicer

    sliced = Slicer.sliced
    monkeypatch.setattr(Slicer, "sliced", lambda self, b, axes: sliced(self, b, axes)[: len(b)])
    with pytest.raises(AssertionError, match="holds, but was closed"):
        check_stage({"name": "slices", "slices": 2}, registry, seconds=0.5)
