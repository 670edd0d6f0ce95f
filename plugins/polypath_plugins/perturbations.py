"""DeepCert's perturbations. `apply` defines each, and `encode` makes it the front of a network."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from polypath.graph import Curve
from polypath.lowering import Tensor

_REACH = 8  # of the blur's kernel, from its centre
_EDGES = np.arange(_REACH + 1) + 0.5  # of its cells
_SHARPNESS_SCALE = 20 / (8.5 * math.sqrt(2))
_NO_BLUR = 0.005  # up to this 19.99 epsilon, the central cell has all the mass that float64 can see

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


def _sharpness(d: np.ndarray) -> np.ndarray:
    """1 / sqrt(2 variance) at d = 19.99 epsilon, with variance (8.5/(20 - d))^2 - (8.5/20)^2."""
    d = np.clip(d, _NO_BLUR, 20)
    return _SHARPNESS_SCALE * (20 - d) / np.sqrt(d * (40 - d))


def _sharpness_slope(d: np.ndarray) -> np.ndarray:
    inside = np.clip(d, _NO_BLUR, 20)
    return (d == inside) * -400 * _SHARPNESS_SCALE * (inside * (40 - inside)) ** -1.5


# Under a strong blur both of these are nearly straight, so their lines lose next to nothing.
_SHARPNESS = Curve(
    "sharpness", _sharpness, _sharpness_slope, knots=(_NO_BLUR, 20), sharp=True, limits=(0, np.inf)
)
_MASS = Curve(
    "normal mass",
    _erf,
    lambda z: 2 / math.sqrt(math.pi) * np.exp(-z * z),
    knots=(0,),
    limits=(-1, 1),
)
# The kernel keeps more than 0.007 of the mass, even at epsilon = 1.
_SHARE = Curve("share", np.reciprocal, lambda z: -1 / z**2, relative=True, least=0.007)


@dataclass(frozen=True)
class Blur:
    """A Gaussian kernel of 17 by 17, with DeepCert's variance less what that has at epsilon = 0."""

    def apply(self, image: np.ndarray, epsilon: float) -> np.ndarray:
        mass = _erf(_EDGES * _sharpness(np.array(19.99 * epsilon)))
        weights = np.append(mass[0], np.diff(mass) / 2) / mass[-1]
        kernel = np.append(weights[:0:-1], weights)
        return _windows(image) @ kernel @ kernel

    def encode(self, image: np.ndarray, epsilon: Tensor) -> Tensor:
        mass = ((epsilon * 19.99).apply(_SHARPNESS) * _EDGES).apply(_MASS)
        cells = np.concatenate([mass[:1], (mass[1:] - mass[:-1]) / 2], 0)
        weights = cells * mass[-1:].apply(_SHARE)
        # The kernel has only 45 distinct products of two weights, each for up to 8 neighbours.
        rows, columns = np.triu_indices(_REACH + 1)
        offsets = np.abs(np.arange(-_REACH, _REACH + 1))
        near, far = np.minimum.outer(offsets, offsets), np.maximum.outer(offsets, offsets)
        shared = (near.ravel() == rows[:, None]) & (far.ravel() == columns[:, None])
        # The kernel adds up to 1, which bounds on its entries forget. So it is applied only to the
        # differences from each window's mean. Adding 1 makes the error term cover their rounding.
        windows = _windows(image).reshape(image.size, -1)
        means = windows.mean(1)
        blurred = (weights[rows] * weights[columns]).dot(shared @ (windows.T - means)) + (means + 1)
        return (blurred.scale(1, roundings=16) - 1).reshape(image.shape)


def _windows(image: np.ndarray) -> np.ndarray:
    """(height, width, channels, 17, 17) each pixel's neighbours, with mirrored edges."""
    padded = np.pad(image, [(_REACH, _REACH), (_REACH, _REACH), (0, 0)], "reflect")
    return np.lib.stride_tricks.sliding_window_view(padded, (2 * _REACH + 1,) * 2, (0, 1))
