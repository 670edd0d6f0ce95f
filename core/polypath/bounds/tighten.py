"""Tightening a node's bounds neuron by neuron, in pieces that suit the machine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from polypath import rounding
from polypath.bounds.backward import Line, Walk, path_alphas, substitute_neurons
from polypath.bounds.region import Interval
from polypath.bounds.relaxed import Relaxed, RelaxedGraph, require_proof
from polypath.graph.activations.function import Path
from polypath.kernels import on_device
from polypath.machine.budget import Budget

_CACHE_BYTES = 1 << 18  # of one array of coefficients, so that a few fit in the L2 cache
_LOCAL_NEURONS = 128  # bounded together in one cone
_LARGE = 1 << 19  # multiply-adds a row, above which a cone pays for being cut out
# In multiply-adds for a whole node: from where on threads pay, dropping dead neurons does, and a
# device does; and from where on tiles on the host beat whole rows on a device.
_THREAD_WORK, _PRUNING_WORK, _DEVICE_WORK, _TILED_WORK = 1 << 27, 1 << 29, 1 << 32, 1 << 44

BOTH_SIGNS = np.array([[1.0], [-1.0]])

# Bounds some neurons of a node. It gets the relaxed graph with one region a row, the node, and the
# neurons (rows,), and returns lower bounds (2, rows) on each neuron and on its negation.
NeuronBounder = Callable[[Relaxed, int, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class _Rows:
    """Each row is one neuron in one region. All methods return what a bounder does."""

    owners: np.ndarray
    neurons: np.ndarray
    bounder: NeuronBounder
    copies: int
    budget: Budget

    def __len__(self) -> int:
        return len(self.neurons)

    def __getitem__(self, which: np.ndarray | slice) -> "_Rows":
        return replace(self, owners=self.owners[which], neurons=self.neurons[which])

    def chunks(self, relaxed: Relaxed, node: int, cores: int = 1) -> Iterator["_Rows"]:
        widest, like = max(n.size for n in relaxed.graph.nodes[:node]) or 1, relaxed.region.lower
        # Large matrices need some hundreds of rows to run at speed, whatever the cache.
        step = max(_CACHE_BYTES // (like.dtype.itemsize * widest), min(384, (1 << 21) // widest))
        if on_device(like):
            step = min(self.budget.room(like) // 512, 1 << 27) // widest
        count = cores * -(-len(self) // (max(1, step // self.copies) * cores))
        step = -(-len(self) // count)
        return (self[start : start + step] for start in range(0, len(self), step))

    def at_once(self, relaxed: Relaxed, node: int) -> np.ndarray:
        if self.budget.expired():
            return np.full((2, len(self)), -np.inf)
        return self.bounder(relaxed.take(self.owners, node), node, self.neurons)

    def in_turn(self, relaxed: Relaxed, node: int) -> np.ndarray:
        return np.hstack([chunk.at_once(relaxed, node) for chunk in self.chunks(relaxed, node)])

    def in_cone(self, relaxed: Relaxed, node: int) -> np.ndarray:
        if self.budget.expired():
            return self.at_once(relaxed, node)
        distinct, numbers = np.unique(self.neurons, return_inverse=True)
        part, _ = relaxed.cone(node, distinct)
        return replace(self, neurons=numbers).in_turn(part, part.graph.output)


def tighten_neurons(
    relaxed: Relaxed,
    target: int,
    chosen: np.ndarray,
    bounder: NeuronBounder,
    copies: int,
    budget: Budget,
    passes: int = 1,
) -> Interval:
    """The node's bounds, improved where `chosen` (batch, neurons).

    `copies` is how many coefficient rows the bounder keeps for each neuron, and `passes` about how
    often it walks with them.
    """
    require_proof(relaxed)
    known, places = relaxed.bounds[target], relaxed.graph.linear(target).places
    owners, neurons = np.nonzero(np.asarray(chosen, like=relaxed.region.lower))
    rows = _Rows(owners, neurons, bounder, copies, budget)
    if not len(rows) or budget.expired():
        return known
    cost = sum(relaxed.graph.costs[:target]) + relaxed.region.cost
    work, is_tiled = len(rows) * copies * passes * cost, places is not None and cost > _LARGE
    threads = budget if work > _THREAD_WORK else Budget()
    # A device takes whole rows. Beyond some size, tiles on the host are far less work than that.
    suits_device = work > _DEVICE_WORK and (work < _TILED_WORK or not is_tiled)
    if on_device(relaxed.region.lower) or budget.offloads(suits_device):
        parts = [rows.in_turn(relaxed.moved(budget.put), target)]
    elif is_tiled or work > _PRUNING_WORK:
        if places is not None and is_tiled:  # a cone for each tile of neurons
            rows = rows[np.lexsort((rows.neurons, places[rows.neurons]))]
            cuts = np.flatnonzero(np.diff(rows.neurons, prepend=-1))[::_LOCAL_NEURONS]
        else:  # one for each thread, to be rid of the dead neurons
            cuts = np.arange(0, len(rows), -(-len(rows) // threads.cores))
        groups = [rows[span] for span in map(slice, cuts, [*cuts[1:], None])]
        parts = threads.map(lambda group: group.in_cone(relaxed, target), groups)
    else:
        groups = list(rows.chunks(relaxed, target, threads.cores))
        parts = threads.map(lambda group: group.at_once(relaxed, target), groups)
    found, cells, (lower, upper) = np.hstack(parts), (rows.owners, rows.neurons), known.map(np.copy)
    lower[cells], upper[cells] = np.fmax(lower[cells], found[0]), np.fmin(upper[cells], -found[1])
    return Interval(lower, upper)


def path_bounds(
    relaxed: RelaxedGraph, node: int, neurons: np.ndarray, paths: Sequence[Path]
) -> np.ndarray:
    """(paths, 2, rows) lower bounds on each neuron and on its negation."""
    walk = substitute_neurons(relaxed, node, neurons, BOTH_SIGNS, path_alphas(relaxed, paths))
    return relaxed.region.minimum(*walk.at_input(relaxed, (len(paths), 2, len(neurons))))


def tighten_paths(
    relaxed: Relaxed, target: int, chosen: np.ndarray, paths: Sequence[Path], budget: Budget
) -> Interval:
    """Substitute back along every path, and keep the best bound of each chosen neuron."""

    def bounder(part: Relaxed, node: int, neurons: np.ndarray) -> np.ndarray:
        return path_bounds(part, node, neurons, paths).max(0)

    return tighten_neurons(relaxed, target, chosen, bounder, 2 * len(paths), budget)


def tighten_in_one_walk(
    relaxed: Relaxed, target: int, chosen: np.ndarray, budget: Budget
) -> Interval:
    """The path "parallel" on one region of a ReLU network, at half the cost.

    Each ReLU becomes the middle of its two lines, with half their distance as an error. So the walk
    for an upper bound is that for the lower bound.
    """

    def bounder(part: Relaxed, node: int, neurons: np.ndarray) -> np.ndarray:
        middles: dict = {}
        errors = list(part.errors)
        for index, relaxation in part.relaxations.items():
            lines = relaxation.lines(relaxation.alpha("parallel"))
            half = rounding.up(lines.upper_offset[0] / 2)
            middles[index] = Line(lines.upper_slope[0], offset=half)
            errors[index] = errors[index] + half * (1 + rounding.gamma(len(half) + len(errors)))
        part = replace(part, relaxations=middles, errors=errors)
        walk = substitute_neurons(part, node, neurons, np.ones(1), dict.fromkeys(middles))  # type: ignore[arg-type]
        negated = Walk({n: -a for n, a in walk.coefficients.items()}, -walk.constant, walk.error)
        return np.stack(
            [part.region.minimum(*w.at_input(part, neurons.shape)) for w in (walk, negated)]
        )

    return tighten_neurons(relaxed, target, chosen, bounder, 1, budget)
