"""Elementwise functions. Each is described once, and every method gets its bounds from that."""

import functools
import math
from collections.abc import Callable

import numpy as np

from polypath.graph import Curve
from polypath.graph.curves import (
    COS,
    EXP,
    LOG,
    SIGN,
    SIN,
    TANH,
    bell,
    flat,
    leaky,
    power,
    tanh_slope,
)

_INF = np.inf


def _sigmoid(z: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-z))


def _erf(z: np.ndarray) -> np.ndarray:
    from scipy.special import erf

    return erf(z)


def _gauss(z: np.ndarray) -> np.ndarray:
    return np.exp(-z * z) * (2 / math.sqrt(math.pi))


def _gelu_slope(z: np.ndarray) -> np.ndarray:
    return (1 + _erf(z / math.sqrt(2))) / 2 + z * _gauss(z / math.sqrt(2)) / math.sqrt(8)


def _cubic(z: np.ndarray) -> np.ndarray:
    return math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)


def _tanh_gelu_slope(z: np.ndarray) -> np.ndarray:
    return _sigmoid(_cubic(z)) + z * bell(_cubic(z)) * math.sqrt(8 / math.pi) * (
        1 + 3 * 0.044715 * z * z
    )


def _softplus(z: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, z)


def _mish_slope(z: np.ndarray) -> np.ndarray:
    return np.tanh(_softplus(z)) + z * tanh_slope(_softplus(z)) * _sigmoid(z)


def _stairs(formula: np.ufunc, knot: float, low: float, high: float) -> Curve:
    """A period of two steps, as truncation skips the one at zero."""
    return Curve(
        formula.__name__,
        formula,
        flat,
        (knot, knot + 1),
        sharp=True,
        relative=True,
        period=2,
        ripple=(1, low, high),
        steering=np.ones_like,
    )


SIGMOID = Curve(
    "sigmoid", _sigmoid, bell, (0,), limits=(0, 1), steering=leaky(bell), primitive=True
)
ERF = Curve("erf", _erf, _gauss, (0,), limits=(-1, 1), steering=leaky(_gauss))
ATAN = Curve("atan", np.arctan, lambda z: 1 / (1 + z * z), (0,), limits=(-1.5708, 1.5708))
SOFTSIGN = Curve(
    "softsign", lambda z: z / (1 + np.abs(z)), lambda z: (1 + np.abs(z)) ** -2, (0,), limits=(-1, 1)
)
SOFTPLUS = Curve("softplus", _softplus, _sigmoid, limits=(0, _INF), through_exp=True)
SILU = Curve(
    "silu",
    lambda z: z * _sigmoid(z),
    lambda z: _sigmoid(z) + z * bell(z),
    (-2.3993572805154675, 2.3993572805154675),
    limits=(-0.2785, _INF),
)
GELU = Curve(
    "gelu",
    lambda z: z * (1 + _erf(z / math.sqrt(2))) / 2,
    _gelu_slope,
    (-math.sqrt(2), math.sqrt(2)),
    limits=(-0.17, _INF),
)
TANH_GELU = Curve(
    "tanh gelu",
    lambda z: z * _sigmoid(_cubic(z)),
    _tanh_gelu_slope,
    (-1.4185040087908283, 1.4185040087908283),
    limits=(-0.1701, _INF),
)
MISH = Curve(
    "mish",
    lambda z: z * np.tanh(_softplus(z)),
    _mish_slope,
    (-2.256376396360793, 1.4905711794854284),
    limits=(-0.3089, _INF),
)
HARD_SWISH = Curve(
    "hard swish",
    lambda z: z * np.clip(z / 6 + 0.5, 0, 1),
    lambda z: np.where(np.abs(z) < 3, z / 3 + 0.5, z > 0),
    (-3, 3),
    sharp=True,
    limits=(-0.375, _INF),
)
FLOOR, CEIL = _stairs(np.floor, 0, -1, 0), _stairs(np.ceil, 0, 0, 1)
ROUND, TRUNCATE = _stairs(np.rint, 0.5, -0.5, 0.5), _stairs(np.trunc, 0, -1, 1)


@functools.cache
def _exponential(alpha: float = 1.0, gamma: float = 1.0, width: float = 1.0) -> Curve:
    """gamma * z above zero, and gamma * alpha * (exp(z / width) - 1) below."""
    if not width > 0:
        raise ValueError("alpha must be positive")
    return Curve(
        "exponential linear",
        lambda z: gamma * np.where(z > 0, z, alpha * np.expm1(np.minimum(z, 0) / width)),
        lambda z: gamma * np.where(z > 0, 1, alpha / width * np.exp(np.minimum(z, 0) / width)),
        (0,),
        sharp=True,
    )


def _selu(alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Curve:
    return _exponential(alpha, gamma)


def _celu(alpha: float = 1.0) -> Curve:
    return _exponential(alpha, width=alpha)


def _fixed(curve: Curve) -> Callable[..., Curve]:
    return lambda **_: curve


ACTIVATIONS: dict[str, Callable[..., Curve]] = {
    "Atan": _fixed(ATAN),
    "Ceil": _fixed(CEIL),
    "Celu": _celu,
    "Cos": _fixed(COS),
    "Elu": _exponential,
    "Erf": _fixed(ERF),
    "Exp": _fixed(EXP),
    "Floor": _fixed(FLOOR),
    "Gelu": lambda approximate="none": TANH_GELU if approximate == "tanh" else GELU,
    "HardSwish": _fixed(HARD_SWISH),
    "Log": _fixed(LOG),
    "Mish": _fixed(MISH),
    "Reciprocal": _fixed(power(-1)),
    "Round": _fixed(ROUND),
    "Selu": _selu,
    "Sigmoid": _fixed(SIGMOID),
    "Sign": _fixed(SIGN),
    "Sin": _fixed(SIN),
    "Softplus": _fixed(SOFTPLUS),
    "Softsign": _fixed(SOFTSIGN),
    "Sqrt": _fixed(power(0.5)),
    "Tanh": _fixed(TANH),
}
