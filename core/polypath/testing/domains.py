"""Checking a domain's bounds and forms on random networks."""

from collections.abc import Sequence

import numpy as np

from polypath.bounds import Batch, Box, Domain, Interval, checked_bound, propagate
from polypath.graph import RELU, Function
from polypath.machine.numerics import numerics
from polypath.testing.executions import check_exactly, check_samples, exact_values, random_graph

_SAMPLES = 300  # executions in each box, in float64


def check_domain(
    domain: Domain, functions: Sequence[Function] = (RELU,), graphs: int = 30, seed: int = 0
) -> None:
    """Raise AssertionError if an execution escapes the domain's bounds or linear forms.

    The networks are random, with activations drawn from `functions`. Boxes range from points to
    wide ones, alone and in batches, with and without bounds known beforehand. One execution in
    each batch is in rational arithmetic, which shows a missing rounding term. A domain with
    `single_precision` is checked in float32 too.
    """
    takes_float32 = getattr(domain, "single_precision", False)
    for number in range(graphs):
        random = np.random.default_rng([seed, number])
        graph, count = random_graph(random, functions, number % 3 == 2), int(random.choice([1, 4]))
        # Float32 numbers, so that a point is still a point in that type.
        centre = random.normal(size=(count, graph.inputs)).astype(np.float32).astype(float)
        radius = random.random(centre.shape) * random.choice([0, 0, 0.01, 0.3, 1], (count, 1))
        ends = Interval(centre - radius, centre + radius)
        wanted = np.tile(random.permutation(graph.outputs)[:2], (count, 1))
        steps = random.uniform(-1.5, 1.5, (_SAMPLES, *centre.shape)).clip(-1, 1)  # many on faces
        points = np.clip(centre + steps * radius, *ends)
        narrowest = int(radius.sum(1).argmin())
        exact = exact_values(graph, points[0, narrowest], random)
        for dtype in (np.float64, np.float32) if takes_float32 else (np.float64,):
            typed = graph if dtype is np.float64 else graph.float32
            with numerics():
                region = Box(*ends.outwards(dtype))
                known = propagate(typed, region, {}).bounds if number % 2 else {}
                estimate = checked_bound(domain, typed, Batch(region, wanted, known))
                where = f"on graph {number} of seed {seed}, in {np.dtype(dtype)}"
                check_samples(estimate, graph.evaluate(points), wanted, where)
                check_exactly(estimate, exact, narrowest, wanted[narrowest], graph.output, where)
