"""The one architecture that is trained here. It is small, so that the verifier can audit it."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn

from polypath.networks import export_module
from polypath_plugins.training.examples import Examples
from polypath_plugins.training.storage import write_file


class Network(nn.Module):
    """Two strided convolutions and two dense layers, or three dense ones for flat inputs.

    With `normalised`, each hidden layer but the first is followed by batch normalisation.
    """

    def __init__(self, shape: tuple[int, ...], classes: int, normalised: bool, seed: int) -> None:
        super().__init__()
        self.shape, self.classes, width = tuple(shape), classes, 16 if normalised else 8
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            if len(shape) == 3:
                first = [nn.Conv2d(shape[0], width, 4, 2, 1), nn.Conv2d(width, 2 * width, 4, 2, 1)]
                features = 2 * width * math.prod(size // 4 for size in shape[1:])
            else:
                first, features = [nn.Linear(shape[0], 8 * width)], 8 * width
            self.layers = nn.ModuleList([*first, nn.Linear(features, 8 * width)])
            self.last = nn.Linear(8 * width, classes)
        self.norms = nn.ModuleList(
            (nn.BatchNorm2d if isinstance(layer, nn.Conv2d) else nn.BatchNorm1d)(len(layer.weight))
            for layer in self.layers[1:]
            if normalised
        )

    def normalise(self, number: int, z: torch.Tensor) -> torch.Tensor:
        return self.norms[number](z)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for number, layer in enumerate(self.layers):
            x = layer(x.flatten(1) if isinstance(layer, nn.Linear) else x)
            x = torch.relu(self.normalise(number - 1, x) if number and self.norms else x)
        return self.last(x)

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor in self.state_dict().values() if tensor.is_floating_point()]

    def flat(self) -> np.ndarray:
        return torch.cat([tensor.reshape(-1) for tensor in self.tensors()]).numpy()

    def load(self, flat: np.ndarray) -> Self:
        tensors = self.tensors()
        parts = torch.from_numpy(flat).split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))
        return self

    @torch.no_grad()
    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat(list(map(self.eval(), x.split(512))))

    def accuracy(self, examples: Examples) -> float:
        logits = self.logits(examples.x)
        return float(((logits.argmax(1) == examples.y) & logits.isfinite().all(1)).double().mean())

    def export(self, path: Path) -> None:
        write_file(path, export_module(self, (1, *self.shape)))


def descend(
    network: Network,
    examples: Examples,
    steps: int,
    rate: float,
    random: np.random.Generator,
    penalty: Callable[[], torch.Tensor] | None = None,
    parameters: list[torch.Tensor] | None = None,
) -> None:
    """Adam on the cross-entropy, at a rate that falls to nothing."""
    optimiser = torch.optim.Adam(parameters or network.train().parameters(), rate)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = rate * (1 - step / steps)
        batch = examples.batch(64, random)
        loss = nn.functional.cross_entropy(network(batch.x), batch.y)
        optimiser.zero_grad()
        (loss + penalty() if penalty else loss).backward()
        optimiser.step()
