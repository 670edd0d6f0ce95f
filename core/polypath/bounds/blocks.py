"""Grouping generators into blocks. Those that start close together stay small as one patch."""

import numpy as np

from polypath.graph import Graph

_BLOCK = 192  # generators that start together; fewer are more local, but slower in BLAS


class Blocks:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.widths: list[int] = []  # by block, the generators so far

    @property
    def generators(self) -> int:
        return sum(self.widths)

    def deal(self, node: int, neurons: np.ndarray, home: np.ndarray) -> dict[int, np.ndarray]:
        """By block, those of the node's neurons whose generators join it.

        `home` (node's size,) has the block that each would best join, or -1. Those without a home
        form new blocks. So do those that would crowd theirs, as a new block starts small.
        """
        blocks = home[neurons]
        crowds = np.bincount(blocks + 1)[blocks + 1]
        joins = (blocks >= 0) & (crowds < _BLOCK)
        born = {block: neurons[blocks == block] for block in np.unique(blocks[joins]).tolist()}
        homeless = self.in_order(node, neurons[~joins])
        for start in range(0, len(homeless), _BLOCK):
            born[len(self.widths)] = homeless[start : start + _BLOCK]
            self.widths.append(0)
        for block, members in born.items():
            self.widths[block] += len(members)
        return born

    def in_order(self, node: int, neurons: np.ndarray) -> np.ndarray:
        """Some of the node's neurons, with neighbours next to each other."""
        if not len(neurons):
            return neurons
        return neurons[np.argsort(self._places(node)[neurons], kind="stable")]

    def _places(self, node: int) -> np.ndarray:
        """(neurons,) numbers that are close for neurons that the same later ones read."""
        graph, places = self.graph, np.zeros(self.graph.nodes[node].size, int)
        if (activation := graph.activations.get(node)) is not None:
            inherited = graph.linear(activation.source).places
            return places if inherited is None else inherited
        for reader in map(graph.linear, graph.readers[node][:1]):
            if reader.places is not None:
                rows = np.unique(reader.places, return_index=True)[1]
                positions, columns, _ = dict(reader.terms)[node].entries(rows)
                np.maximum.at(places, columns, reader.places[rows][positions])
        return places
