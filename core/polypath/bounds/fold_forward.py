"""Folding a large network's stable neurons away, by pushing generators forward.

Each unstable neuron passes nothing on, and starts a generator that stands for its own value h. So
the generators that reach a later one are its weights: z = X x + M h + b.

No block of generators depends on another. Those that do not fit in memory wait for a later sweep.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from polypath import rounding
from polypath.bounds.precision import first_in_float32
from polypath.bounds.relaxed import Relaxed
from polypath.bounds.zonotope import LOOSE, Born, Sweep, Zonotope
from polypath.graph import Activation, Graph, Input, Linear, Node
from polypath.graph.cone import Origin
from polypath.graph.operators import Tile, renumbering
from polypath.graph.patches import Patch
from polypath.graph.tiled import Tiled
from polypath.machine.budget import Budget

# Of a neuron's width, as estimated. It is far less than for bounds, as the error stays in the
# result, where a thousandth of each width can cost as much as several levels of a search gain.
_FLOAT32_GROWTH = 0.03
_MOST_BYTES = 1 << 30  # of the patches of one sweep
_BYTES_OF_A_WEIGHT = 16  # with the copies that are made of it for a while


class _Unfoldable(Exception):
    pass


class _Symbols(NamedTuple):
    """What the generators of one block stand for: value = centre + length * e."""

    source: int  # a node of the folded graph
    neurons: np.ndarray  # of that node
    centre: np.ndarray
    length: np.ndarray


class _Part(NamedTuple):
    """One block's share of a layer."""

    source: int
    tile: Tile
    shift: np.ndarray  # (tile's rows,) its weights times the centres
    size: np.ndarray  # the same with absolute values


@dataclass
class _Layer:
    target: int  # a node of the original
    neurons: np.ndarray
    centre: np.ndarray
    error: np.ndarray  # each sweep adds its own
    parts: dict[int, _Part] = field(default_factory=dict)  # by block

    def finished(self, graph: Graph, earlier: list[Node]) -> Linear:
        tiles: dict[int, list[Tile]] = {}
        bias, size = self.centre.copy(), np.abs(self.centre)
        for _, part in sorted(self.parts.items()):
            tiles.setdefault(part.source, []).append(part.tile)
            bias[part.tile.rows] -= part.shift
            size[part.tile.rows] += part.size
        count = sum(len(part.tile.columns) + 1 for part in self.parts.values())
        terms = tuple(
            (source, Tiled(parts, (len(bias), earlier[source].size)))
            for source, parts in tiles.items()
        )
        places = graph.linear(self.target).places
        error = rounding.up(self.error, self.error + size, count)
        return Linear(terms, bias, error, places=None if places is None else places[self.neurons])


def fold_forward(
    relaxed: Relaxed, outputs: np.ndarray, budget: Budget
) -> tuple[Graph, Origin] | None:
    """The folded graph, and where its layers come from. None if it would be no better.

    `relaxed` has one bounded region, and no products.
    """
    graph, layers, done = relaxed.graph, dict[int, _Layer](), set[int]()
    first = first_in_float32(graph, relaxed.region, _FLOAT32_GROWTH)
    try:
        while (sweep := _Folding(relaxed, budget, first, layers, done)).run(relaxed, outputs):
            done |= set(sweep.symbols) - sweep.left_out
    except _Unfoldable:
        return None
    nodes: list[Node] = [Input(graph.inputs)]
    origin: Origin = {0: (0, np.arange(graph.inputs))}
    for index, layer in layers.items():
        origin[len(nodes)] = layer.target, layer.neurons
        nodes.append(layer.finished(graph, nodes))
        if activation := graph.activations.get(index):
            nodes.append(Activation(len(nodes) - 1, activation.function, len(layer.neurons)))
    return Graph(nodes, is_folded=True), origin


