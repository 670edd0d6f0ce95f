"""The receiver's two gates. It measures both itself, and takes no sender's word."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polypath_plugins.training.examples import Examples
from polypath_plugins.training.federated import Client, Federation
from polypath_plugins.training.messages import Codec
from polypath_plugins.training.passport import Marked

THRESHOLD = 0.05  # of both gates


class Inspection(NamedTuple):
    signature: float  # the share of its bits that match
    accuracy: float
    failed: str  # the first gate that it fails, if any

    @property
    def verdict(self) -> str:
        return f"rejected: {self.failed}" if self.failed else "admitted"


@dataclass
class Receiver:
    network: Marked  # with the receiver's own certificate, to load a sender's weights into
    examples: Examples
    reference: float  # a plain model's accuracy on them

    def inspect(self, weights: np.ndarray, round_: int) -> Inspection:
        self.network.load(weights)
        signature, accuracy = self.network.match(round_), self.network.accuracy(self.examples)
        is_faithful = np.isfinite(weights).all() and self.reference - accuracy <= THRESHOLD + 1e-9
        is_signed = 1 - signature < THRESHOLD - 1e-9
        if not is_signed:
            return Inspection(signature, accuracy, "signature")
        return Inspection(signature, accuracy, "" if is_faithful else "fidelity")

    def federation(self, plain: np.ndarray, clients: list[Client]) -> Federation:
        return Federation(plain, clients, Codec([len(plain)]))

    def round(self, federation: Federation, round_: int, gated: bool = True) -> list[Inspection]:
        """The common model carries no signature, so that sending it back earns nothing."""
        inspections = []

        def gate(_: int, weights: np.ndarray) -> np.ndarray | None:
            inspections.append(self.inspect(weights, round_))
            return (
                None if gated and inspections[-1].failed else self.network.plain(erased=True).flat()
            )

        federation.round(gate)
        return inspections
