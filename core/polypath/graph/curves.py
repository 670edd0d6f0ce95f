"""The curves that tensor arithmetic itself is built on."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from polypath.graph.activations.curve import Curve, flat

__all__ = [
    "COS",
    "EXP",
    "LOG",
    "NONZERO",
    "POSITIVE",
    "ROOT_OF_SQUARES",
    "SIGN",
    "SIN",
    "TANH",
    "bell",
    "flat",
    "leaky",
    "power",
    "tanh_slope",
]


def bell(z: np.ndarray) -> np.ndarray:
    """The sigmoid's derivative."""
    small = np.exp(-np.abs(z))
    return small / (1 + small) ** 2


def leaky(derivative: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """An attack still learns the direction from a unit that is saturated."""
    return lambda z: derivative(z) + 1e-4 / (1 + z * z)


def tanh_slope(z: np.ndarray) -> np.ndarray:
    return 4 * bell(2 * z)


def _bump(z: np.ndarray) -> np.ndarray:
    """A jump at zero, as an attack sees it: spread over the scale of the layer."""
    scale = 0.3 * np.abs(z).mean(-1, keepdims=True) + 1e-12
    return 1 / (1 + (z / scale) ** 2) ** 2 / scale


def _step(name: str, formula: Callable[[np.ndarray], np.ndarray], least: int = 0) -> Curve:
    return Curve(
        name, formula, flat, (0.0,), sharp=True, relative=True, limits=(least, 1), steering=_bump
    )


def _wave(formula: np.ufunc, derivative: Callable[[np.ndarray], np.ndarray]) -> Curve:
    """Its extremes are knots too, so that they are always among the samples."""
    knots = (0, np.pi / 2, np.pi, 1.5 * np.pi)
    return Curve(
        formula.__name__,
        formula,
        derivative,
        knots,
        limits=(-1, 1),
        period=2 * np.pi,
        ripple=(0, -1, 1),
        primitive=True,
    )


TANH = Curve(
    "tanh", np.tanh, tanh_slope, (0,), limits=(-1, 1), steering=leaky(tanh_slope), primitive=True
)
SIN, COS = _wave(np.sin, np.cos), _wave(np.cos, lambda z: -np.sin(z))
EXP = Curve("exp", np.exp, np.exp, relative=True, limits=(0, np.inf), primitive=True)
LOG = Curve("log", np.log, np.reciprocal, pole=True, positive=True, primitive=True)
POSITIVE = _step("positive", lambda z: np.heaviside(z, 0))
SIGN = _step("sign", np.sign, least=-1)
NONZERO = Curve(
    "nonzero", lambda z: np.abs(np.sign(z)), flat, (0,), True, True, (0, 1), steering=np.sign
)


@functools.cache
def power(exponent: float) -> Curve:
    whole = exponent == round(exponent)
    odd = whole and bool(exponent % 2)
    return Curve(
        f"power {exponent:g}",
        lambda z: z**exponent,
        lambda z: exponent * z ** (exponent - 1),
        knots=(0.0,) if whole else (),  # for an even power this only makes zero a sample
        relative=whole,
        limits=(-np.inf if odd else 0, np.inf),
        pole=exponent < 0,
        positive=not whole,
        primitive=True,
    )


ROOT_OF_SQUARES = replace(power(0.5), least=0)  # its argument is not negative, whatever bounds say