class _Folding(Sweep):
    most_bytes = _MOST_BYTES

    def __init__(
        self,
        relaxed: Relaxed,
        budget: Budget,
        first: int,
        layers: dict[int, _Layer],
        done: set[int],
    ) -> None:
        """It adds to the `layers` (by activation, and the output) the blocks that are not done."""
        super().__init__(relaxed.graph, budget, first)
        self.layers, self.done, self.left_out = layers, done, set(done)
        self.symbols: dict[int, _Symbols] = {}  # by block
        self.last = 0  # the number in the folded graph of the last activation so far

    def run(self, relaxed: Relaxed, outputs: np.ndarray) -> bool:
        """Whether blocks had to be put off."""
        self._note(0, self.start(relaxed.region), np.arange(self.graph.inputs))
        for index in range(1, len(self.graph.nodes)):
            self.budget.check()
            self.step(relaxed, index)
        self._record(relaxed, self.graph.output, self.graph.output, outputs)
        return self.left_out != self.done

    def _make_room(self) -> None:
        following = sorted({block for held in self.held.values() for block in held.patches})
        if len(following) < 2:
            raise _Unfoldable
        self.left_out.update(following[len(following) // 2 :])
        for held in self.held.values():
            held.patches = {b: p for b, p in held.patches.items() if b not in self.left_out}

    def _through_activation(self, relaxed: Relaxed, index: int, node: Activation) -> None:
        bounds = relaxed.bounds[node.source]
        is_on, is_kept = np.zeros(node.size, bool), np.ones(node.size, bool)
        if node.function.has_phases:
            is_kept = node.function.unstable(*bounds)[0]
            is_on = (bounds.upper[0] > 0) & ~is_kept
        neurons = self.blocks.in_order(index, np.flatnonzero(is_kept))
        if len(neurons):
            self._record(relaxed, index, node.source, neurons)
            self.last += 2
        low, high = (np.where(is_kept, end, 0) for end in node.function.image(*bounds))
        homeless = np.full(node.size, -1)  # so that each block stands for one node only
        born = self._through_band(index, (is_on[None] * 1.0, low, high), is_kept, homeless)
        self._note(index, born, renumbering(neurons, node.size))

    def _note(self, index: int, born: Born, numbers: np.ndarray) -> None:
        """The node's neurons have these `numbers` in the folded graph."""
        centre = self.held[index].rest.affine[0, 0]
        for block, new in born.blocks.items():
            self.symbols[block] = _Symbols(self.last, numbers[new], centre[new], born.lengths[new])

    def _record(self, relaxed: Relaxed, key: int, target: int, neurons: np.ndarray) -> None:
        held, (lower, upper) = self.held[target], relaxed.bounds[target]
        centre = held.rest.affine[0, 0, neurons]
        layer = self.layers.setdefault(key, _Layer(target, neurons, centre, np.zeros(len(neurons))))
        layer.error += self._error(held)[neurons]
        if not layer.error.sum() <= LOOSE * (upper - lower)[0, neurons].sum():
            raise _Unfoldable  # in a very deep network, even float64's rounding grows too far
        positions = renumbering(neurons, len(held.spread))

        def part(block: int) -> _Part:
            return _part_of(held.patches[block], self.symbols[block], positions, len(neurons))

        blocks = list(held.patches)
        found = zip(blocks, self.budget.map(part, blocks), strict=True)
        layer.parts |= {block: part for block, part in found if part.tile.weights.size}
        weights = sum(p.tile.weights.size for a in self.layers.values() for p in a.parts.values())
        if weights > min(sum(self.graph.costs), self.budget.memory // _BYTES_OF_A_WEIGHT):
            raise _Unfoldable

    def _error(self, held: Zonotope) -> np.ndarray:
        """The remainder, and what it costs to store the weights in float32."""
        lengths = sum(symbols.length.sum(dtype=float) for symbols in self.symbols.values())
        lost = rounding.gamma(0, np.float32) * held.spread
        return held.rest.radius[0] + lost + 2 * rounding.underflow(np.float32) * lengths


def _part_of(patch: Patch, symbols: _Symbols, positions: np.ndarray, count: int) -> _Part:
    rows = positions[patch.neurons]
    inside = np.flatnonzero(rows < count)
    inside = inside[np.argsort(rows[inside])]
    weights = (patch.matrix[inside] / symbols.length).astype(np.float32, copy=False)
    wide = weights.astype(float)
    shift, size = wide @ symbols.centre, np.abs(wide, out=wide) @ np.abs(symbols.centre)
    return _Part(symbols.source, Tile(rows[inside], symbols.neurons, weights.T), shift, size)
