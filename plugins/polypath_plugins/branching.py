"""Rules for where to split."""

from dataclasses import dataclass

import numpy as np

from polypath.bounds import Relaxed, substitute
from polypath.graph import Activation, Linear
from polypath.graph.nodes import accumulate


@dataclass(frozen=True)
class Widest:
    """Split the widest input."""

    def score_inputs(self, relaxed: Relaxed, rows: np.ndarray) -> np.ndarray:
        return relaxed.region.upper - relaxed.region.lower


def _normalised(scores: np.ndarray) -> np.ndarray:
    return scores / (scores.sum(1, keepdims=True) + 1e-30)


@dataclass(frozen=True)
class Influence:
    """Split the input that contributes most to the bound's slope and to the relaxations' gaps."""

    def score_inputs(self, relaxed: Relaxed, rows: np.ndarray) -> np.ndarray:
        graph, width = relaxed.graph, relaxed.region.upper - relaxed.region.lower
        knobs = {index: part.knob("area") for index, part in relaxed.relaxations.items()}
        slope = substitute(relaxed, {graph.output: rows.copy()}, knobs).coefficients.get(0, 0)
        pending = {graph.output: np.abs(rows)}  # bounds the gradient through the live neurons
        for index in range(graph.output, 0, -1):
            node = graph.nodes[index]
            if (a := pending.pop(index, None)) is None:
                continue
            if isinstance(node, Linear):
                for source, operator in node.terms:
                    accumulate(pending, source, operator.absolute.T(a))
            elif isinstance(node, Activation):
                steepest = relaxed.relaxations[index].steepest
                accumulate(pending, node.source, np.tile(a, node.function.arity) * steepest)
        return _normalised(np.abs(slope) * width) / 2 + _normalised(pending.get(0, 0) * width)


@dataclass(frozen=True)
class RelaxationLoss:
    """Split the neuron whose relaxation costs the bound most."""

    def score_neurons(self, relaxed: Relaxed, coefficients: dict[int, np.ndarray]) -> np.ndarray:
        scores = []
        for index, node in relaxed.graph.activations.items():
            loss = relaxed.relaxations[index].loss(coefficients[index])
            if node.function.arity > 1:  # the splits before it narrow its operands anyway
                lower, upper = relaxed.bounds[node.source]
                loss = np.tile(loss / 5, node.function.arity) * (1 + 1e-3 * np.tanh(upper - lower))
            scores.append(loss)
        return np.hstack(scores)
