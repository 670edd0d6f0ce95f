"""Passport layers (Fan et al.): normalisation whose scale and shift come from a certification file.

A layer's scale is the mean response of its own weights to a feature map of the file's image, and
its shift that to a second map. The signs of the scales spell the signature, and without the file
the weights are of no use.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from polypath import InputError
from polypath_plugins.training import storage
from polypath_plugins.training.certificate import Certificate, stream
from polypath_plugins.training.examples import Examples
from polypath_plugins.training.network import Network, descend

MARGIN, DECAY = 0.1, 1e-5  # how far from zero the loss wants a scale, and its L2 penalty
_LENGTH = 2.0  # of a passport


@torch.no_grad()
def _passports(network: Network, certificate: Certificate, purpose: str) -> list[torch.Tensor]:
    """For each passport layer, the mean window of the feature map that reaches it.

    The image goes through the architecture with weights that are drawn from the key, and so are
    the signs of the result.
    """
    x = torch.tensor(certificate.image.mean(2) / 127.5 - 1)[None, None]
    size = network.shape[1:] if len(network.shape) == 3 else (1, network.shape[0])
    channels = network.shape[0] if len(network.shape) == 3 else 1
    x, found = functional.adaptive_avg_pool2d(x, size).expand(1, channels, *size), []

    def drawn(shape: torch.Size, part: str) -> torch.Tensor:
        numbers = stream(certificate.seed, f"{purpose} {part}", shape.numel())
        return torch.tensor(numbers - 0.5).view(shape)

    for number, layer in enumerate(network.layers):
        x = x + drawn(x.shape[:2], f"offsets {number}")[(..., *[None] * (x.ndim - 2))]
        x = x / x.square().mean().sqrt()
        weights = drawn(layer.weight.shape, f"weights {number}")
        if isinstance(layer, nn.Conv2d):
            window = functional.unfold(x, 4, padding=1, stride=2)[0].mean(1)
            x = functional.conv2d(x, weights, None, 2, 1)
        else:
            window = x.ravel()
            x = functional.linear(window, weights)[None]
        # A map is smooth, and would be much like any other file's.
        window = window * drawn(window.shape, f"signs {number}").sign()
        found.append((_LENGTH * window / window.norm()).float())
        x = torch.tanh(x / x.std())
    return found[1:]


class Marked(Network):
    """Its tensors lie as a plain network's do, but it ignores their scales and shifts."""

    def __init__(self, shape: tuple[int, ...], classes: int, certificate: Certificate) -> None:
        super().__init__(shape, classes, True, 0)
        self.certificate = certificate
        both = (_passports(self, certificate, purpose) for purpose in ("scale", "shift"))
        self.passports = [torch.stack(pair) for pair in zip(*both, strict=True)]
        self.flips = [torch.ones(norm.num_features) for norm in self.norms]  # for trials

    def affine(self, number: int) -> torch.Tensor:
        """(2, channels) the scales and the shifts."""
        scale, shift = self.passports[number] @ self.layers[number + 1].weight.flatten(1).T
        return torch.stack([scale * self.flips[number], shift])

    def normalise(self, number: int, z: torch.Tensor) -> torch.Tensor:
        norm, (scale, shift) = self.norms[number], self.affine(number)
        statistics = (norm.running_mean, norm.running_var)
        return functional.batch_norm(z, *statistics, scale, shift, self.training, eps=norm.eps)

    def scales(self) -> torch.Tensor:
        return torch.cat([self.affine(number)[0] for number in range(len(self.norms))])

    def signature(self, round_: int) -> torch.Tensor:
        return torch.tensor(self.certificate.signature(sum(map(len, self.flips)), round_)).float()

    def match(self, round_: int = 0) -> float:
        """The share of the signature's bits that the scales have."""
        return float((self.scales() * self.signature(round_) > 0).double().mean())

    def _turn(self, number: int, signs: torch.Tensor) -> None:
        """Negating a channel's weights and its scale leaves a plain network's function as it is."""
        layer, norm = self.layers[number + 1], self.norms[number]
        layer.weight.flatten(1).mul_(signs[:, None])
        for tensor in (layer.bias, norm.running_mean, norm.weight):
            tensor.mul_(signs)

    @torch.no_grad()
    def adopt(self, plain: np.ndarray, round_: int) -> Self:
        """Start from a plain network, with the least change that gives its scales and shifts."""
        self.load(plain)
        for number, signs in enumerate(self.signature(round_).split(list(map(len, self.flips)))):
            norm = self.norms[number]
            self._turn(number, signs * torch.where(norm.weight < 0, -1, 1))
            missing = torch.stack([norm.weight, norm.bias]) - self.affine(number)
            change = torch.linalg.pinv(self.passports[number]) @ missing
            self.layers[number + 1].weight.flatten(1).add_(change.T)
        return self

    def embed(
        self, examples: Examples, steps: int, round_: int, random: np.random.Generator
    ) -> Self:
        signature = self.signature(round_)

        def penalty() -> torch.Tensor:
            scales = self.scales()
            return (
                torch.relu(MARGIN - scales * signature).square().sum()
                + DECAY * scales.square().sum()
            )

        descend(self, examples, steps, 5e-4, random, penalty)
        for norm in self.norms:  # they would give away what only the file should
            norm.weight.data.zero_()
            norm.bias.data.zero_()
        return self

    @torch.no_grad()
    def plain(self, erased: bool = False) -> Network:
        """The same function without passports. `erased` turns all scales positive."""
        saved = self.flat()
        for number, norm in enumerate(self.norms):
            scale, shift = self.affine(number)
            norm.weight.copy_(scale)
            norm.bias.copy_(shift)
            self._turn(number, torch.where((scale < 0) & erased, -1.0, 1.0))
        network = Network(self.shape, self.classes, True, 0).load(self.flat())
        self.load(saved)
        return network


def settled(certificate: Certificate, senders: Sequence[Network], round_: int) -> Certificate:
    """Of an ambiguous file's readings, the one whose signature a sender's weights come closest to.

    The signatures of two readings are unrelated, so this admits no model that has neither.
    """
    if not certificate.other_readings:
        return certificate

    def best_match(reading: Certificate) -> float:
        marked = Marked(senders[0].shape, senders[0].classes, reading)
        return max(marked.load(sender.flat()).match(round_) for sender in senders)

    owners = (certificate.owner, *certificate.other_readings)
    return max((replace(certificate, owner=owner) for owner in owners), key=best_match)


def save_network(network: Network, path: Path) -> None:
    storage.save(path, {"weights": network.flat()}, shape=network.shape, classes=network.classes)


def read_network(path: Path) -> Network:
    """Only its weights. Whether they are marked is for a certificate to show."""
    arrays, description = storage.load(path)
    try:
        weights = arrays["weights"]
        shape = tuple(description["shape"])
        classes = description["classes"]
        with torch.device("meta"):  # a sender's sizes are checked before any memory is taken
            sizes = [tensor.numel() for tensor in Network(shape, classes, True, 0).tensors()]
        if len(shape) not in (1, 3) or 0 in sizes or weights.shape != (sum(sizes),):
            raise ValueError
    except (KeyError, TypeError, ValueError, IndexError, RuntimeError):
        raise InputError(path, "it is not a network that `polypath watermark` has made") from None
    return Network(shape, classes, True, 0).load(weights.astype(np.float32))
