"""Guessing how far a slow domain will reach, from the margins that it has proved so far."""

from dataclasses import dataclass, field

import numpy as np

_FIRST_LOAD = 0.12  # of the linear part: on deep networks, bounds give way soon after this
_AIM = 0.9  # the load to try for
_POWER = 3  # of the size, with which the loss from unstable neurons grows
_NEGLIGIBLE = 0.1  # of the load: a smaller non-linear part cannot be told from noise


@dataclass
class Forecast:
    """A size's *load* is the share of the label's lead that bounds lose. Proofs end at 1."""

    loads: dict[int, float] = field(default_factory=dict)  # by rung

    def note(self, rung: int, leads: np.ndarray, margins: np.ndarray) -> None:
        if 0 < (load := float((1 - margins / leads).max())) < np.inf:
            self.loads[rung] = load

    def rung(self) -> int | None:
        """The highest that is likely to be proved."""
        if not self.loads:
            return None
        lowest = min(self.loads)
        slope = self.loads[lowest] / lowest
        nearest = min(self.loads, key=lambda rung: abs(np.log(self.loads[rung])))
        excess = self.loads[nearest] - slope * nearest
        if excess < _NEGLIGIBLE * self.loads[nearest]:
            return int(min(max(4 * nearest, _FIRST_LOAD / slope), _AIM / slope))
        factors = np.geomspace(1 / 16, 16, 500)
        loads = slope * nearest * factors + excess * factors**_POWER
        return int(nearest * np.interp(_AIM, loads, factors))
