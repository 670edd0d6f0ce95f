"""Rules for where to split."""

from dataclasses import dataclass

import numpy as np

from polypath.bounds import Steering, substitute
from polypath.graph import Activation


@dataclass(frozen=True)
class Widest:
    """Split the widest input."""

    def score_inputs(self, steering: Steering, rows: np.ndarray) -> np.ndarray:
        return steering.region.upper - steering.region.lower


def _normalised(scores: np.ndarray) -> np.ndarray:
    return scores / (scores.sum(1, keepdims=True) + 1e-30)


@dataclass(frozen=True)
class Influence:
    """Split the input that contributes most to the bound's slope and to the relaxations' gaps."""

    def score_inputs(self, steering: Steering, rows: np.ndarray) -> np.ndarray:
        graph, width = steering.graph, steering.region.upper - steering.region.lower
        alphas = {index: part.alpha("area") for index, part in steering.relaxations.items()}
        slope = substitute(steering, {graph.output: rows.copy()}, alphas).coefficients.get(0, 0)

        def through(index: int, node: Activation, a: np.ndarray) -> np.ndarray:
            return np.tile(a, node.function.arity) * steering.relaxations[index].steepest

        # This bounds the gradient through the live neurons.
        steepest = graph.backward(np.abs(rows), through, lambda _, op, a: op.absolute.T(a))
        return _normalised(np.abs(slope) * width) / 2 + _normalised(steepest * width)


@dataclass(frozen=True)
class RelaxationLoss:
    """Split the neuron whose relaxation costs the bound most."""

    def score_neurons(self, steering: Steering, coefficients: dict[int, np.ndarray]) -> np.ndarray:
        scores = []
        for index, node in steering.graph.activations.items():
            loss = steering.relaxations[index].loss(coefficients[index])
            if node.function.arity > 1:  # the splits before it narrow its operands anyway
                lower, upper = steering.bounds[node.source]
                loss = np.tile(loss / 5, node.function.arity) * (1 + 1e-3 * np.tanh(upper - lower))
            scores.append(loss)
        return np.hstack(scores)
