"""The nodes of a graph that is being built, and the expressions that they stand for."""

from dataclasses import replace

import numpy as np

from polypath.graph import Activation, Dense, Graph, Input, Linear, Node, Sparse
from polypath.graph.activations.guard import Guard
from polypath.graph.nodes import renumbered
from polypath.model.expressions import exactly


class NodeStore:
    """An affine expression becomes a node only when something needs it as one, and only once."""

    def __init__(self, inputs: int) -> None:
        self.nodes: list[Node] = [Input(inputs)]
        self._guards: list[int] = []  # nodes that are added to every output; see `Guard`
        self._copies: dict[int, int] = {}  # a Linear stand-in for each other node that needs one
        self._numbers: dict[Linear, int] = {}  # expressions that stand for a whole node

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def node(self, expression: Linear) -> int:
        """The node that holds this expression's value."""
        if expression not in self._numbers:
            self._numbers[expression] = self.add(expression)
        return self._numbers[expression]

    def linear_node(self, expression: Linear) -> int:
        """The same, but always a Linear node, as an activation's source has to be."""
        source = self.node(expression)
        if isinstance(self.nodes[source], Linear):
            return source
        if source not in self._copies:
            self._copies[source] = self.add(expression)
        return self._copies[source]

    def guard(self, source: int, guard: Guard) -> None:
        """Let nothing be proved where the guard objects to the bounds of this Linear node."""
        self._guards.append(self.add(Activation(source, guard, self.nodes[source].size)))

    def is_node(self, expression: Linear) -> bool:
        return expression in self._numbers

    def places(self, number: int) -> np.ndarray | None:
        node = self.nodes[number]
        if isinstance(node, Activation):
            places = self.places(node.source)
            return None if places is None else places[: node.size]
        return node.places if isinstance(node, Linear) else None

    def gather(self, number: int, columns: np.ndarray) -> Linear:
        """An expression for these neurons of a node, with zero where a column is negative."""
        places = self.places(number)
        terms = [(number, Sparse.gather(columns, self.nodes[number].size))]
        return exactly(terms, len(columns), places=None if places is None else places[columns])

    def lookup(self, expression: Linear) -> Linear:
        """The same value as a single term, which reads it from its node."""
        return self.gather(self.node(expression), np.arange(expression.size))

    def whole(self, number: int) -> Linear:
        """An expression that stands for all of a node."""
        expression = self.gather(number, np.arange(self.nodes[number].size))
        self._numbers[expression] = number
        return expression

    def same(self, x: Linear, y: Linear) -> bool:
        """Whether the two are one expression, or stand for one node."""
        return self._numbers.get(x, x) == self._numbers.get(y, y)

    def graph_of(self, last: Linear) -> Graph:
        """The nodes that this output depends on, renumbered."""
        if self.is_node(last):
            node = self.nodes[self.node(last)]
            last = node if isinstance(node, Linear) else last
        nodes = list(self.nodes)
        if self._guards:
            nodes.append(
                exactly([(n, Dense(np.ones((1, nodes[n].size)))) for n in self._guards], 1)
            )
            everywhere = Sparse.gather(np.zeros(last.size, int), 1)
            last = replace(last, terms=(*last.terms, (len(nodes) - 1, everywhere)))
        nodes.append(last)
        needed = {0, len(nodes) - 1}
        for number in range(len(nodes) - 1, 0, -1):
            if number in needed:
                needed.update(nodes[number].sources)
        new = {old: position for position, old in enumerate(sorted(needed))}
        return Graph([renumbered(nodes[old], new) for old in new])
