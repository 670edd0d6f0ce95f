"""What a watermark withstands: removal, forgery, flipped signs, free riders and poisoning."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from polypath.report import Table, percent
from polypath_plugins.training.certificate import Certificate
from polypath_plugins.training.examples import Examples
from polypath_plugins.training.federated import Client
from polypath_plugins.training.network import Network, descend
from polypath_plugins.training.passport import Marked
from polypath_plugins.training.receiver import Receiver

_ROUNDS, _HONEST, _FORGERIES = 3, 6, 20
_POISON = (0.1, 0.2, 0.5, 1.0)


@dataclass
class Trials:
    marked: Marked
    plain: Network
    training: Examples
    testing: Examples
    steps: int  # of each piece of training
    random: np.random.Generator

    def __iter__(self) -> Iterator[Table]:
        attacks = [*self._removal(), *self._forgery(), *self._flipping()]
        rows = [[name, percent(accuracy), percent(match)] for name, accuracy, match in attacks]
        yield Table("Attacks on the marked model", ["attack", "accuracy", "signature"], rows)
        yield from self._federated()

    def _measured(self, network: Marked) -> tuple[float, float]:
        return network.accuracy(self.testing), network.match()

    def _removal(self) -> Iterator[tuple[str, float, float]]:
        yield "none", *self._measured(self.marked)
        for share in (0.2, 0.4, 0.6, 0.8, 0.9):
            network = copy.deepcopy(self.marked)
            weights = [layer.weight.data for layer in (*network.layers, network.last)]
            cut = np.quantile(torch.cat([weight.abs().ravel() for weight in weights]), share)
            for weight in weights:
                weight *= weight.abs() > cut
            yield f"pruning {share:.0%} of all weights", *self._measured(network)
        # A new task on the same inputs: the classes are shuffled.
        order = torch.tensor(self.random.permutation(self.training.classes))
        training, testing = (
            replace(examples, y=order[examples.y]) for examples in (self.training, self.testing)
        )
        for part in ("the last layer", "all layers"):
            network = copy.deepcopy(self.marked).eval()
            tuned = list(network.last.parameters()) if "last" in part else None
            rate = 1e-2 if tuned else 1e-3
            descend(network, training, self.steps, rate, self.random, None, tuned)
            yield f"fine-tuning {part} to a new task", network.accuracy(testing), network.match()

    def _forged(self) -> Marked:
        """The forger knows the owner's name and has the image, but not the key."""
        real = self.marked.certificate
        forged = Certificate(real.owner, real.image, int(self.random.integers(2**63)))
        return Marked(self.marked.shape, self.marked.classes, forged)

    def _forgery(self) -> Iterator[tuple[str, float, float]]:
        forgeries = [self._forged() for _ in range(_FORGERIES)]
        found = np.array([self._measured(forged.load(self.marked.flat())) for forged in forgeries])
        for name, (accuracy, match) in {"mean": found.mean(0), "most": found.max(0)}.items():
            yield f"a forged file, {name} of {_FORGERIES}", accuracy, match
        passports = [passport.requires_grad_() for passport in forgeries[0].eval().passports]
        descend(forgeries[0], self.training, self.steps, 0.05, self.random, None, passports)
        yield "passports fitted to the training data", *self._measured(forgeries[0])

    def _flipping(self) -> Iterator[tuple[str, float, float]]:
        for share in (0.1, 0.2, 0.4, 1.0):
            network = copy.deepcopy(self.marked)
            for flips in network.flips:
                flips[self.random.permutation(len(flips))[: round(share * len(flips))]] = -1
            yield f"flipping {share:.0%} of the signs", *self._measured(network)

    def _clients(self) -> dict[str, Client]:
        """A federation's rounds count from 1, as the owner's own model has the signature 0."""
        shards, random = self.training.shards(_HONEST + len(_POISON) + 1), self.random
        genuine = copy.deepcopy(self.marked)

        def training(network: Marked, shard: Examples, poison: float = 0) -> Client:
            wrong = torch.tensor(random.integers(shard.classes, size=len(shard)))
            shard = replace(
                shard, y=shard.y.where(torch.tensor(random.random(len(shard)) >= poison), wrong)
            )
            steps = max(1, self.steps // 4)
            return lambda w, k: network.adopt(w, k + 1).embed(shard, steps, k + 1, random).flat()

        def noise(weights: np.ndarray, size: float) -> np.ndarray:
            return size * random.standard_normal(len(weights), np.float32)

        clients = {f"honest {k + 1}": training(genuine, shards.pop()) for k in range(_HONEST)}
        clients |= {f"{p:.0%} random labels": training(genuine, shards.pop(), p) for p in _POISON}
        return clients | {
            "a forged file": training(self._forged(), shards.pop()),
            "free rider: noise": lambda w, _: np.abs(noise(w, 0.05)),
            "free rider: the common model": lambda w, _: w + noise(w, 1e-4),
            "free rider: an earlier marked model": lambda w, _: self.marked.flat(),
        }

    def _federated(self) -> Iterator[Table]:
        receiver = Receiver(
            copy.deepcopy(self.marked), self.testing, self.plain.accuracy(self.testing)
        )
        clients, finals = self._clients(), [["the plain model", percent(receiver.reference)]]
        for gated in (True, False):
            federation = receiver.federation(
                self.marked.plain(erased=True).flat(), [*clients.values()]
            )
            rounds = [receiver.round(federation, k + 1, gated) for k in range(_ROUNDS)]
            common = copy.deepcopy(self.plain).load(federation.server.weights)
            name = "the average of " + ("those admitted" if gated else "all, without gates")
            finals.append([name, percent(common.accuracy(self.testing))])
            rows = [
                [
                    name,
                    *map(percent, np.mean([one[:2] for one in inspections], 0)),
                    sum(not one.failed for one in inspections),
                ]
                for name, inspections in zip(clients, zip(*rounds, strict=True), strict=True)
            ]
            if gated:
                header = ["sender", "signature", "accuracy", "times admitted"]
                yield Table(f"{_ROUNDS} federated rounds", header, rows)
        yield Table("The common model after them", ["model", "accuracy"], finals)
