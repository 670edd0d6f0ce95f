"""Interval arithmetic, and back-substitution along one path or several."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from polypath.bounds import (
    Batch,
    Estimate,
    Forms,
    Interval,
    Relaxed,
    linear_bounds,
    propagate,
    tighten_paths,
)
from polypath.graph import Graph, Path
from polypath.options import require
from polypath.task import Budget

_WORTHWHILE = 0.05  # of an interval
_MOST_COEFFICIENTS = 1 << 23  # of one region in one backward walk, which takes about a second
MAX_SYMBOLS = 32  # beyond so many free inputs, following them forward costs more than it saves


@dataclass(frozen=True)
class IntervalDomain:
    """Interval arithmetic: the fastest and the loosest."""

    single_precision = True

    def bound(self, graph: Graph, batch: Batch) -> Estimate:
        relaxed = propagate(graph, batch.region, batch.known)
        return Estimate(relaxed.bounds, relaxed=relaxed)


def count_symbols(batch: Batch) -> int:
    centre, radius = batch.region.ball
    free = int((radius > 1e-7 * np.abs(centre)).sum(1).max())
    return free if free <= MAX_SYMBOLS and np.isfinite(radius).all() else 0


def is_affine(graph: Graph, node: int) -> bool:
    """Whether interval arithmetic is already exact on the node."""
    sources = graph.nodes[node].sources
    if len(sources) != 1:
        return not sources
    (source,) = sources
    return source == 0 or (
        source not in graph.activations
        and graph.linear(source).is_gather
        and all(op.fan <= 1 and s == 0 for s, op in graph.linear(source).terms)
    )


def _copied_into_curves(graph: Graph) -> set[int]:
    """The nodes whose bounds reach a function of one operand by way of a copy."""
    return {
        source
        for node, functions in graph.functions.items()
        if graph.linear(node).is_copy and any(function.arity == 1 for function in functions)
        for source in graph.nodes[node].sources
    }


def finish(
    relaxed: Relaxed, wanted: np.ndarray, paths: tuple[Path, ...], budget: Budget
) -> Estimate:
    """Substitute the wanted outputs back, and report.

    Many outputs of a large network go piece by piece, for as long as there is time.
    """
    graph, count = relaxed.graph, wanted.shape[1]
    lower, upper = relaxed.bounds[graph.output]
    lower, regions = lower.copy(), np.arange(len(wanted))[:, None]
    step = max(1, _MOST_COEFFICIENTS // (len(paths) * max(node.size for node in graph.nodes)))
    keeps_forms = count <= step or len(paths) * count * graph.inputs <= _MOST_COEFFICIENTS
    pieces = []
    for start in range(0, max(1, count), step):
        if count > step and budget.expired():
            keeps_forms = False
            break
        rows = wanted[:, start : start + step]
        piece = linear_bounds(relaxed, rows, paths)
        least = relaxed.region.minimum(*piece).max(0).T
        lower[regions, rows] = np.fmax(lower[regions, rows], least)
        pieces += [piece] if keeps_forms else []
    relaxed.set_bounds(graph.output, Interval(lower, upper))
    return Estimate(relaxed.bounds, Forms.joined(pieces) if keeps_forms else None, relaxed)


@dataclass(frozen=True)
class Symbolic:
    """Linear forms pushed forward to the hidden neurons; only the outputs are substituted back."""

    single_precision = True

    def bound(self, graph: Graph, batch: Batch) -> Estimate:
        relaxed = propagate(graph, batch.region, batch.known, count_symbols(batch))
        return finish(relaxed, batch.wanted, ("area", "parallel"), batch.budget)


@dataclass(frozen=True)
class MultiPath:
    """Back-substitution along several paths, intersected at every neuron."""

    paths: tuple[str | float, ...] = ("area", 0.0, 1.0)
    screen: bool = False
    widest: float = math.inf  # a layer with more neurons keeps its forward bounds
    single_precision = True

    def __post_init__(self) -> None:
        valid = [
            p in ("area", "parallel") if isinstance(p, str) else 0 <= p <= 1 for p in self.paths
        ]
        require(
            all(valid) and bool(valid), 'each path is "area", "parallel" or a slope from 0 to 1'
        )

    def bound(self, graph: Graph, batch: Batch) -> Estimate:
        def forget(relaxed: Relaxed, node: int) -> None:
            """The published methods make no use of the forward bounds."""
            if not self.screen:
                lower = relaxed.bounds[node].lower
                anything = Interval.everything(lower.shape, lower.dtype, lower)
                relaxed.bounds[node] = batch.known.get(node, anything)

        def refine(relaxed: Relaxed, node: int) -> Interval:
            if is_affine(graph, node) or graph.nodes[node].size > self.widest:
                return relaxed.bounds[node]
            forward = relaxed.bounds[node]
            forget(relaxed, node)
            chosen, (lower, upper) = relaxed.unstable(node), relaxed.bounds[node]
            if not self.screen:
                chosen |= np.isinf(upper - lower)
            if symbols:  # the operands of products are many, and forward bounds serve them well
                chosen &= node in graph.functions or node in copied
                chosen &= ~(relaxed.nonlinear_radius[node] < _WORTHWHILE * (upper - lower))
            found = tighten_paths(relaxed, node, chosen, self.paths, batch.budget)
            return found.meet(forward) if batch.budget.expired() else found

        symbols = count_symbols(batch) if self.screen else 0
        copied = _copied_into_curves(graph) if symbols else set()
        relaxed = propagate(graph, batch.region, batch.known, symbols, refine)
        forward = relaxed.bounds[graph.output]
        forget(relaxed, graph.output)
        relaxed.bounds[graph.output] = relaxed.bounds[graph.output]._replace(upper=forward.upper)
        estimate = finish(relaxed, batch.wanted, self.paths, batch.budget)
        if batch.budget.expired():  # what was cut short must not be looser than the forward pass
            relaxed.set_bounds(graph.output, relaxed.bounds[graph.output].meet(forward))
        return estimate


@dataclass(frozen=True)
class _OnePath:
    path: ClassVar[str]
    screen: bool = False
    single_precision = True

    def bound(self, graph: Graph, batch: Batch) -> Estimate:
        return MultiPath((self.path,), self.screen).bound(graph, batch)


class DeepPoly(_OnePath):
    """DeepPoly, or CROWN: one path, whose lower slopes are 0 or 1, whichever leaves less area."""

    path = "area"


class FastLin(_OnePath):
    """Fast-Lin: one path, whose lower lines are parallel to the upper ones."""

    path = "parallel"
