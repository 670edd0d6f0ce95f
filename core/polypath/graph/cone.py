"""The part of a graph that some neurons depend on.

On a convolution this is a window of each layer, so that a walk's coefficients stay local patches.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polypath.graph.nodes import Activation, Graph, Input, Linear, Node
from polypath.graph.operators import distinct

Origin = dict[int, tuple[int, np.ndarray]]  # by node of a part: the whole's node, and its neurons


def cone(
    graph: Graph,
    target: int,
    neurons: np.ndarray,
    inputs: np.ndarray,
    magnitudes: Sequence[np.ndarray] = (),
) -> tuple[Graph, Origin]:
    """A graph with these neurons as its output, and with at least these inputs.

    Activations drop out where their `magnitudes`, if given by node, are zero.
    """
    kept = _needed(graph, target, neurons, inputs, magnitudes)
    numbers = {old: new for new, old in enumerate(kept)}
    nodes: list[Node] = []
    for old, rows in kept.items():
        node = graph.nodes[old]
        if isinstance(node, Linear):
            terms = tuple(
                (numbers[s], op.restrict(rows, kept[s])) for s, op in node.terms if s in kept
            )
            places = None if node.places is None else node.places[rows]
            nodes.append(
                replace(
                    node, terms=terms, bias=node.bias[rows], error=node.error[rows], places=places
                )
            )
        elif isinstance(node, Activation):
            nodes.append(Activation(numbers[node.source], node.function, len(rows)))
        else:
            nodes.append(Input(len(rows)))
    return Graph(nodes, graph.is_folded), dict(enumerate(kept.items()))


def _needed(
    graph: Graph,
    target: int,
    neurons: np.ndarray,
    inputs: np.ndarray,
    magnitudes: Sequence[np.ndarray],
) -> dict[int, np.ndarray]:
    wanted, kept = {0: [inputs]}, {}
    for index in range(target, -1, -1):
        node = graph.nodes[index]
        if index != target and index not in wanted:
            continue
        needed = neurons if index == target else distinct(np.concatenate(wanted[index]), node.size)
        if isinstance(node, Activation):
            needed = needed[magnitudes[index][needed] != 0] if magnitudes else needed
            operands = [needed + k * node.size for k in range(node.function.arity)]
            wanted.setdefault(node.source, []).extend(operands)
        elif isinstance(node, Linear) and len(needed):
            for source, operator in node.terms:
                wanted.setdefault(source, []).append(operator.support(needed))
        if len(needed):
            kept[index] = needed
    for index, activation in graph.activations.items():
        if index in kept and activation.function.arity == 1:  # its source may serve others too
            kept[index] = kept[activation.source]
    return dict(sorted(kept.items()))
