"""The same NumPy code on a tensor and on an array gives the same numbers."""

import numpy as np
import pytest

from polypath.machine.numerics import numerics
from polypath.model.tensor import Builder

M = np.arange(12.0).reshape(3, 4) / 7 - 1
MASK = np.array([True, False, True])
CODE = {
    "arithmetic": lambda x: (M[0, :3] + x) * (M[1, :3] - x) / (np.float64(2) * x) + M[2, :3] / x,
    "matmul": lambda x: M.T @ (x @ M @ M.T).T @ x @ [1.0, 2, 3],
    "powers": lambda x: x**2 + 2**x + x**x + np.power(x, [0, 1, -0.5]),
    "curves": lambda x: np.exp(x) + np.log(x) + np.tanh(x) + np.sin(x) * np.cos(x) + np.sqrt(x),
    "kinks": lambda x: abs(x - 1) + np.maximum(1, x) + np.minimum(x, x[::-1]) + np.abs(-x),
    "clip": lambda x: np.clip(x, 0.8, 1.2) + np.clip(x, None, 1) + np.clip(x, x[0], np.inf),
    "where": lambda x: np.where(MASK, x, 3.0),
    "sums": lambda x: x.sum() + np.sum(x, 0) + x.mean(1, keepdims=True) + np.mean(x, axis=(0, 1)),
    "extremes": lambda x: x.min(0) + np.max(x, -1, keepdims=True) + np.min(x) + x.max(),
    "joins": lambda x: np.concatenate([np.stack([x[0], M[0, :3], x[1]], 1), x]),
    "comparisons": lambda x: 1.0 * (x > 1) + 2 * (x <= x[::-1]) + 4 * (M[0, 1:] + 1.6 >= x),
    "equality": lambda x: np.where(x == x[0], x, 2.0) + (x != x[1]) + np.sign(x - 1),
    "choices": lambda x: np.where(x < 1, +x, np.ones_like(x)) + np.zeros_like(x) + x.clip(max=1),
    "spreads": lambda x: x.var(0) + np.std(x, axis=1, keepdims=True) + np.prod(x, 0) + np.amax(x),
    "norms": lambda x: sum(np.linalg.norm(x - 1, p, 0) for p in (1, 2, np.inf)) + np.linalg.norm(x),
    "running sums": lambda x: np.cumsum(x, 0) + x.cumsum(-1) + np.cumsum(x)[-3:],
    "dots": lambda x: x.dot(x.T).dot(M[:2]) + np.dot(x[0], M) + np.dot(2, x[0].dot(x[1])),
    "triangles": lambda x: np.triu(x, 1) + 2 * np.tril(x) + np.diagonal(x)[:, None],
    "padding": lambda x: np.pad(x, 1, constant_values=2) + np.pad(x, ((0, 2), (2, 0)), "reflect"),
    "splits": lambda x: np.split(x, [1], 1)[1] + np.split(x, len(x))[1][:, :2],
    "methods": lambda x: x[None].transpose(2, 0, 1).squeeze(1).swapaxes(0, 1).flatten(),
    "moves": lambda x: np.roll(np.tile(np.flip(np.transpose(x), 0), 2), 1).reshape(-1, 2),
}


@pytest.mark.parametrize("name", CODE)
def test_tensors_take_numpys_functions(name):
    builder, point = Builder(6), np.random.default_rng(0).uniform(0.5, 1.5, (2, 3))
    with numerics():
        result, expected = CODE[name](builder.tensor(0).reshape(2, 3)), CODE[name](point)
        values = builder.graph(result).evaluate(point.reshape(1, -1))[-1]
    assert result.shape == expected.shape
    np.testing.assert_allclose(values.ravel(), expected.ravel(), rtol=1e-12)


@pytest.mark.parametrize("function", [np.sort, np.arctanh, np.add.accumulate, np.asarray, bool])
def test_other_functions_are_refused(function):
    with pytest.raises(TypeError):
        function(Builder(3).tensor(0))
