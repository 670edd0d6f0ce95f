"""The forward sweep: cheap bounds on every node, each refined before the next is reached."""

from collections.abc import Callable

import numpy as np

from polypath import rounding
from polypath.bounds.affine import Form, interval_form, through_band, through_linear, with_symbols
from polypath.bounds.ball import Ball
from polypath.bounds.region import Bounds, Box, Interval
from polypath.bounds.relaxed import Relaxed
from polypath.bounds.tighten import tighten_paths
from polypath.graph import Activation, Graph, Linear
from polypath.machine.budget import Budget

# Given the graph relaxed up to a node that has its cheap bounds, returns better ones.
Refine = Callable[[Relaxed, int], Interval]

_STALE = 1.0  # times the width of the bounds


def propagate(
    graph: Graph, region: Box, known: Bounds, symbols: int = 0, refine: Refine | None = None
) -> Relaxed:
    """Bound all of `graph.bounded`, following each region's widest `symbols` inputs linearly.

    So are the neurons of a narrow layer before a wide one, as intervals would lose most there.
    """
    relaxed = Relaxed(graph, region)
    forms = {0: _input_form(region, symbols)}
    for index, node in enumerate(graph.nodes):
        relaxed.enter(index)
        if isinstance(node, Linear):
            if symbols and index in graph.widenings:
                symbols += graph.nodes[source := node.sources[0]].size
                forms = {i: with_symbols(form, i == source, symbols) for i, form in forms.items()}
            forms[index] = through_linear(node, forms, len(graph.nodes) + symbols)
            if index in graph.columns:
                forms[index] = _bound(relaxed, index, forms[index], known.get(index), refine)
        elif isinstance(node, Activation):
            bounds = relaxed.bounds[node.source]
            if symbols:
                band = relaxed.relaxations[index].band(*bounds)
                forms[index] = through_band(forms[node.source], *band)
            else:
                forms[index] = interval_form(*node.function.image(*bounds))
        for source in graph.last_read_by(index):
            del forms[source]
    return relaxed


def _bound(
    relaxed: Relaxed, index: int, form: Form, known: Interval | None, refine: Refine | None
) -> Form:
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
    return interval_form(*relaxed.bounds[index])


def _renewed(form: Form, bounds: Interval) -> Form:
    """A form's radius grows with each layer. Once that alone dwarfs the bounds, they replace it."""
    is_stale = form.radius > _STALE * (bounds.upper - bounds.lower)
    if not is_stale.any():
        return form
    centre, radius = rounding.centre_radius(*bounds)
    affine = np.where(is_stale, 0, form.affine)
    affine[0] = np.where(is_stale, centre, affine[0])
    radius = np.where(is_stale, radius, form.radius)
    return Form(affine, radius, (np.abs(affine).sum(0) + radius).max(0))


def _interval(form: Form) -> tuple[Interval, np.ndarray]:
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
    forms = {0: interval_form(relaxed.region.lower, relaxed.region.upper)}
    for source in set(node.sources) - {0}:
        if activation := graph.activations.get(source):
            ends = activation.function.image(*relaxed.bounds[activation.source])
        elif source in relaxed.bounds:
            ends = relaxed.bounds[source]
        else:
            return relaxed.bounds[index]
        forms[source] = interval_form(*ends)
    return _interval(through_linear(node, forms, len(graph.nodes)))[0]


def _input_form(region: Box, symbols: int) -> Form:
    form = interval_form(region.lower, region.upper)
    if not symbols:
        return form
    radius, boxes = form.radius.copy(), np.arange(len(region))
    widest = np.argsort(-radius, 1)[:, :symbols].T  # (symbols, batch)
    generators = np.zeros((*widest.shape, radius.shape[1]), radius.dtype, like=radius)
    generators[np.arange(len(widest))[:, None], boxes, widest] = radius[boxes, widest]
    radius[boxes, widest] = 0
    return Form(np.concatenate([form.affine, generators]), radius, form.magnitude)
