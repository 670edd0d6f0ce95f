"""The rules by which a computed bound takes in its own rounding error.

docs/soundness.md gives the argument. Every factor here is built on machine epsilon, which is twice
the unit roundoff; the spare factor of two pays for the rounding of the error terms themselves.
"""

import functools
from typing import Any

import numpy as np

__all__ = ["cast_down", "cast_up", "centre_radius", "down", "gamma", "underflow", "up"]

EPSILON = float(np.finfo(np.float64).eps)
LIBRARY_ULPS = 16  # allowed for exp, tanh and their kind; the libraries stay within 4


@functools.cache
def _limits(dtype: Any) -> tuple[float, float]:
    return float(np.finfo(dtype).eps), float(np.finfo(dtype).smallest_normal)


def gamma(terms: int, dtype: Any = np.float64) -> float:
    """Bounds the error of a sum of `terms` products, in any order, relative to their sizes."""
    factor = (terms + 4) * _limits(dtype)[0]
    return factor if factor < 0.25 else np.inf


def model_gamma(roundings: int, dtype: Any) -> float:
    """The relative error after so many roundings in a model's own arithmetic, and a few more."""
    total = (roundings + 4) * _limits(dtype)[0] / 2
    return total / (1 - total) if total < 0.5 else np.inf


def library_error(dtype: Any, primitive: bool = True) -> float:
    """Allowed for a runtime's approximation of exp, tanh and their kind, relative to 1 + |f(z)|.

    A function that is not `primitive` may be put together from float32 constants, even in float64.
    """
    return max(4 * _limits(dtype)[0], 2.0**-44 if dtype == np.float64 and primitive else 2.0**-19)


def underflow(dtype: Any = np.float64) -> float:
    """The most that one operation can lose to underflow, even if it flushes to zero."""
    return _limits(dtype)[1]


def down(value: np.ndarray, size: np.ndarray | None = None, terms: int = 0) -> np.ndarray:
    """A lower bound on what `value` approximates, or -inf where it is not finite.

    `value` is a sum of up to `terms` products whose absolute values add up to `size`. By default
    it is the result of one operation.
    """
    size = np.abs(value) if size is None else size
    result = value - (gamma(terms, value.dtype) * size + (terms + 1) * underflow(value.dtype))
    return np.where(result < np.inf, result, -np.inf)


def up(value: np.ndarray, size: np.ndarray | None = None, terms: int = 0) -> np.ndarray:
    return -down(-value, size, terms)


def centre_radius(lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A ball that holds the interval. An unbounded interval has its centre at zero."""
    centre = lower + (upper - lower) / 2
    if not np.isfinite(centre).all():
        centre = np.where(np.isfinite(centre), centre, 0)
    radius = np.maximum(upper - centre, centre - lower)
    return centre, radius * (1 + gamma(0, radius.dtype))


def sum_with_error(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rounded sum, and the exact size of its error (Knuth's two-sum)."""
    total = a + b
    part = total - a
    return total, np.abs((a - (total - part)) + (b - part))


def cast_down(value: np.ndarray, dtype: Any) -> np.ndarray:
    """The largest numbers of that type that are not above `value`."""
    if value.dtype == dtype:
        return value
    cast = value.astype(dtype)
    return np.where(cast > value, np.nextafter(cast, -np.inf), cast)


def cast_up(value: np.ndarray, dtype: Any) -> np.ndarray:
    return value if value.dtype == dtype else -cast_down(-value, dtype)
