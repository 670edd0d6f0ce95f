"""Back-substitution: the one backward walk, and multi-path bounds built on it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polypath import rounding
from polypath.arrays import breadth, on_device
from polypath.bounds.domain import Forms
from polypath.bounds.region import Interval
from polypath.bounds.relaxed import Relaxed
from polypath.graph import Activation, Linear
from polypath.graph.functions import Path
from polypath.graph.nodes import accumulate
from polypath.resources import Budget

_CACHE_BYTES = 1 << 18  # of one array of coefficients, so that a few fit in the L2 cache
_LOCAL_NEURONS = 128  # bounded together in one cone
_LARGE = 1 << 19  # multiply-adds a row, above which a cone pays for being cut out


class Walk(NamedTuple):
    """start >= coefficients.values + constant - error, over the nodes where the walk stopped."""

    coefficients: dict[int, np.ndarray]
    constant: Any
    error: Any

    def at_input(self, relaxed: Relaxed, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The linear form of a whole walk that had rows of this shape."""
        inputs = relaxed.graph.inputs
        coefficients = self.coefficients.get(0, np.zeros(inputs, relaxed.dtype))
        constant = np.empty(shape, relaxed.dtype, like=coefficients)
        constant[...] = self.constant - self.error
        if relaxed.slack is not None:
            constant = rounding.down(constant)
        return np.broadcast_to(coefficients, (*shape, inputs)), constant


def substitute(
    relaxed: Relaxed,
    pending: dict[int, np.ndarray],
    knobs: Mapping[int, np.ndarray],
    tape: dict[int, np.ndarray] | None = None,
    stop: int = 0,
) -> Walk:
    """Bound a linear function of some nodes from below, by one of the nodes up to `stop`.

    `pending` holds its coefficients (..., rows, neurons) by node, and is used up. `tape` receives
    the coefficients that reach each activation.
    """
    constant: Any = 0
    error: Any = 0
    if relaxed.slack is not None:
        error = relaxed.underflow
        for index in pending.keys() - relaxed.relaxations.keys() - {0}:
            error = error + np.abs(pending[index]) @ relaxed.slack[index]
    for index in range(max(pending, default=0), stop, -1):
        if (a := pending.pop(index, None)) is None:
            continue
        node = relaxed.graph.nodes[index]
        if isinstance(node, Linear):
            constant = constant + a @ node.bias
            for source, operator in node.terms:
                accumulate(pending, source, operator.T(a))
        elif isinstance(node, Activation):
            if relaxed.slack is not None:
                error = error + np.abs(a) @ relaxed.slack[index]
            if tape is not None:
                tape[index] = a
            coefficients, offset = relaxed.relaxations[index].pull(a, knobs[index])
            constant = constant + offset
            accumulate(pending, node.source, coefficients)
    return Walk(pending, constant, error)


def substitute_neurons(
    relaxed: Relaxed,
    target: int,
    neurons: np.ndarray,
    signs: np.ndarray,
    knobs: Mapping[int, np.ndarray],
    **options: Any,
) -> Walk:
    """`substitute` from `signs * target[neurons]`, whose first step needs no product."""
    node = relaxed.graph.linear(target)
    signs = signs.astype(relaxed.dtype)
    flat = np.asarray(neurons.ravel(), like=relaxed.region.lower)
    pending: dict[int, np.ndarray] = {}
    for source, operator in node.terms:
        rows = operator.rows(flat).reshape(*neurons.shape, operator.shape[1])
        accumulate(pending, source, signs[..., None] * rows)
    walk = substitute(relaxed, pending, knobs, **options)
    error = 0 if relaxed.slack is None else walk.error + relaxed.slack[target][neurons]
    return Walk(walk.coefficients, walk.constant + signs * node.bias[neurons], error)


def path_knobs(relaxed: Relaxed, paths: Sequence[Path]) -> dict[int, np.ndarray]:
    """For each activation (paths, 1, batch, neurons)."""
    return {
        index: np.stack([relaxation.knob(path) for path in paths])[:, None]
        for index, relaxation in relaxed.relaxations.items()
    }


def linear_bounds(relaxed: Relaxed, wanted: np.ndarray, paths: Sequence[Path]) -> Forms:
    """Each path's form below the outputs `wanted` (batch, rows)."""
    graph, knobs = relaxed.graph, path_knobs(relaxed, paths)
    widest = max(node.size for node in graph.nodes)
    step = max(
        1, (min(breadth(relaxed.region.lower), 32) << 22) // (len(paths) * len(wanted) * widest)
    )
    parts = []
    for start in range(0, max(1, wanted.shape[1]), step):
        rows = wanted.T[start : start + step]
        walk = substitute_neurons(relaxed, graph.output, rows, np.ones(1), knobs)
        parts.append(walk.at_input(relaxed, (len(paths), *rows.shape)))
    return Forms(*(np.concatenate(arrays, 1) for arrays in zip(*parts, strict=True)))


