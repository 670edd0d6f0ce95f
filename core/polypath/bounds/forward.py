"""The forward sweep: cheap bounds on every node, each refined before the next is reached."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polypath import rounding
from polypath.bounds.ball import Ball
from polypath.bounds.region import Bounds, Box, Interval
from polypath.bounds.relaxed import Relaxed
from polypath.bounds.tighten import tighten_paths
from polypath.graph import Activation, Graph, Linear
from polypath.machine.budget import Budget

# Given the graph relaxed up to a node that has its cheap bounds, returns better ones.
Refine = Callable[[Relaxed, int], Interval]


class _Form(NamedTuple):
    """The node lies within `radius` of affine[0] + sum of affine[k] * e_k, each e_k in [-1, 1].

    Without symbols e_k this is interval arithmetic.
    """

    affine: np.ndarray  # (1 + symbols, batch, neurons)
    radius: np.ndarray  # (batch, neurons)
    magnitude: np.ndarray  # (neurons,) bounds the sizes of all these, added up

    @property
    def spread(self) -> np.ndarray:
        return np.abs(self.affine[1:]).sum(0) + self.radius if len(self.affine) > 1 else self.radius


def propagate(
    graph: Graph, region: Box, known: Bounds, symbols: int = 0, refine: Refine | None = None
) -> Relaxed:
    """Bound all of `graph.bounded`, following each region's widest `symbols` inputs linearly."""
    relaxed = Relaxed(graph, region)
    forms = {0: _input_form(region, symbols)}
    last_use = {source: i for i, node in enumerate(graph.nodes) for source in node.sources}
    for index, node in enumerate(graph.nodes):
        relaxed.enter(index)
        if isinstance(node, Linear):
            form = _through_linear(node, forms, len(graph.nodes) + symbols)
            if index in graph.columns:
                centre, spread = form.affine[0], form.spread
                size = np.abs(centre) + spread
                spread = spread + rounding.gamma(symbols, size.dtype) * size
                earlier = known.get(index, Interval.everything((), size.dtype))
                relaxed.set_bounds(index, Interval(centre - spread, centre + spread).meet(earlier))
                if isinstance(region, Ball) and not (relaxed.relaxations or index in known):
                    # Intervals see only the ball's box, but the first layer can be had exactly.
                    every = np.ones(size.shape, bool)
                    exact = tighten_paths(relaxed, index, every, ["area"], Budget())
                    relaxed.set_bounds(index, exact)
                if refine and index != graph.output and not node.is_copy:
                    relaxed.nonlinear_radius[index] = form.radius
                    relaxed.set_bounds(index, refine(relaxed, index))
                if symbols:
                    form = form._replace(magnitude=size.max(0))
                else:
                    form = _interval_form(*relaxed.bounds[index])
            forms[index] = form
        elif isinstance(node, Activation):
            bounds = relaxed.bounds[node.source]
            if symbols:
                band = relaxed.relaxations[index].band(*bounds)
                forms[index] = _through_band(forms[node.source], *band)
            else:
                forms[index] = _interval_form(*node.function.image(*bounds))
        for source in node.sources:
            if source and last_use[source] == index:
                forms.pop(source, None)
    return relaxed


def _interval_form(lower: np.ndarray, upper: np.ndarray) -> _Form:
    centre, radius = rounding.centre_radius(lower, upper)
    return _Form(centre[None], radius, (np.abs(centre) + radius).max(0))


def _input_form(region: Box, symbols: int) -> _Form:
    form = _interval_form(region.lower, region.upper)
    if not symbols:
        return form
    radius, boxes = form.radius.copy(), np.arange(len(region))
    widest = np.argsort(-radius, 1)[:, :symbols].T  # (symbols, batch)
    generators = np.zeros((*widest.shape, radius.shape[1]), radius.dtype, like=radius)
    generators[np.arange(len(widest))[:, None], boxes, widest] = radius[boxes, widest]
    radius[boxes, widest] = 0
    return _Form(np.concatenate([form.affine, generators]), radius, form.magnitude)


def _through_linear(node: Linear, forms: dict[int, _Form], terms: int) -> _Form:
    affines, radii, magnitudes = ({i: form[k] for i, form in forms.items()} for k in range(3))
    magnitude, error = node.size_and_error(magnitudes, terms)
    affine = node.combine(affines)
    affine[0] += node.bias
    radius = node.combine(radii, absolute=True)
    radius += error
    return _Form(affine, radius, magnitude)


def _through_band(form: _Form, slope: np.ndarray, low: np.ndarray, high: np.ndarray) -> _Form:
    """The function lies from `low` to `high` above the sum of `slope` times each operand."""
    size, dtype = low.shape[-1], low.dtype
    scale = np.abs(slope)
    affine = form.affine * slope
    radius = form.radius * scale
    magnitude = form.magnitude * scale.max(0)
    if slope.shape[-1] != size:
        affine, radius, magnitude = (
            a.reshape(*a.shape[:-1], -1, size).sum(-2) for a in (affine, radius, magnitude)
        )
    magnitude += Interval(low, high).magnitude
    affine[0] += (low + high) / 2
    radius += (high - low) / 2
    radius += rounding.gamma(6, dtype) * magnitude + len(affine) * rounding.underflow(dtype)
    return _Form(affine, radius, magnitude)
