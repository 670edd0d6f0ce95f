"""Taking a zonotope forward through a graph, node by node.

Each node is held as centre + G e, within a remainder, with every e in [-1, 1]. There is a generator
(a column of G) for each free input, and for each neuron that a line does not fit. In a
convolutional network a generator starts at one pixel and widens slowly, so those that start close
together form a block, which is kept as a patch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from polypath import rounding
from polypath.bounds.affine import Form, interval_form, through_band, through_linear
from polypath.bounds.blocks import Blocks
from polypath.bounds.region import Box, Interval
from polypath.bounds.relaxed import Relaxed
from polypath.graph import Activation, Graph, Linear
from polypath.graph.patches import Patch, PatchOperator, added
from polypath.machine.budget import Budget

LOOSE = 0.01  # of a neuron's width: a remainder beyond this becomes a generator
_NEGLIGIBLE = 1e-8  # of the usual value in its layer: unless it is below this
_BYTES_OF_BOUNDS = 80  # for each neuron of the graph, which the patches must leave room for
_SAMPLE = 16  # patches from which the size of all is estimated


@dataclass
class Zonotope:
    rest: Form  # the centre and the remainder, in float64
    spread: np.ndarray  # (neurons,) at least the sum of the generators' sizes
    patches: dict[int, Patch]  # by block
    home: np.ndarray  # (neurons,) the block that moves each most, or -1

    @classmethod
    def without_generators(cls, rest: Form) -> "Zonotope":
        size = len(rest.magnitude)
        return cls(rest, np.zeros(size), {}, np.full(size, -1, np.int32))

    def boxed(self) -> "Zonotope":
        radius = rounding.up(self.rest.radius + self.spread)
        return self.without_generators(self.rest._replace(radius=radius))

    def bounds(self) -> Interval:
        centre, radius = self.rest.affine[0], rounding.up(self.rest.radius + self.spread)
        return Interval(rounding.down(centre - radius), rounding.up(centre + radius))

    @property
    def usual_spread(self) -> float:
        return self.spread.sum() / max(1, np.count_nonzero(self.spread))

    def is_loose(self) -> np.ndarray:
        """(neurons,) where the remainder should become a generator.

        A remainder grows as intervals do, by a large factor in each layer. A generator does not.
        """
        least = max(LOOSE * self.usual_spread, _NEGLIGIBLE * np.median(self.rest.magnitude))
        return self.rest.radius[0] > np.maximum(LOOSE * self.spread, least)


class Born(NamedTuple):
    """The new generators of one node. Each moves only its own neuron, by its length."""

    blocks: dict[int, np.ndarray]  # the neurons, by the block that they have joined
    lengths: np.ndarray  # (node's size,)


class Sweep(ABC):
    """A subclass says which lines replace an activation, and what to do when memory is short."""

    most_bytes = 3 << 30  # of all patches; with more, each step would take too long as well

    def __init__(self, graph: Graph, budget: Budget, first_in_float32: int) -> None:
        self.graph, self.budget, self.first_in_float32 = graph, budget, first_in_float32
        self.blocks = Blocks(graph)
        self.held: dict[int, Zonotope] = {}  # by node, for as long as a later one reads it
        self.left_out: set[int] = set()  # blocks that are not followed, as if their e were zero

    def start(self, region: Box) -> Born:
        box = interval_form(region.lower, region.upper)
        homeless = np.full(self.graph.inputs, -1)
        return self._extend(0, box, np.ones(self.graph.inputs), box.radius[0] > 0, homeless)

    def step(self, relaxed: Relaxed, index: int) -> None:
        """`relaxed` must have this node's bounds, if it carries any."""
        node = self.graph.nodes[index]
        if isinstance(node, Linear):
            self.held[index] = self._through_linear(relaxed, index, node)
        elif isinstance(node, Activation):
            self._through_activation(relaxed, index, node)
        for source in self.graph.last_read_by(index):
            del self.held[source]

    @abstractmethod
    def _through_activation(self, relaxed: Relaxed, index: int, node: Activation) -> None: ...

    @abstractmethod
    def _make_room(self) -> None: ...

    def _dtype(self, index: int) -> Any:
        return np.float32 if index >= self.first_in_float32 else np.float64

    def _taken(self, source: int, block: int, reader: int) -> Patch | None:
        """The last reader frees each patch as it goes."""
        patches = self.held[source].patches
        is_last = self.graph.readers[source][-1] == reader
        return patches.pop(block, None) if is_last else patches.get(block)

    def _through_linear(self, relaxed: Relaxed, index: int, node: Linear) -> Zonotope:
        dtype, screened = self._dtype(index), self._screened(relaxed, index, node)
        is_wanted = ~(screened.upper[0] <= 0) if screened else np.ones(node.size, bool)
        while self._outgrows_memory(node, is_wanted, dtype):
            self._make_room()
        sources = {source: self.held[source] for source in node.sources}
        operators = [
            (source, PatchOperator(operator, is_wanted, sources[source].spread != 0, dtype))
            for source, operator in node.terms
            if sources[source].patches
        ]
        rest = self._rest_after(node, sum(op.roundings + 1 for _, op in operators), dtype)
        if screened:  # the dead get no generators, so their bounds must stand for them
            box = interval_form(*screened)
            rest = Form(*(np.where(is_wanted, a, b) for a, b in zip(rest, box, strict=True)))

        spent = {s for s in self.graph.last_read_by(index) if node.sources.count(s) == 1}

        def push(block: int) -> Patch:
            self.budget.check()
            taken = {source: self._taken(source, block, index) for source in sources}
            parts = [op(patch, s in spent) for s, op in operators if (patch := taken[s])]
            return added(parts, node.size)

        return self._made(rest, {b for held in sources.values() for b in held.patches}, push)

    def _rest_after(self, node: Linear, roundings: int, dtype: Any) -> Form:
        """Rounding a sum of generators costs as much as a wider remainder in its sources would."""
        relative, tiny = rounding.model_gamma(roundings, dtype), rounding.underflow(dtype)
        rests, generators, largest = {0: self.held[0].rest}, self.blocks.generators, 0.0
        for source in node.sources:
            held = self.held[source]
            lost = relative * held.spread + generators * tiny
            rests[source] = held.rest._replace(radius=held.rest.radius + lost)
            largest = max(largest, held.spread.max(initial=0))
        rest = through_linear(node, rests, len(self.graph.nodes))
        terms = sum(operator.terms + 1 for _, operator in node.terms)
        rest.radius[:] += 2 * terms * tiny * (generators + largest)
        return rest

    @cached_property
    def _room(self) -> int:
        most = min(self.budget.memory // 2, self.most_bytes)
        return max(most - _BYTES_OF_BOUNDS * sum(node.size for node in self.graph.nodes), most // 8)

    def _outgrows_memory(self, node: Linear, is_wanted: np.ndarray, dtype: Any) -> bool:
        """Whether the node's patches would not fit beside the others, judged by a few of them."""
        if not any(self.held[source].patches for source in node.sources):
            return False
        room = self._room
        room -= sum(p.matrix.nbytes for held in self.held.values() for p in held.patches.values())
        if (needed := node.size * self.blocks.generators) * np.dtype(dtype).itemsize > room:
            needed = 0
            for source, operator in node.terms:
                patches = list(self.held[source].patches.values())
                for patch in (sample := patches[:: 1 + len(patches) // _SAMPLE]):
                    reached = is_wanted[operator.T.support(patch.neurons)].sum()
                    needed += reached * patch.matrix.shape[1] * len(patches) // len(sample)
        return needed * np.dtype(dtype).itemsize > room

    def _screened(self, relaxed: Relaxed, index: int, node: Linear) -> Interval | None:
        """Cheap bounds on a node that only ReLUs read, so that its dead neurons can be left out."""
        functions = self.graph.functions.get(index, [])
        if 0 < len(self.graph.readers[index]) == sum(f.has_phases for f in functions):
            return self._cheap_bounds(relaxed, index, node)
        return None

    def _cheap_bounds(self, relaxed: Relaxed, index: int, node: Linear) -> Interval:
        return relaxed.bounds[index]

    def _through_band(
        self, index: int, band: tuple[np.ndarray, ...], is_new: np.ndarray, home: np.ndarray
    ) -> Born:
        """Hold an activation, given its `Relaxation.band`, with a generator wherever `is_new`."""
        held, slope = self.held[self.graph.activations[index].source], band[0][0]
        rest, dtype = through_band(held.rest, *band), self._dtype(index)
        tiny = rounding.underflow(dtype) * (held.spread + self.blocks.generators * (1 + abs(slope)))
        lost = rounding.gamma(0, dtype) * np.abs(slope) * held.spread + 2 * tiny
        rest.radius[:] += np.where(slope == 0, 0, lost).reshape(-1, len(is_new)).sum(0)
        return self._extend(index, rest, slope, is_new, home)

    def _extend(
        self, index: int, rest: Form, slope: np.ndarray, is_new: np.ndarray, home: np.ndarray
    ) -> Born:
        """Its source's generators times `slope`, and one for the remainder wherever `is_new`."""
        dtype, earlier = self._dtype(index), list(self.blocks.widths)
        lengths, factor = rounding.cast_up(rest.radius[0], dtype), slope.astype(dtype)
        born = self.blocks.deal(index, np.flatnonzero(is_new), home)
        source = next(iter(self.graph.nodes[index].sources), None)
        inherited = set() if source is None else set(self.held[source].patches)
        size, arity = len(is_new), len(slope) // len(is_new)
        is_kept = (slope != 0) | np.tile(is_new & (home >= 0), arity)

        def push(block: int) -> Patch:
            new = born.get(block, np.zeros(0, int))
            if source is None or (old := self._taken(source, block, index)) is None:
                return Patch(new, np.diag(lengths[new]))
            kept, first = np.flatnonzero(is_kept[old.neurons]), earlier[block]
            patch = Patch(old.neurons[kept], np.zeros((len(kept), first + len(new)), dtype))
            old.scale_rows(kept, factor, patch.matrix[:, : old.matrix.shape[1]])
            if arity > 1:
                operands = (patch.neurons // size == k for k in range(arity))
                return added(
                    [Patch(patch.neurons[k] % size, patch.matrix[k]) for k in operands], size
                )
            if len(new):
                cells = patch.positions(len(slope))[new], first + np.arange(len(new))
                patch.matrix[cells] = lengths[new]
            return patch

        rest = rest._replace(radius=np.where(is_new, 0, rest.radius))
        self.held[index] = self._made(rest, (inherited | born.keys()) - self.left_out, push)
        return Born(born, lengths)

    def _made(self, rest: Form, blocks: Iterable[int], push: Callable[[int], Patch]) -> Zonotope:
        def pushed(block: int) -> tuple[Patch, np.ndarray]:
            patch = push(block)
            return patch, patch.row_sums()

        order = sorted(blocks, key=lambda block: -self.blocks.widths[block])
        made, strongest = Zonotope.without_generators(rest), np.zeros(len(rest.magnitude))
        for block, (patch, sums) in zip(order, self.budget.map(pushed, order), strict=True):
            if patch.matrix.size:
                made.patches[block], width = patch, patch.matrix.shape[1]
                widening = 1 + rounding.gamma(width + len(order), sums.dtype)
                made.spread[patch.neurons] += widening * sums.astype(float)
                is_stronger = sums / width > strongest[patch.neurons]
                moved = patch.neurons[is_stronger]
                made.home[moved], strongest[moved] = block, sums[is_stronger] / width
        made.rest = rest._replace(
            magnitude=np.abs(rest.affine[0, 0]) + rest.radius[0] + made.spread
        )
        return made
