"""A graph grows in proportion to its model, however deep or wide that is."""

import numpy as np
import pytest

from polypath.model.files import checked_model
from polypath.model.runtime import Runtime
from polypath.plugin.registry import installed_plugins
from polypath.testing import check_lowering
from polypath.testing.lowerings import graph_of
from support import model, node

WEIGHTS = {"W": np.random.default_rng(0).normal(size=(4, 4)) / 100}


def residual(count):
    nodes = [node("Identity", "X", "x0")]
    for k in range(count):
        nodes += [node("MatMul", f"x{k},W", f"z{k}"), node("Relu", f"z{k}", f"h{k}")]
        nodes += [node("Add", f"x{k},h{k}", f"x{k + 1}")]
    return model([*nodes, node("Identity", f"x{count}")], [1, 4], WEIGHTS)


def unrolled(count):
    """A recurrent network that returns the states of all its steps."""
    nodes = [node("Identity", "X", "x0")]
    for k in range(count):
        nodes += [node("Add", f"x{k},B", f"z{k}"), node("Relu", f"z{k}", f"x{k + 1}")]
    states = ",".join(f"x{k}" for k in range(count + 1))
    return model([*nodes, node("Concat", states, axis=1)], [1, 4], {"B": WEIGHTS["W"][0]})


def lowered(network):
    checked = checked_model("the model", network)
    graph, _ = graph_of(checked, installed_plugins().lowerings, rounding=False)
    return graph, Runtime(checked, ["Y"])


@pytest.mark.parametrize("build", [residual, unrolled])
def test_four_times_the_layers_take_about_four_times_the_work(build):
    (small, _), (large, runtime) = lowered(build(100)), lowered(build(400))
    assert sum(large.costs) < 6 * sum(small.costs)  # quadratic growth would make it 16
    point = np.array([[1, -2, 3, 0.5]], np.float32)
    ours = large.evaluate(point.astype(float))[-1]
    np.testing.assert_allclose(ours, runtime([point])[0], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("network", [residual(20), unrolled(66)], ids=["residual", "unrolled"])
def test_bounds_hold_where_long_expressions_become_nodes(network):
    check_lowering(network)
