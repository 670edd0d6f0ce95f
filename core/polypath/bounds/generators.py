"""A forward pass of generators: both bounds of every neuron, for one row per unstable neuron.

Each node is held as a zonotope: centre + G e, within a remainder, with every e in [-1, 1]. There is
a generator (a column of G) for each free input, and for each neuron that a line does not fit. In a
convolutional network a generator starts at one pixel and widens slowly, so those that start close
together form a block, which is kept as a patch.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from polypath import rounding
from polypath.bounds.affine import Form, interval_form, through_band, through_linear
from polypath.bounds.forward import propagate
from polypath.bounds.region import Bounds, Box, Interval
from polypath.bounds.relaxed import Relaxed
from polypath.graph import Activation, Graph, Linear
from polypath.graph.patches import RUN, Patch, PatchOperator, added
from polypath.machine.budget import Budget

_BLOCK = 192  # generators that start together; fewer are more local, but slower in BLAS
_LOOSE = 0.01  # of a neuron's width: a remainder beyond this becomes a generator
_NEGLIGIBLE = 1e-8  # of the usual value in its layer: unless it is below this
_MOST_BYTES = 4 << 30  # of all patches; with more, each step would take too long as well
_SAMPLE = 16  # patches from which the size of all is estimated
# Times a neuron's width: how far rounding in float32 may be estimated to grow. The estimate is some
# hundred times too high, as it leaves out that new generators widen the neurons too.
_FLOAT32_GROWTH = 30
_PROBES = 4  # random perturbations


@dataclass
class _Zonotope:
    rest: Form  # the centre and the remainder, in float64
    spread: np.ndarray  # (neurons,) at least the sum of the generators' sizes
    patches: dict[int, Patch]  # by block
    home: np.ndarray  # (neurons,) the block that moves each most, or -1

    @classmethod
    def without_generators(cls, rest: Form) -> "_Zonotope":
        size = len(rest.magnitude)
        return cls(rest, np.zeros(size), {}, np.full(size, -1))

    def boxed(self) -> "_Zonotope":
        radius = rounding.up(self.rest.radius + self.spread)
        return self.without_generators(self.rest._replace(radius=radius))

    def bounds(self) -> Interval:
        centre, radius = self.rest.affine[0], rounding.up(self.rest.radius + self.spread)
        return Interval(rounding.down(centre - radius), rounding.up(centre + radius))


def push_generators(graph: Graph, region: Box, known: Bounds, budget: Budget) -> Relaxed:
    """Bound all of `graph.bounded` over one region. Once time is up, the rest gets intervals."""
    sweep = _Sweep(graph, region, budget)
    relaxed = propagate(graph, region, known, refine=sweep.refine)
    relaxed.set_bounds(graph.output, sweep.refine(relaxed, graph.output))
    return relaxed


class _Sweep:
    """It follows behind `propagate`, whose intervals show which neurons are dead."""

    def __init__(self, graph: Graph, region: Box, budget: Budget) -> None:
        self.graph, self.budget = graph, budget
        self.readers: list[list[int]] = [[] for _ in graph.nodes]
        for index, node in enumerate(graph.nodes):
            for source in set(node.sources):
                self.readers[source].append(index)
        self.first_in_float32 = _first_in_float32(graph, region)
        self.widths: list[int] = []  # by block, the generators so far
        box = _Zonotope.without_generators(interval_form(region.lower, region.upper))
        is_free = box.rest.radius[0] > 0
        self.held = {0: self._extended(0, box, box.rest, np.ones(graph.inputs), is_free)}
        self.done = 0  # the last node that was reached

    def refine(self, relaxed: Relaxed, target: int) -> Interval:
        while self.done < target:
            if self.budget.expired():
                return relaxed.bounds[target]
            self._step(relaxed, self.done + 1)
            self.done += 1
        return relaxed.bounds[target].meet(self.held[target].bounds())

    def _step(self, relaxed: Relaxed, index: int) -> None:
        node = self.graph.nodes[index]
        if isinstance(node, Linear):
            self.held[index] = self._through_linear(relaxed, index, node)
        elif isinstance(node, Activation):
            self.held[index] = self._through_activation(relaxed, index, node)
        for source in set(node.sources):
            if source and self.readers[source][-1] == index:
                del self.held[source]

    def _dtype(self, index: int) -> Any:
        return np.float32 if index >= self.first_in_float32 else np.float64

    def _taken(self, source: int, block: int, reader: int) -> Patch | None:
        patches = self.held[source].patches
        is_last = self.readers[source][-1] == reader
        return patches.pop(block, None) if is_last else patches.get(block)

    def _through_linear(self, relaxed: Relaxed, index: int, node: Linear) -> _Zonotope:
        dtype, is_wanted = self._dtype(index), ~self._is_dead(relaxed, index)
        if self._outgrows_memory(node, is_wanted, dtype):
            self.held = {source: held.boxed() for source, held in self.held.items()}
        sources = {source: self.held[source] for source in node.sources}
        operators = [
            (source, PatchOperator(operator, is_wanted, sources[source].spread != 0, dtype))
            for source, operator in node.terms
            if sources[source].patches
        ]
        # Rounding a sum of generators costs as much as a wider remainder in its sources would.
        relative = rounding.model_gamma(sum(op.roundings + 1 for _, op in operators), dtype)
        terms = sum(operator.terms + 1 for _, operator in node.terms)
        tiny, rests = rounding.underflow(dtype), {0: self.held[0].rest}
        for source, held in sources.items():
            lost = relative * held.spread + sum(self.widths) * tiny
            rests[source] = held.rest._replace(radius=held.rest.radius + lost)
        rest = through_linear(node, rests, len(self.graph.nodes))
        largest = max((held.spread.max(initial=0) for held in sources.values()), default=0)
        rest.radius[:] += 2 * terms * tiny * (sum(self.widths) + largest)
        if not is_wanted.all():  # these get no generators, so their bounds must stand for them
            box = interval_form(*relaxed.bounds[index])
            rest = Form(*(np.where(is_wanted, a, b) for a, b in zip(rest, box, strict=True)))

        def push(block: int) -> Patch:
            taken = {source: self._taken(source, block, index) for source in sources}
            parts = [op(patch) for source, op in operators if (patch := taken[source])]
            return added(parts, node.size)

        return self._made(rest, {b for held in sources.values() for b in held.patches}, push)

    def _outgrows_memory(self, node: Linear, is_wanted: np.ndarray, dtype: Any) -> bool:
        """Whether the node's patches would not fit beside the others, judged by a few of them."""
        room = min(self.budget.memory // 2, _MOST_BYTES)
        room -= sum(p.matrix.nbytes for held in self.held.values() for p in held.patches.values())
        if (needed := node.size * sum(self.widths)) * np.dtype(dtype).itemsize > room:
            needed = 0
            for source, operator in node.terms:
                patches = list(self.held[source].patches.values())
                for patch in (sample := patches[:: 1 + len(patches) // _SAMPLE]):
                    reached = is_wanted[operator.T.support(patch.neurons)].sum()
                    needed += reached * patch.matrix.shape[1] * len(patches) // len(sample)
        return needed * np.dtype(dtype).itemsize > room

    def _is_dead(self, relaxed: Relaxed, index: int) -> np.ndarray:
        """(neurons,) those that only ReLUs read, and that are never positive."""
        functions = self.graph.functions.get(index, [])
        if 0 < len(self.readers[index]) == sum(function.has_phases for function in functions):
            return relaxed.bounds[index].upper[0] <= 0
        return np.zeros(self.graph.nodes[index].size, bool)

    def _through_activation(self, relaxed: Relaxed, index: int, node: Activation) -> _Zonotope:
        held = self.held[node.source]
        if node.function.arity > 1:  # the operands of a product are not followed through it
            image = node.function.image(*relaxed.bounds[node.source])
            return _Zonotope.without_generators(interval_form(*image))
        slope, low, high = relaxed.relaxations[index].band(*relaxed.bounds[node.source])
        rest, slope = through_band(held.rest, slope, low, high), slope[0]
        spread, dtype = np.abs(slope) * held.spread, self._dtype(index)
        lost = rounding.underflow(dtype) * (held.spread + sum(self.widths) * (1 + np.abs(slope)))
        rest.radius[:] += rounding.gamma(0, dtype) * spread + np.where(slope == 0, 0, 2 * lost)
        usual = spread.sum() / max(1, np.count_nonzero(spread))
        harmless = np.maximum(
            _LOOSE * np.maximum(spread, usual), _NEGLIGIBLE * np.median(held.rest.magnitude)
        )
        # A remainder grows as intervals do, by a large factor in each layer. A generator does not.
        has_gap = (high - low)[0] > _LOOSE**2 * usual
        is_new = has_gap | ((slope != 0) & (rest.radius[0] > harmless))
        return self._extended(index, held, rest, slope, is_new)

    def _extended(
        self, index: int, held: _Zonotope, rest: Form, slope: np.ndarray, is_new: np.ndarray
    ) -> _Zonotope:
        """`held` times `slope`, with a generator for the remainder of `rest` wherever `is_new`."""
        dtype, earlier = self._dtype(index), list(self.widths)
        lengths, factor = rounding.cast_up(rest.radius[0], dtype), slope.astype(dtype)
        born = self._dealt_out(index, np.flatnonzero(is_new), held.home)
        source = next(iter(self.graph.nodes[index].sources), None)

        def push(block: int) -> Patch:
            new, first = born.get(block, np.zeros(0, int)), 0
            old = None if source is None else self._taken(source, block, index)
            if old is None:
                return Patch(new, np.diag(lengths[new]))
            kept = np.flatnonzero((slope[old.neurons] != 0) | is_new[old.neurons])
            first, width = earlier[block], old.matrix.shape[1]
            matrix = np.zeros((len(kept), first + len(new)), dtype)
            patch = Patch(old.neurons[kept], matrix)
            old.scale_rows(kept, factor, matrix[:, :width])
            matrix[patch.positions(len(slope))[new], first + np.arange(len(new))] = lengths[new]
            return patch

        rest = rest._replace(radius=np.where(is_new, 0, rest.radius))
        return self._made(rest, held.patches.keys() | born.keys(), push)

    def _dealt_out(self, index: int, neurons: np.ndarray, home: np.ndarray) -> dict[int, Any]:
        """By block, the neurons whose generators join it.

        Those without a home form new blocks. So do those that would crowd theirs, as a new block
        starts as a small patch.
        """
        blocks = home[neurons]
        crowds = np.bincount(blocks + 1)[blocks + 1]
        joins = (blocks >= 0) & (crowds < _BLOCK)
        born = {block: neurons[blocks == block] for block in np.unique(blocks[joins]).tolist()}
        homeless = neurons[~joins]
        if len(homeless):
            homeless = homeless[np.argsort(self._places(index)[homeless], kind="stable")]
        for start in range(0, len(homeless), _BLOCK):
            born[len(self.widths)] = homeless[start : start + _BLOCK]
            self.widths.append(0)
        for block, members in born.items():
            self.widths[block] += len(members)
        return born

    def _places(self, index: int) -> np.ndarray:
        """(neurons,) numbers that are close for neurons that the same later ones read."""
        places = np.zeros(self.graph.nodes[index].size, int)
        for reader in map(self.graph.linear, self.readers[index][:1]):
            if reader.places is not None:
                rows = np.unique(reader.places, return_index=True)[1]
                positions, columns, _ = dict(reader.terms)[index].entries(rows)
                np.maximum.at(places, columns, reader.places[rows][positions])
        return places

    def _made(self, rest: Form, blocks: Iterable[int], push: Callable[[int], Patch]) -> _Zonotope:
        def pushed(block: int) -> tuple[Patch, np.ndarray]:
            patch = push(block)
            return patch, patch.row_sums()

        order = sorted(blocks, key=lambda block: -self.widths[block])
        made, strongest = _Zonotope.without_generators(rest), np.zeros(len(rest.magnitude))
        for block, (patch, sums) in zip(order, self.budget.map(pushed, order), strict=True):
            if patch.matrix.size:
                made.patches[block], width = patch, patch.matrix.shape[1]
                slack = 1 + rounding.gamma(width + len(order), sums.dtype)
                made.spread[patch.neurons] += slack * sums.astype(float)
                is_stronger = sums / width > strongest[patch.neurons]
                moved = patch.neurons[is_stronger]
                made.home[moved], strongest[moved] = block, sums[is_stronger] / width
        made.rest = rest._replace(
            magnitude=np.abs(rest.affine[0, 0]) + rest.radius[0] + made.spread
        )
        return made


def _first_in_float32(graph: Graph, region: Box) -> int:
    """The node from which on generators can be in float32, which is twice as fast.

    Rounding errors join the remainder, so the earlier they are made, the more they grow. How much
    is estimated at the centre, from an interval and from some random perturbations within it.
    """
    values, radius = graph.evaluate(region.middle), region.ball[1]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, graph.inputs))
    intervals, probes = [radius], [radius * signs]
    for node in graph.nodes[1:]:
        if isinstance(node, Linear):
            intervals.append(node.combine(intervals, absolute=True))
            probes.append(node.combine(probes))
        elif isinstance(node, Activation):
            slopes = node.function.gradient(values[node.source], np.ones((1, node.size)))
            for rows, factor in ((intervals, np.abs(slopes)), (probes, slopes)):
                operands = (rows[node.source] * factor).reshape(-1, node.function.arity, node.size)
                rows.append(operands.sum(1))
    looseness = [i.sum() / np.abs(p).sum() for i, p in zip(intervals, probes, strict=True)]
    for index in range(graph.output, 0, -1):
        if isinstance(node := graph.nodes[index], Linear) and node.terms:
            error = rounding.model_gamma(
                min(RUN, max(op.terms for _, op in node.terms)), np.float32
            )
            growth = max(looseness[index:]) / min(looseness[source] for source in node.sources)
            if not error * growth < _FLOAT32_GROWTH:
                return index + 1
    return 0
