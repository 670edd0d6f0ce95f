"""A soundness check for plugin authors: `check_domain(MyDomain())`."""

from collections.abc import Sequence

import numpy as np

from polypath.api import numerics
from polypath.bounds import Batch, Box, Domain, propagate
from polypath.graph import RELU, Convolution, Function, Graph
from polypath.model.tensor import Builder, Tensor, concatenate
from polypath.task import checked_bound


def random_graph(random: np.random.Generator, functions: Sequence[Function] = (RELU,)) -> Graph:
    """A small network with dense, convolutional, residual and pooling layers."""
    builder = Builder(int(random.integers(1, 7)))
    x = builder.tensor(0)

    def dense(size: int) -> Tensor:
        return (
            x.dot(random.normal(size=(x.size, size)) / np.sqrt(x.size))
            + random.normal(size=size) / 3
        )

    for _ in range(random.integers(1, 5)):
        kind, function = random.integers(4), functions[int(random.integers(len(functions)))]
        z = dense(8)
        if kind == 1:
            images = np.arange(8).reshape(4, 2), np.arange(6).reshape(3, 2)
            z = z.transform(Convolution.over(random.normal(size=(2, 2, 2)), [1], *images, (6, 8)))
        h = z * z[::-1] if function.arity == 2 else z.apply(function)
        if kind == 2:
            h = h + dense(8)
        if kind == 3:
            h = concatenate([h.reshape(4, 2).max(1), x[:2] * -2.0], 0)
        x = h
    return builder.graph(dense(3))


def check_domain(
    domain: Domain, functions: Sequence[Function] = (RELU,), graphs: int = 30, seed: int = 0
) -> None:
    """Raise AssertionError if a sampled execution escapes the domain's bounds or linear forms.

    The networks are random, with activations drawn from `functions`. Boxes range from points to
    wide ones, alone and in batches, with and without bounds known beforehand.
    """
    for number in range(graphs):
        random = np.random.default_rng([seed, number])
        graph, count = random_graph(random, functions), int(random.choice([1, 4]))
        centre = random.normal(size=(count, graph.inputs))
        radius = random.random(centre.shape) * random.choice([0, 0.01, 0.3, 1], (count, 1))
        region = Box(centre - radius, centre + radius)
        wanted = np.tile(random.permutation(graph.outputs)[:2], (count, 1))
        with numerics():
            known = propagate(graph, region, {}).bounds if number % 2 else {}
            estimate = checked_bound(domain, graph, Batch(region, wanted, known))
        steps = np.clip(random.uniform(-1.5, 1.5, (300, *centre.shape)), -1, 1)  # many on faces
        points = np.clip(centre + steps * radius, region.lower, region.upper)
        values, where = graph.evaluate(points), f"on graph {number} of seed {seed}"
        for node, (lower, upper) in estimate.bounds.items():
            _assert_below(lower, values[node], f"a lower bound of node {node} is too high {where}")
            _assert_below(values[node], upper, f"an upper bound of node {node} is too low {where}")
        if estimate.forms:
            forms = np.einsum("frbi,sbi->fsbr", estimate.forms.coefficients, points)
            forms += estimate.forms.constant.swapaxes(1, 2)[:, None]
            outputs = np.take_along_axis(values[-1], wanted[None], 2)
            _assert_below(forms, outputs, f"a linear form is above its output {where}")


def _assert_below(low: np.ndarray, high: np.ndarray, message: str) -> None:
    """The samples are computed in float64 too, so they get a few roundings' grace."""
    excess = low - high - 1e-14 * (1 + np.minimum(np.abs(low), np.abs(high)))
    if (excess > 0).any():
        raise AssertionError(f"{message}, by {np.nanmax(excess):.3g}")
