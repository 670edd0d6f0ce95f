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

_STALE = 1.0  # times the width of the bounds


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
            forms[index] = _through_linear(node, forms, len(graph.nodes) + symbols)
            if index in graph.columns:
                forms[index] = _bound(relaxed, index, forms[index], known.get(index), refine)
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


def _bound(
    relaxed: Relaxed, index: int, form: _Form, known: Interval | None, refine: Refine | None
) -> _Form:
    """Give a node its bounds. Returns the form to go on with."""
    graph, symbols = relaxed.graph, len(form.affine) - 1
    found, size = _interval(form)
    relaxed.set_bounds(index, found.meet(known or Interval.everything((), size.dtype)))
    if isinstance(relaxed.region, Ball) and not (relaxed.relaxations or known):
        # Intervals see only the ball's box, but the first layer can be had exactly.
        every = np.ones(size.shape, bool)
        relaxed.set_bounds(index, tighten_paths(relaxed, index, every, ["area"], Budget()))
    if graph.linear(index).is_copy:
        if symbols and _feeds_a_curve(graph, index):
            relaxed.set_bounds(index, _copied(relaxed, index).meet(relaxed.bounds[index]))
    elif refine and index != graph.output:
        relaxed.nonlinear_radius[index] = form.radius
        relaxed.set_bounds(index, refine(relaxed, index))
    if symbols:
        return _renewed(form._replace(magnitude=size.max(0)), relaxed.bounds[index])
    return _interval_form(*relaxed.bounds[index])


def _renewed(form: _Form, bounds: Interval) -> _Form:
    """A form's radius grows with each layer. Once that alone dwarfs the bounds, they replace it."""
    is_stale = form.radius > _STALE * (bounds.upper - bounds.lower)
    if not is_stale.any():
        return form
    centre, radius = rounding.centre_radius(*bounds)
    affine = np.where(is_stale, 0, form.affine)
    affine[0] = np.where(is_stale, centre, affine[0])
    radius = np.where(is_stale, radius, form.radius)
    return _Form(affine, radius, (np.abs(affine).sum(0) + radius).max(0))


def _interval(form: _Form) -> tuple[Interval, np.ndarray]:
    """The form's range, and a bound on its size."""
    centre, spread = form.affine[0], form.spread
    size = np.abs(centre) + spread
    spread = spread + rounding.gamma(len(form.affine) - 1, size.dtype) * size
    return Interval(centre - spread, centre + spread), size


def _feeds_a_curve(graph: Graph, index: int) -> bool:
    """The operands of products are many, and forward bounds serve them well."""
    return any(function.arity == 1 for function in graph.functions.get(index, ()))


def _copied(relaxed: Relaxed, index: int) -> Interval:
    """A copy has the bounds of what it copies, which may be far better than its form's."""
    graph, node = relaxed.graph, relaxed.graph.linear(index)
    forms = {0: _interval_form(relaxed.region.lower, relaxed.region.upper)}
    for source in set(node.sources) - {0}:
        if activation := graph.activations.get(source):
            ends = activation.function.image(*relaxed.bounds[activation.source])
        elif source in relaxed.bounds:
            ends = relaxed.bounds[source]
        else:
            return relaxed.bounds[index]
        forms[source] = _interval_form(*ends)
    return _interval(_through_linear(node, forms, len(graph.nodes)))[0]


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