# Bounds some neurons of a node. It gets the relaxed graph with one region a row, the node, and the
# neurons (rows,), and returns lower bounds (2, rows) on each neuron and on its negation.
NeuronBounder = Callable[[Relaxed, int, np.ndarray], np.ndarray]


def tighten(
    relaxed: Relaxed,
    target: int,
    chosen: np.ndarray,
    bounder: NeuronBounder,
    copies: int,
    budget: Budget,
    passes: int = 1,
) -> Interval:
    """The node's bounds, improved where `chosen` (batch, neurons). Rows go in chunks.

    `copies` is how many coefficient rows the bounder keeps for each neuron, and `passes` about how
    often it walks with them.
    """
    owners, neurons = np.nonzero(np.asarray(chosen, like=relaxed.region.lower))

    def run(chunk: tuple[Relaxed, int, np.ndarray, np.ndarray]) -> np.ndarray:
        part, node, rows, numbers = chunk
        if budget.expired():
            return np.full((2, len(rows)), -np.inf)
        return bounder(part.take(owners[rows], node), node, numbers)

    def chunks(part: Relaxed, node: int, rows: np.ndarray, numbers: np.ndarray) -> Iterator[Any]:
        widest = max(earlier.size for earlier in part.graph.nodes[:node]) or 1
        # Large matrices need some hundreds of rows to run at speed, whatever the cache.
        step = max(_CACHE_BYTES // (part.dtype.itemsize * widest), min(384, (1 << 21) // widest))
        if on_device(part.region.lower):
            step = min(budget.room(part.region.lower) // 512, 1 << 27) // widest
        step = max(1, step // copies)
        if part is relaxed:
            step = -(-len(rows) // (threads.cores * -(-len(rows) // (step * threads.cores))))
        for start in range(0, len(rows), step):
            yield part, node, rows[start : start + step], numbers[start : start + step]

    def run_cone(rows: np.ndarray) -> np.ndarray:
        if budget.expired():
            return np.full((2, len(rows)), -np.inf)
        own, numbers = np.unique(neurons[rows], return_inverse=True)
        part, _ = relaxed.cone(target, own)
        return np.hstack([run(chunk) for chunk in chunks(part, part.graph.output, rows, numbers)])

    order, places = np.arange(len(neurons), like=neurons), relaxed.graph.linear(target).places
    cost = sum(relaxed.graph.costs[:target]) + relaxed.region.cost
    work = len(neurons) * copies * passes * cost
    threads = budget if work > 1 << 27 else Budget()
    if not len(neurons):
        return relaxed.bounds[target]
    is_tiled = places is not None and cost > _LARGE
    # A device takes whole rows. Beyond some size, tiles on the host need far less work than that.
    if on_device(relaxed.region.lower) or budget.offloads(
        1 << 32 < work < 1 << (44 if is_tiled else 62)
    ):
        threads, placed = Budget(), relaxed.moved(budget.put)
        results = [run(chunk) for chunk in chunks(placed, target, order, neurons)]
    elif places is not None and is_tiled:  # a cone for each tile of neurons
        order = np.lexsort((neurons, places[neurons]))
        starts = np.flatnonzero(np.diff(neurons[order], prepend=-1))
        results = threads.map(run_cone, np.split(order, starts[_LOCAL_NEURONS::_LOCAL_NEURONS]))
    elif work > _LARGE << 10:  # one for each thread, to be rid of the dead neurons
        results = threads.map(run_cone, np.array_split(order, min(len(order), threads.cores)))
    else:
        results = threads.map(run, list(chunks(relaxed, target, order, neurons)))
    found, cells = np.hstack(results), (owners[order], neurons[order])
    lower, upper = relaxed.bounds[target].map(np.copy)
    lower[cells], upper[cells] = np.fmax(lower[cells], found[0]), np.fmin(upper[cells], -found[1])
    return Interval(lower, upper)


BOTH_SIGNS = np.array([[1.0], [-1.0]])


def path_bounds(
    relaxed: Relaxed, node: int, neurons: np.ndarray, paths: Sequence[Path]
) -> np.ndarray:
    """(paths, 2, rows) lower bounds on each neuron and on its negation."""
    walk = substitute_neurons(relaxed, node, neurons, BOTH_SIGNS, path_knobs(relaxed, paths))
    return relaxed.region.minimum(*walk.at_input(relaxed, (len(paths), 2, len(neurons))))


def tighten_paths(
    relaxed: Relaxed, target: int, chosen: np.ndarray, paths: Sequence[Path], budget: Budget
) -> Interval:
    """Substitute back along every path, and keep the best bound of each chosen neuron."""

    def bounder(part: Relaxed, node: int, neurons: np.ndarray) -> np.ndarray:
        return path_bounds(part, node, neurons, paths).max(0)

    return tighten(relaxed, target, chosen, bounder, 2 * len(paths), budget)
