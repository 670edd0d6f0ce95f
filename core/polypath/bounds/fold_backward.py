"""Folding neurons away by backward walks, with a row for each neuron that is kept."""

from dataclasses import replace

import numpy as np

from polypath.bounds.backward import Line, substitute_neurons
from polypath.bounds.relaxed import Relaxed
from polypath.graph import Activation, Dense, Graph, Input, Linear, Node, Sparse
from polypath.graph.cone import Origin
from polypath.machine.budget import Budget

Neurons = dict[int, np.ndarray]  # by activation

_MOST_ROWS = 128  # in one walk
_MOST_COEFFICIENTS = 1 << 21  # at one node, in one walk


def fold_backward(
    relaxed: Relaxed,
    cut: int,
    kept: Neurons,
    slopes: dict[int, np.ndarray],
    outputs: np.ndarray,
    budget: Budget,
    with_gaps: Neurons | None = None,
) -> tuple[Graph, Origin]:
    """A graph with only the `kept` neurons beyond the cut, and where its new layers come from.

    Each other neuron is its operand times its entry in `slopes` (neurons,). Those `with_gaps` are
    that plus a new input; these follow the old inputs, activation after activation.
    """
    folding = _Folding(relaxed, cut, kept, slopes, with_gaps or {}, budget)
    for index, node in relaxed.graph.activations.items():
        if index > cut and len(kept[index]):
            folding.add_activation(index, node)
    folding.add_layer(relaxed.graph.output, outputs)
    return Graph(folding.nodes), folding.layers


class _Folding:
    def __init__(
        self,
        relaxed: Relaxed,
        cut: int,
        kept: Neurons,
        slopes: dict[int, np.ndarray],
        with_gaps: Neurons,
        budget: Budget,
    ) -> None:
        self.graph, self.cut, self.kept = relaxed.graph, cut, kept
        self.with_gaps, self.budget = with_gaps, budget
        # To walk as if the kept neurons were inputs, treat them as dead and note what reaches them.
        self.frozen = replace(relaxed, relaxations={})
        for index, node in self.graph.activations.items():
            slope = slopes[index].astype(float)
            slope[kept[index]] = 0
            self.frozen.relaxations[index] = Line(slope, node.function.arity)  # type: ignore[assignment]
        inputs = Input(self.graph.inputs + sum(map(len, with_gaps.values())))
        self.nodes: list[Node] = [inputs, *self.graph.nodes[1 : cut + 1]]
        self.layers: Origin = {}
        self.numbers: dict[int, int] = {}  # the new ones of the activations that are left

    def add_activation(self, index: int, node: Activation) -> None:
        neurons = self.kept[index]
        operands = np.concatenate([neurons + k * node.size for k in range(node.function.arity)])
        self.add_layer(node.source, operands)
        self.nodes.append(Activation(len(self.nodes) - 1, node.function, len(neurons)))
        self.numbers[index] = len(self.nodes) - 1

    def add_layer(self, target: int, neurons: np.ndarray) -> None:
        self.layers[len(self.nodes)] = target, neurons
        if target <= self.cut:  # its activation lies beyond the cut
            gather = Sparse.gather(neurons, self.graph.nodes[target].size)
            zeros = np.zeros(len(neurons))
            self.nodes.append(Linear(((target, gather),), zeros, zeros))
            return
        widest = max(node.size for node in self.graph.nodes)
        step = max(1, min(_MOST_ROWS, _MOST_COEFFICIENTS // widest))
        pieces = [neurons[i : i + step] for i in range(0, len(neurons), step)]
        parts = self.budget.map(lambda piece: self._rows(target, piece), pieces)
        blocks, biases, errors = zip(*parts, strict=True)
        matrices = {source: np.vstack([block[source] for block in blocks]) for source in blocks[0]}
        terms = tuple(
            (source, Dense(matrix)) for source, matrix in matrices.items() if matrix.any()
        )
        places = self.graph.linear(target).places
        places = None if places is None else places[neurons]
        self.nodes.append(
            Linear(terms, np.concatenate(biases), np.concatenate(errors), places=places)
        )

    def _rows(
        self, target: int, neurons: np.ndarray
    ) -> tuple[dict[int, np.ndarray], np.ndarray, np.ndarray]:
        """Their weights by source, their biases, and their errors."""
        self.budget.check()
        tape: dict[int, np.ndarray] = {}
        alphas: dict = dict.fromkeys(self.frozen.relaxations)
        walk = substitute_neurons(
            self.frozen, target, neurons, np.ones(1), alphas, tape=tape, stop=self.cut
        )
        weights = walk.coefficients | {
            self.numbers[i]: a[:, self.kept[i]] for i, a in tape.items() if i in self.numbers
        }
        if self.with_gaps:
            parts = [weights.get(0, np.zeros((len(neurons), self.graph.inputs)))]
            for index, gaps in self.with_gaps.items():
                reached = index in tape
                parts.append(
                    tape[index][:, gaps] if reached else np.zeros((len(neurons), len(gaps)))
                )
            weights[0] = np.hstack(parts)
        return weights, walk.constant, walk.error
