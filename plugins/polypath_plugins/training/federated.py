"""The federated round. Clients and server share nothing but encoded messages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from polypath_plugins.training.messages import Codec

# Weights are flat. A client gets the common ones and the round's number, and returns its own.
Client = Callable[[np.ndarray, int], np.ndarray]
# The server's look at a client's number and weights: what goes into the average, if anything.
Gate = Callable[[int, np.ndarray], np.ndarray | None]


@dataclass
class Party:
    codec: Codec
    weights: np.ndarray
    residual: np.ndarray  # what compression has held back so far

    def send(self, update: np.ndarray) -> bytes:
        update = update + self.residual
        message = self.codec.encode(update)
        self.residual = np.nan_to_num(update - self.codec.decode(message), posinf=0, neginf=0)
        return message

    def receive(self, message: bytes) -> None:
        self.weights = self.weights + self.codec.decode(message)


class Federation:
    def __init__(self, weights: np.ndarray, clients: Sequence[Client], codec: Codec) -> None:
        self.clients, self.rounds, self.bytes = clients, 0, 0
        self.server, *self.parties = (
            Party(codec, weights, np.zeros_like(weights)) for _ in range(len(clients) + 1)
        )

    def round(self, gate: Gate = lambda _, weights: weights) -> None:
        server, admitted = self.server, []
        for number, (client, party) in enumerate(zip(self.clients, self.parties, strict=True)):
            message = party.send(client(party.weights, self.rounds) - party.weights)
            self.bytes += len(message)
            if (weights := gate(number, server.weights + server.codec.decode(message))) is not None:
                admitted.append(weights - server.weights)
        if admitted:
            message = server.send(np.mean(admitted, 0))
            self.bytes += len(message) * len(self.parties)
            for party in (server, *self.parties):
                party.receive(message)
        self.rounds += 1

    def state(self) -> dict[str, np.ndarray]:
        residuals = np.stack([party.residual for party in (self.server, *self.parties)])
        counts = np.array([self.rounds, self.bytes])
        return {"weights": self.server.weights, "residuals": residuals, "counts": counts}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.rounds, self.bytes = state["counts"].tolist()
        for party, residual in zip((self.server, *self.parties), state["residuals"], strict=True):
            party.weights, party.residual = state["weights"], residual
