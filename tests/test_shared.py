"""Other people's cases and tables. These skip where ../shared is absent."""

import pytest

import polypath
import radii
from polypath.bench import read_instances
from support import SHARED

CASES = read_instances([SHARED / "cases"]) if (SHARED / "cases").is_dir() else []
STAGES = """interval symbolic fastlin deeppoly multipath slopes lp milp exact
input-split neuron-split hidden-split"""


def verdict(instance, **options):
    try:
        result = polypath.verify(instance.locate(instance.vnnlib), instance.networks, **options)
    except polypath.InputError:
        return "error"
    assert "failed" not in result.reason
    return result.verdict


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.vnnlib)
def test_cases(case):
    assert verdict(case, timeout=60) == case.expected


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.expected == "sat"], ids=lambda case: case.vnnlib
)
def test_no_stage_refutes_a_case_that_has_a_counterexample(case):
    assert "unsat" not in [verdict(case, chain=stage, timeout=0.5) for stage in STAGES.split()]


@pytest.mark.parametrize("column", ["deeppoly", "multipath"])
def test_published_acas_xu_radii(shared, column):
    ours, theirs = zip(*radii.acasxu(shared, column, column, step=7), strict=True)
    assert ours == theirs


def test_published_lp_radius(shared):
    ((ours, theirs),) = radii.mnist(shared, "lp_all", "multipath,slopes", step=10)
    assert abs(ours - theirs) <= 1
