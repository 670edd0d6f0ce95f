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
    def score_neurons(self, relaxed: Relaxed, coefficients: dict[int, np.ndarray]) -> np.ndarray:
        """(batch, operands) the gain from splitting each operand, activation after activation.

        `coefficients` are those that reached each activation in the best backward walk.
        """
