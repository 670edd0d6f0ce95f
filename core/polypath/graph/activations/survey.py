"""Finding out what a curve does at its knots, and whether it keeps its promises between them.

A curve's author gives a formula, a derivative and knots. Which knots are kinks, jumps or poles,
where the formula is undefined and how large its terms are is measured here, once for each curve.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from polypath import rounding

Formula = Callable[[np.ndarray], np.ndarray]

_EVEN = np.linspace(-20, 20, 2561)  # where activations do most; the step is 1/64
_DISTANCES = np.geomspace(1e-9, 1e6, 300)  # of the probes on either side of zero and of each knot
_SLOPE_TOLERANCE = 1e-11  # relative; passes a derivative's rounding, but no knot that is far off
_NOISE = 4 * rounding.LIBRARY_ULPS * rounding.EPSILON


@dataclass(frozen=True)
class Survey:
    sharp: bool  # some knot is a kink or a jump
    poles: np.ndarray  # (knots,) whether the curve is unbounded or undefined at or beside each
    partial: bool  # the formula gives NaN somewhere
    size: float  # of the terms in the formula, as far as its values show


def beside(knots: np.ndarray) -> np.ndarray:
    """A step that gets past a knot, although that was rounded, and is too short to matter."""
    return 4 * rounding.EPSILON * np.abs(knots) + 1e-300


def survey(
    formula: Formula, derivative: Formula, knots: np.ndarray, span: tuple[float, float]
) -> Survey:
    """Probe the curve within `span`. Raises ValueError where it is not as it was described."""
    around = np.append(knots, 0)[:, None] + np.concatenate([-_DISTANCES, _DISTANCES])
    z = np.unique(np.concatenate([_EVEN, around.ravel()]))
    z = z[(z >= span[0]) & (z <= span[1])]
    z = z[(np.abs(z - knots[:, None]) > beside(knots)[:, None]).all(0)]
    with np.errstate(all="ignore"):
        f, df = formula(z), derivative(z)
        if np.shape(f) != z.shape or np.shape(df) != z.shape:
            raise ValueError("its formula and derivative must give a number for each argument")
        size = _size(formula, z, f)
        for piece in np.split(np.arange(len(z)), np.searchsorted(z, np.sort(knots))):
            _check_piece(z[piece], f[piece], df[piece].astype(float), size)
        left, right = knots - beside(knots), knots + beside(knots)
        slopes = derivative(left).astype(float), derivative(right).astype(float)
        noise = _NOISE * (np.abs(slopes[0]) + size) * (1 + np.abs(knots))
        kinks = ~(np.abs(slopes[0] - slopes[1]) <= noise)
        jumps = jumps_between(formula, derivative, np.stack([left, knots, right]), size)
        poles = _poles(formula, knots, size)
    return Survey(bool(((kinks | jumps) & ~poles).any()), poles, bool(np.isnan(f).any()), size)


def jumps_between(formula: Formula, derivative: Formula, z: np.ndarray, size: float) -> np.ndarray:
    """Whether the curve moves further than its slope explains, among close points (3, ...)."""
    f, slope = formula(z), np.abs(derivative(z[::2]).astype(float)).max(0)
    explained = 2 * slope * (z[2] - z[0]) + _NOISE * (np.abs(f).max(0) + size)
    return ~(f.max(0) - f.min(0) <= explained)


def _size(formula: Formula, z: np.ndarray, f: np.ndarray) -> float:
    """Its typical value near zero, or the level where it flattens out if that is more.

    In 100 * (exp(z) - 1) the rounding error is that of 100, however small the result is.
    """
    near = np.sort(np.abs(f[(np.abs(z) <= 2) & np.isin(z, _EVEN) & np.isfinite(f)]))
    typical = near[3 * len(near) // 4] if len(near) else 0.0
    far, further = np.abs(formula(np.array([[-1e30, 1e30], [-1e60, 1e60]])))
    levels = far[np.abs(far - further) < 1e-3 * far]
    return float(max(typical, levels.max(initial=0)))


def _poles(formula: Formula, knots: np.ndarray, size: float) -> np.ndarray:
    """At a pole the values do not settle as one comes closer. The float nearest to it may miss."""
    sides, step = np.array([[-1.0], [1.0]]), beside(knots)
    nearest, near, far = (
        formula(knots + sides * distance)
        for distance in (step, 1e3 * step, 1e-3 * np.maximum(1, np.abs(knots)))
    )
    settled = np.abs(nearest - near) <= 1e-2 * np.abs(near - far) + _NOISE * (np.abs(far) + size)
    return ~(settled.all(0) & np.isfinite(formula(knots)))


def _check_piece(z: np.ndarray, f: np.ndarray, df: np.ndarray, size: float) -> None:
    """Between two knots the curve has no gap, and its derivative is monotone and fits it."""
    defined = np.flatnonzero(~np.isnan(f))
    if len(gaps := defined[:-1][np.diff(defined) > 1]):
        raise ValueError(f"it is undefined just above {z[gaps[0]]:.6g}, which needs a knot")
    usable = np.isfinite(f) & np.isfinite(df)
    z, f, df = z[usable], f[usable], df[usable]
    if len(z) < 2:
        return
    tolerance = _SLOPE_TOLERANCE * (np.abs(df) + size)
    falls = np.maximum.accumulate(df - tolerance) > df + tolerance
    rises = np.minimum.accumulate(df + tolerance) < df - tolerance
    if falls.any() and rises.any():
        place = z[max(falls.argmax(), rises.argmax())]
        raise ValueError(f"it is neither convex nor concave near {place:.6g}, which needs a knot")
    # Each chord is as steep as the curve is somewhere between its ends.
    width, noise = np.diff(z), _NOISE * (np.abs(f) + np.abs(z * df) + size * (1 + np.abs(z)))
    room = (noise[:-1] + noise[1:]) / width + tolerance[:-1] + tolerance[1:]
    chords = np.diff(f) / width
    least, most = np.minimum(df[:-1], df[1:]), np.maximum(df[:-1], df[1:])
    if len(wrong := np.flatnonzero((chords < least - room) | (chords > most + room))):
        place = z[wrong[np.abs(z[wrong]).argmin()]]
        raise ValueError(f"near {place:.6g} its derivative is wrong, or a jump needs a knot")
