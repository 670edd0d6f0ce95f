"""What a branching rule has to do. Rules only steer, so they need not mind rounding."""

from typing import Protocol

import numpy as np

from polypath.bounds import Relaxed


class InputRule(Protocol):
    def score_inputs(self, relaxed: Relaxed, rows: np.ndarray) -> np.ndarray:
        """(batch, inputs) the gain from halving each input.

        `rows` (batch, outputs) are the coefficients of what is to be bounded from below.
        """


class NeuronRule(Protocol):
    def score_neurons(
        self, relaxed: Relaxed, coefficients: dict[int, np.ndarray], values: dict[int, np.ndarray]
    ) -> list[np.ndarray]:
        """One or more scores (batch, neurons), the activations side by side as in `graph.knobs`.

        The best few neurons by each score are tried. For each activation, `coefficients` are those
        that reached it, and `values` are its inputs at the relaxation's minimum.
        """
