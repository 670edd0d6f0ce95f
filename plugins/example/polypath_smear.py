"""Two branching rules. docs/writing-searches.md has all that they rely on."""

from dataclasses import dataclass

import numpy as np

from polypath import hookimpl
from polypath.bounds import Steering

POLYPATH_API = 1


@dataclass(frozen=True)
class Smear:
    """Split the input that moves the objective most: its width times the slope at the middle."""

    floor: float = 0.1  # of the mean slope, as what is flat at the middle may matter elsewhere

    def score_inputs(self, steering: Steering, rows: np.ndarray) -> np.ndarray:
        graph, region = steering.graph, steering.region
        slopes = np.abs(graph.gradient(graph.evaluate(region.middle), rows))  # (batch, inputs)
        slopes = slopes + self.floor * slopes.mean(1, keepdims=True)
        return slopes * (region.upper - region.lower)


@dataclass(frozen=True)
class NeuronSmear:
    """Split the neuron that moves the objective most: its width times its coefficient."""

    def score_neurons(self, steering: Steering, coefficients: dict[int, np.ndarray]) -> np.ndarray:
        scores = []
        for index, node in steering.graph.activations.items():
            lower, upper = steering.bounds[node.source]  # (batch, operands)
            weights = np.tile(np.abs(coefficients[index]), node.function.arity)
            scores.append(weights * (upper - lower))
        return np.hstack(scores)


@hookimpl
def polypath_branching_rules() -> dict[str, type]:
    return {"smear": Smear, "neuron-smear": NeuronSmear}
