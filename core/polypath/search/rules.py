"""What a branching rule has to do. Rules only steer, so they need not mind rounding."""

from typing import Protocol

import numpy as np

from polypath.bounds import Steering


class InputRule(Protocol):
    def score_inputs(self, steering: Steering, rows: np.ndarray) -> np.ndarray:
        """(batch, inputs) the gain from halving each input.

        `rows` (batch, outputs) are the coefficients of what is to be bounded from below.
        """


class NeuronRule(Protocol):
    def score_neurons(self, steering: Steering, coefficients: dict[int, np.ndarray]) -> np.ndarray:
        """(batch, operands) the gain from splitting each operand, activation after activation.

        `coefficients` are those that reached each activation in the best backward walk.
        """
