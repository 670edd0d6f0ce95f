"""`check_stage` passes the built-in stages, and catches stages with typical faults."""

from dataclasses import dataclass

import numpy as np
import pytest

from polypath import Registry
from polypath.bounds import Box, Estimate, Interval, propagate
from polypath.graph import PRODUCT, RELU
from polypath.graph.curves import TANH
from polypath.task import ByBounds, Trusted
from polypath.testing import check_stage

BUILT_IN = [
    name
    for kind in ("stages", "domains")
    for name, entry in Registry().entries[kind].items()
    if entry.plugin == "builtin"
]


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_stages_pass(name):
    closed = check_stage(name, problems=14)
    assert (closed > 0) == (name != "attack")


def test_curves_and_products_are_checked_too():
    assert check_stage("input-split", functions=[RELU, TANH, PRODUCT], problems=7) > 0


@dataclass(frozen=True)
class Intervals:
    """Sound interval bounds, but for the fault that it is given."""

    fault: str
    only_learns: bool = False

    def run(self, task):
        for box, disjuncts in task.by_box():
            region = task.problem.region(np.array([box]))
            if self.fault == "half of the box":
                upper = region.upper.copy()
                upper[:, 0] = np.maximum(region.middle[:, 0], region.lower[:, 0])
                region = Box(region.lower, upper)
            bounds = propagate(task.graph, region, {}, symbols=task.graph.inputs).bounds
            if self.fault == "rounding" and (region.lower == region.upper).all():
                values = task.graph.evaluate(region.lower)
                bounds = {node: Interval(values[node], values[node]) for node in bounds}
            evidence = ByBounds([box], Estimate(bounds))
            if self.only_learns:
                task.learn(evidence)
            else:
                task.close(disjuncts, evidence)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (Intervals("rounding"), "holds, but was closed .* radius 0$"),
        (Intervals("rounding", only_learns=True), "lacks a rounding term"),
        (Intervals("half of the box"), "holds, but was closed"),
        (Intervals("half of the box", only_learns=True), "is too (high|low)"),
    ],
    ids=str,
)
def test_a_fault_is_caught(stage, message, seed):
    with pytest.raises(AssertionError, match=message):
        check_stage(stage, seconds=10, seed=seed)


def test_the_same_stage_passes_without_a_fault():
    assert check_stage(Intervals("none"), seconds=10) > 0
    assert check_stage(Intervals("none", only_learns=True), seconds=10) == 0


def test_a_stage_that_trusts_its_samples_is_caught():
    class Sampling:
        def run(self, task):
            problem = task.problem
            middles = problem.region(problem.disjuncts.box[task.open]).middle
            violation = problem.violation(task.open, task.graph.evaluate(middles)[-1]).max(1)
            task.close(task.open[violation > 1e-6], Trusted("one sample"))

    with pytest.raises(AssertionError, match="holds, but was closed"):
        check_stage(Sampling())
