import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polypath.bounds import Batch, Box, condense, propagate, tighten
from polypath.graph import RELU, Convolution, Dense, Sparse
from polypath.graph.activations.product import PRODUCT
from polypath.machine.budget import Budget
from polypath.machine.numerics import numerics
from polypath.testing import random_graph
from polypath_plugins.domains.paths import MultiPath
from polypath_plugins.lowerings.activations import TANH
from support import model, node, query


@st.composite
def operators(draw):
    """An operator and its matrix."""
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    if kind := draw(st.sampled_from([Dense, Sparse, None])):
        size = draw(st.sampled_from([7, 400]))
        matrix = random.normal(size=(size, size + 2)) * (
            random.random((size, size + 2)) < draw(st.sampled_from([0.002, 0.2]))
        )
        return Dense(matrix) if kind is Dense else Sparse(
            (*np.nonzero(matrix), matrix[matrix != 0]), matrix.shape
        ), matrix
    width, stride, length = (
        draw(st.integers(1, 4)),
        draw(st.integers(1, 3)),
        draw(st.sampled_from([5, 150])),
    )
    kernel, count = random.normal(size=(width, 2, 3)), (length + 2 - width) // stride + 1
    inputs = np.pad(
        random.permutation(2 * length).reshape(length, 2), ((1, 1), (0, 0)), constant_values=-1
    )
    outputs, matrix = (
        random.permutation(3 * count).reshape(count, 3),
        np.zeros((3 * count, 2 * length + 1)),
    )
    for place, tap, source, target in np.ndindex(count, width, 2, 3):
        matrix[outputs[place, target], inputs[place * stride + tap, source]] = kernel[
            tap, source, target
        ]
    return Convolution.over(kernel, [stride], inputs, outputs, (3 * count, 2 * length)), matrix[
        :, :-1
    ]


@given(operators(), st.sampled_from("CF"))
def test_operators_act_as_their_matrix(pair, order):
    operator, matrix = pair
    random = np.random.default_rng(0)
    rows, columns = (random.permutation(n)[: n - n // 4] for n in matrix.shape)
    part = matrix[rows][:, columns]
    cases = [(operator, matrix), (operator.T, matrix.T), (operator.absolute, abs(matrix))]
    cases += [
        (operator.restrict(rows, columns), part),
        (operator.restrict(rows, columns).T, part.T),
    ]
    for own, dense in cases:
        x = np.asarray(random.normal(size=(3, dense.shape[1])), order=order)
        np.testing.assert_allclose(own(x), x @ dense.T, atol=1e-12)
        assert own.fan >= max((dense != 0).sum(0).max(), (dense != 0).sum(1).max())
    np.testing.assert_array_equal(operator.rows(rows), matrix[rows])
    assert set(operator.support(rows)) >= set(np.flatnonzero(matrix[rows].any(0)))


@pytest.mark.parametrize("functions", [[RELU], [RELU, TANH, PRODUCT]])
def test_a_condensed_graph_computes_the_same(functions):
    for seed in range(40):
        random = np.random.default_rng(seed)
        graph = random_graph(random, functions)
        centre = random.normal(size=(1, graph.inputs))
        with numerics():
            small = condense(
                propagate(graph, Box(centre - 0.2, centre + 0.2), {}), np.array([2, 0]), Budget()
            )
        points = random.uniform(small.region.lower, small.region.upper, (20, small.graph.inputs))
        expected = graph.evaluate(small.restore(points))[-1][:, [2, 0]]
        np.testing.assert_allclose(small.graph.evaluate(points)[-1], expected, atol=1e-10)


def test_gradients_match_differences():
    for seed in range(10):
        random = np.random.default_rng(seed)
        graph = random_graph(random, [RELU, PRODUCT])
        x, rows = random.normal(size=(1, graph.inputs)), random.normal(size=(1, 3))
        ahead, behind = (
            graph.evaluate(x + step * np.eye(graph.inputs))[-1] for step in (1e-6, -1e-6)
        )
        np.testing.assert_allclose(
            graph.gradient(graph.evaluate(x), rows)[0], (ahead - behind) @ rows[0] / 2e-6, atol=1e-5
        )


def test_local_cones_give_the_bounds_of_dense_rows(files, monkeypatch):
    random = np.random.default_rng(0)
    nodes = [
        node("Conv", "X,A", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("Conv", "b,B", "c", pads=[1] * 4),
        node("Add", "c,a", "d"),
        node("Relu", "d", "e"),
        node("Conv", "e,B", "f", strides=[2, 2]),
        node("Relu", "f", "g"),
        node("ReduceSum", "g"),
    ]
    network = model(
        nodes,
        [1, 1, 14, 14],
        {"A": random.normal(size=(4, 1, 3, 3)), "B": random.normal(size=(4, 4, 3, 3)) / 6},
    )
    problem = files.problem(
        query([(x - 0.1, x + 0.1) for x in random.random(196)], "(<= Y_0 0)"), network
    )
    batch, results = (
        Batch(problem.region(np.array([0])), np.array([[0]]), budget=Budget(cores=2)),
        [],
    )
    for threshold in (1, 1 << 40):
        monkeypatch.setattr(tighten, "_LARGE", threshold)
        with numerics():
            results.append(MultiPath().bound(problem.graph, batch).bounds)
    for index in problem.graph.bounded:
        np.testing.assert_allclose(results[0][index], results[1][index], rtol=1e-9, atol=1e-9)


def test_a_kernel_that_covers_its_image_becomes_a_matrix():
    random = np.random.default_rng(0)
    kernel, x = random.normal(size=(200, 1, 30)), random.normal(size=(2, 201))
    places = np.arange(201)[:, None], np.arange(60).reshape(2, 30)
    operator = Convolution.over(kernel, [1], *places, (60, 201))
    assert isinstance(operator, Dense)
    assert operator(x) == pytest.approx(
        np.hstack([x[:, :200] @ kernel[:, 0], x[:, 1:] @ kernel[:, 0]])
    )
