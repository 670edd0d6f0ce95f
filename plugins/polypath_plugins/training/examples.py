"""Labelled examples as tensors, read by the same code as every other command's inputs."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from polypath import InputError
from polypath.data import Inputs, Labels, fit, model_shapes, read_inputs

_LEAST_SIDE = 8  # pixels; a smaller image is too small for the strided convolutions


@dataclass(frozen=True)
class Examples:
    x: torch.Tensor  # (examples, *shape)
    y: torch.Tensor  # (examples,) classes, or (examples, classes) probabilities
    classes: int
    clip: tuple[float, float] | None

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, which: Any) -> Self:
        return replace(self, x=self.x[which], y=self.y[which])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[1:])

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.x.numpy().tobytes() + self.y.numpy().tobytes()).hexdigest()

    def split(self, holdout: float, seed: int) -> tuple[Self, Self]:
        """For training and for testing, both shuffled."""
        order = np.random.default_rng(seed).permutation(len(self))
        count = round(holdout * len(self)) if 0 < holdout < 1 else 0
        if not 0 < count < len(self) - 1:
            raise InputError(
                "--holdout", f"{holdout} of {len(self)} inputs leaves one side too few"
            )
        return self[order[count:]], self[order[:count]]

    def shards(self, count: int) -> list[Self]:
        if 2 * count > len(self):
            raise InputError("--clients", f"{len(self)} examples are too few for {count} clients")
        return [self[k::count] for k in range(count)]

    def batch(self, size: int, random: np.random.Generator) -> Self:
        return self[random.choice(len(self), min(size, len(self)), replace=False)]


def read_examples(
    inputs: Inputs,
    labels: Labels | None,
    clip: tuple[float, float] | None,
    limit: int | None,
    network: Any = None,
    white: float | None = None,
    header: bool | None = None,
) -> Examples:
    """Without a `network`, images come as (channels, height, width) and all else is flat."""
    source = read_inputs(inputs, labels, limit, header)
    images = [s[1:] for s in model_shapes(source) if len(s) == 4 and s[1] in (1, 3)]
    flat = (source.values[:1].size,)
    if network:
        shape = network.shape
    else:
        shape = images[0] if images and min(images[0][1:]) >= _LEAST_SIDE else flat
    # A flat network of ours takes an array in the order in which it is stored.
    layout = source.values.shape[1:] if shape == flat else shape
    dataset = fit(source, (1, *layout), "the network", clip, limit, white)
    if dataset.labels is None:
        raise InputError(dataset.source, "it has no labels; give them with --labels")
    classes = network.classes if network else dataset.highest_label + 1
    dataset.check_classes(classes, "the network")
    if not 2 <= classes <= 10_000:
        raise InputError(dataset.source, f"expected 2 to 10,000 classes, not {classes:,}")
    x = torch.tensor(dataset.values, dtype=torch.float32).reshape(-1, *shape)
    return Examples(x, torch.tensor(dataset.labels), classes, clip)
