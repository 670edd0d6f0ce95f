"""DeepCert's perturbations. `apply` defines each, and `encode` makes it the front of a network."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from polypath.graph import Curve
from polypath.graph.curves import power
from polypath.lowering import Tensor

_REACH = 8  # of the blur's kernel, from its centre
_EDGES = np.arange(_REACH + 1) + 0.5  # of its cells

_erf = np.vectorize(math.erf, otypes=[float])


@dataclass(frozen=True)
class Haze:
    """Every pixel moves towards white: (1 - epsilon) x + epsilon."""

    def apply(self, image: np.ndarray, epsilon: Any) -> Any:
        return image + epsilon * (1 - image)

    def encode(self, image: np.ndarray, epsilon: Tensor) -> Tensor:
        return epsilon.scale(1 - image, roundings=1) + image


@dataclass(frozen=True)
class Contrast:
    """Pixels move away from grey: (x - epsilon / 2) / (1 - epsilon), clipped."""

    def apply(self, image: np.ndarray, epsilon: float) -> np.ndarray:
        return np.clip(0.5 + (image - 0.5) / max(1 - epsilon, 1e-300), 0, 1)

    def encode(self, image: np.ndarray, epsilon: Tensor) -> Tensor:
        levels, which = np.unique(image, return_inverse=True)
        # Once every level is clipped, a further stretch changes nothing. That avoids the pole.
        least = np.abs(levels[levels != 0.5] - 0.5).min(initial=0.5)
        stretch = Curve(
            "stretch",
            lambda z: 1 / np.maximum(z, least),
            lambda z: (z > least) / -(np.maximum(z, least) ** 2),
            knots=(least,),
            sharp=True,
            relative=True,
            limits=(0, np.inf),
        )
        away = (1 - epsilon).apply(stretch).scale(np.abs(levels - 0.5), roundings=1)
        clipped = 0.5 - (0.5 - away).relu()
        return (clipped * np.sign(levels - 0.5) + 0.5)[which.reshape(image.shape)]


def _mass(z: np.ndarray) -> np.ndarray:
    """A normal distribution's mass within c of its mean, at z = 2 variance / c^2."""
    return _erf(np.maximum(z, 1e-3) ** -0.5)


def _mass_slope(z: np.ndarray) -> np.ndarray:
    z = np.maximum(z, 1e-3)
    return -np.exp(-1 / z) * z**-1.5 / math.sqrt(math.pi)


_MASS = Curve("normal mass", _mass, _mass_slope, knots=(2 / 3,), limits=(0, 1))
# The kernel keeps more than 0.007 of the mass, even at epsilon = 1.
_SHARE = Curve("share", np.reciprocal, lambda z: -1 / z**2, relative=True, least=0.007)


@dataclass(frozen=True)
class Blur:
    """A Gaussian kernel of 17 by 17, with DeepCert's variance less what that has at epsilon = 0."""

    def apply(self, image: np.ndarray, epsilon: float) -> np.ndarray:
        variance = (8.5 / (20 - 19.99 * epsilon)) ** 2 - (8.5 / 20) ** 2
        mass = _mass(2 * variance / _EDGES**2)
        weights = np.append(mass[0], np.diff(mass) / 2) / mass[-1]
        kernel = np.append(weights[:0:-1], weights)
        return _windows(image) @ kernel @ kernel

    def encode(self, image: np.ndarray, epsilon: Tensor) -> Tensor:
        spread = (20 - epsilon * 19.99).apply(power(-2)) * 8.5**2 - (8.5 / 20) ** 2
        mass = (spread / (_EDGES**2 / 2)).apply(_MASS)
        shares = mass[:-1] * mass[-1:].apply(_SHARE)
        weights = np.concatenate(
            [shares[:1], (shares[1:] - shares[:-1]) / 2, (1 - shares[-1:]) / 2], 0
        )
        # The kernel has only 45 distinct products of two weights, each for up to 8 neighbours.
        rows, columns = np.triu_indices(_REACH + 1)
        offsets = np.abs(np.arange(-_REACH, _REACH + 1))
        near, far = np.minimum.outer(offsets, offsets), np.maximum.outer(offsets, offsets)
        shared = (near.ravel() == rows[:, None]) & (far.ravel() == columns[:, None])
        sums = shared @ _windows(image).reshape(image.size, -1).T
        blurred = (weights[rows] * weights[columns]).dot(sums)
        return blurred.scale(1, roundings=8).reshape(image.shape)


def _windows(image: np.ndarray) -> np.ndarray:
    """(height, width, channels, 17, 17) each pixel's neighbours, with mirrored edges."""
    padded = np.pad(image, [(_REACH, _REACH), (_REACH, _REACH), (0, 0)], "reflect")
    return np.lib.stride_tricks.sliding_window_view(padded, (2 * _REACH + 1,) * 2, (0, 1))
