"""Any function of one variable that is convex or concave between a few known points.

It is described once, by its value and derivative. Its bounding lines follow from those: slopes are
read off the convex hull of some samples, and each line is then moved until it provably clears the
curve between the samples too.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polypath import rounding
from polypath.graph.activations.function import Function
from polypath.graph.activations.guard import Guard
from polypath.graph.activations.line_family import LineFamily
from polypath.graph.activations.survey import Formula, Survey, beside, jumps_between, survey

_COARSE = np.array([0, 0.15, 0.5, 0.85, 1])  # the inner three are where the lines touch
_FINE = np.array([0, 0.05, 0.15, 0.27, 0.38, 0.5, 0.62, 0.73, 0.85, 0.95, 1])
_CHUNK = 2048
_FARTHEST = 1e9  # beyond this, multiples of a period are too inexact to serve as knots
# Rounding alone takes the lower bound of a range that starts at zero a little below it. So much is
# forgiven: a share of the upper bound, but never more than a fixed amount.
_BELOW_ZERO, _MOST_BELOW_ZERO = 1e-12, 1e-6


@dataclass(frozen=True, eq=False)
class Curve(Function):
    """The first four fields suffice for sound bounds. docs/plugins.md describes them all.

    `formula` and `derivative` must be right to within `rounding.LIBRARY_ULPS` in float64. That is
    relative to `scale` (1 + |z|) + |z f'(z)| + |f(z)|, or to |f(z)| alone if `relative`.
    """

    name: str
    formula: Formula
    derivative: Formula
    knots: tuple[float, ...] = ()  # inflections, kinks, jumps and poles
    sharp: bool = False  # some knot is a kink or a jump, even if too slight to be measured
    relative: bool = False
    limits: tuple[float, float] = (-np.inf, np.inf)  # of its values
    pole: bool = False  # it is unbounded at zero
    positive: bool = False  # it is undefined below zero
    least: float = -np.inf  # its argument is known never to be lower
    period: float = 0.0  # after which the knots and the derivative repeat
    # With a period: a slope, and the least and greatest value of f(z) - slope * z.
    ripple: tuple[float, float, float] = (0, -np.inf, np.inf)
    steering: Formula | None = None  # for attacks, in place of a derivative that leads nowhere
    primitive: bool = False  # runtimes compute it in one step, at their type's full precision
    through_exp: bool = False  # outside float32, runtimes take it as a logarithm of exp(z)

    @cached_property
    def _survey(self) -> Survey:
        knots = self._knots(np.zeros(()))
        span = (0, 1.5 * self.period) if self.period else (self.least, np.inf)
        try:
            return survey(self.formula, self.derivative, knots, span)
        except ValueError as error:
            raise ValueError(f"the curve {self.name!r} cannot be bounded: {error}") from None

    @property
    def scale(self) -> float:
        """The size of the terms that its value is computed from, and at least 1."""
        return 1.0 if self.primitive else max(1.0, self._survey.size)

    @property
    def is_exact(self) -> bool:
        return self.derivative is flat

    @property
    def is_sharp(self) -> bool:
        return self.sharp or self._survey.sharp

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.limits).all())

    @cached_property
    def guard(self) -> Guard | None:
        """None if it is defined for every argument that it can get."""
        measured = self._survey.partial or self._survey.poles.any()
        declared = (self.pole and self.least <= 0) or (self.positive and self.least < 0)
        return Guard(self._undefined) if measured or declared else None

    def _undefined(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Which intervals, in float64 on the host, may hold a pole or leave the domain."""
        lower = np.maximum(lower, self.least)
        undefined = np.isnan(lower) | np.isnan(upper)
        if self.positive:
            forgiven = np.minimum(_BELOW_ZERO * np.abs(upper), _MOST_BELOW_ZERO) + 1e-300
            undefined |= lower < -forgiven
        elif self._survey.partial:  # any gap between two defined ends has a knot
            undefined |= ~(np.isfinite(self.formula(lower)) & np.isfinite(self.formula(upper)))
        if self.pole:
            undefined |= (lower <= 0) & (upper >= 0)
        if self._survey.poles.any():
            undefined |= self._inside(lower, upper)[self._survey.poles].any(0)
            undefined |= self._is_wide(lower, upper)
        return undefined

    def value(self, z: np.ndarray) -> np.ndarray:
        return self.formula(z).astype(z.dtype, copy=False)

    def gradient(self, z: np.ndarray, a: np.ndarray) -> np.ndarray:
        return a * (self.steering or self.derivative)(z).astype(z.dtype, copy=False)

    def chained(self, z: np.ndarray, a: np.ndarray) -> np.ndarray:
        if self.is_exact:
            return self.gradient(z, a)
        return a * self.derivative(z).astype(z.dtype, copy=False)

    def image(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, (least, most) = self._lines(lower, upper, flat=True)
        least, most = np.fmax(least[0], self.limits[0]), np.fmin(most[0], self.limits[1])
        if self.guard:  # the limits say nothing of an undefined value
            undefined = self.guard.unstable(lower, upper)
            least, most = np.where(undefined, -np.inf, least), np.where(undefined, np.inf, most)
        return rounding.cast_down(least, lower.dtype), rounding.cast_up(most, lower.dtype)

    def relax(self, lower: np.ndarray, upper: np.ndarray) -> LineFamily:
        slopes, (least, most) = self._lines(lower, upper, flat=False)
        offsets = np.stack(
            [rounding.cast_down(least, lower.dtype), rounding.cast_up(most, lower.dtype)]
        )
        return LineFamily.of(
            slopes[:, :, None].astype(lower.dtype), offsets, (lower / 2 + upper / 2)[None]
        )

    def derivatives(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The derivative is monotone between knots, so it is extreme beside one or at an end."""
        endless = self._undefined(lower, upper)
        lower = np.maximum(lower, self.least)
        if self.period:  # one whole period has every slope, and every kind of jump
            wide = self._is_wide(lower, upper)
            lower, upper = np.where(wide, 0, lower), np.where(wide, self.period, upper)
        knots = self._knots(lower)
        near = np.clip([knots - beside(knots), knots, knots + beside(knots)], lower, upper)
        z = np.concatenate([[lower, upper], near[0], near[2]])
        slopes = self.derivative(z).astype(float)
        size = np.abs(slopes).max(0) + self.scale * (1 + np.abs(z).max(0))
        if self.is_sharp:
            endless |= jumps_between(self.formula, self.derivative, near, self._survey.size).any(0)
        size = np.where(endless, np.inf, size)
        terms = 4 * rounding.LIBRARY_ULPS
        return rounding.down(slopes.min(0), size, terms), rounding.up(slopes.max(0), size, terms)

    def unstable(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        wide = super().unstable(lower, upper)
        # A step function is constant between its jumps.
        return wide & self._inside(lower, upper).any(0) if self.is_exact else wide

    def split_point(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """A knot, if one lies well inside."""
        point, margin = super().split_point(lower, upper), (upper - lower) / 8
        for knot in self._knots(lower):
            point = np.where((knot > lower + margin) & (knot < upper - margin), knot, point)
        return point.astype(lower.dtype)

    def _knots(self, lower: np.ndarray) -> np.ndarray:
        """(knots, ...) all that can matter to an interval that starts here and is not wide."""
        knots = np.array(self.knots, float).reshape(-1, *[1] * lower.ndim) + np.zeros(lower.shape)
        if not self.period:
            return knots
        start = np.floor(lower.astype(float) / self.period)
        return np.concatenate([knots % self.period + (start + k) * self.period for k in (0, 1)])

    def _is_wide(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Which intervals of a periodic curve have more knots than `_knots` gives."""
        if not self.period:
            return np.zeros(lower.shape, bool)
        return ~(upper - lower <= self.period) | ~(np.abs(lower) < _FARTHEST)

    def _inside(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        knots = self._knots(lower)
        return (knots + beside(knots) >= lower) & (knots - beside(knots) <= upper)

    def _lines(self, lower: np.ndarray, upper: np.ndarray, flat: bool) -> np.ndarray:
        """(slope or offset, side, line, batch, neurons). Flat lines are one a side."""
        dtype, shape, like = lower.dtype, lower.shape, lower
        # On the host, since the allowance for errors is for NumPy's and SciPy's functions.
        lower, upper = np.asarray(lower, float).ravel(), np.asarray(upper, float).ravel()
        undefined = self._undefined(lower, upper) if self.guard else np.zeros(len(lower), bool)
        lower = np.maximum(lower, max(self.least, 0) if self.positive else self.least)
        result = np.zeros((2, 2, 1 if flat else 3, len(lower)))
        bent = self._inside(lower, upper).any(0)
        for group, fine in ((np.flatnonzero(~bent), False), (np.flatnonzero(bent), True)):
            for start in range(0, len(group), _CHUNK):
                part = group[start : start + _CHUNK]
                result[..., part] = self._fit(lower[part], upper[part], fine, flat, dtype)
        if self.period:
            wide = self._is_wide(lower, upper)
            slope, low, high = self.ripple
            if flat and slope:
                ends = slope * np.stack([lower[wide], upper[wide]])
                size = np.abs(ends).max(0)
                result[1][..., wide] = [
                    [rounding.down(ends.min(0) + low, size + abs(low))],
                    [rounding.up(ends.max(0) + high, size + abs(high))],
                ]
            else:
                result[..., wide] = np.reshape([slope, slope, low, high], (2, 2, 1, 1))
        result[1][..., undefined] = np.reshape([-np.inf, np.inf], (2, 1, 1))
        return np.asarray(result.reshape(*result.shape[:3], *shape), like=like)

    def _fit(
        self, lower: np.ndarray, upper: np.ndarray, fine: bool, flat: bool, dtype: np.dtype
    ) -> np.ndarray:
        fractions = _FINE if fine else _COARSE
        z = np.minimum(lower + fractions[:, None] * (upper - lower), upper)
        z[0], z[-1] = lower, upper
        f, df = self.formula(z), self.derivative(z)
        slopes = np.zeros((2, 1, len(lower)))
        if not flat:
            touching = np.searchsorted(fractions, _COARSE[1:-1])
            slopes = np.array(
                [[s * _hull_slope(z, s * f, s * df, k) for k in touching] for s in (1, -1)]
            )
            slopes = np.nan_to_num(slopes.astype(dtype), posinf=0, neginf=0).astype(float)
        if fine:
            knots = self._knots(lower)
            if self.is_sharp:  # with cells too thin to matter on both sides, each limit is seen
                knots = np.concatenate([knots - beside(knots), knots, knots + beside(knots)])
            z = np.sort(np.concatenate([z, np.clip(knots, lower, upper)]), 0)
            f, df = self.formula(z), self.derivative(z)
        floor = 0 if self.relative else self.scale * (1 + np.abs(z).max(0))
        if not (self.relative or self.primitive):  # its argument may be rounded on the way
            floor = floor + np.where(np.isfinite(df), np.abs(z * df), 0).max(0)
        offsets = [
            s * _clearance(z, s * f, s * df, s * slopes[k], floor) for k, s in enumerate((1, -1))
        ]
        return np.array([slopes, offsets])


def flat(z: np.ndarray) -> np.ndarray:
    """The derivative of a step function."""
    return np.zeros_like(z)


def _hull_slope(z: np.ndarray, f: np.ndarray, df: np.ndarray, k: int) -> np.ndarray:
    """The slope of the samples' lower hull at sample k: the tangent's, if that stays below."""
    chords = (f[None, k:] - f[: k + 1, None]) / (z[None, k:] - z[: k + 1, None] + 1e-300)
    left, right = chords[:-1, 0].max(0), chords[-1, 1:].min(0)
    across = chords[:-1, 1:].max(0).min(0)
    return np.where(left <= right, np.clip(df[k], left, right), across)


def _clearance(
    z: np.ndarray, f: np.ndarray, df: np.ndarray, slopes: np.ndarray, floor: np.ndarray | float
) -> np.ndarray:
    """(lines, neurons) lower bounds on g = f - slope * z, which is convex or concave in each cell.

    Where g dips inside a cell it is convex there, so it stays above its tangents at both ends, and
    so above any mixture of them. The mixture that is level is the best.
    """
    g, dg = f - slopes[:, None] * z, df - slopes[:, None]
    falling, rising = np.maximum(-dg[:, :-1], 0), np.maximum(dg[:, 1:], 0)
    if np.isnan(df).any():  # a slope that is not known may be any
        falling, rising = (np.where(np.isnan(rate), np.inf, rate) for rate in (falling, rising))
    width = np.diff(z, axis=0)
    dips = (falling > 0) & (rising > 0) & (width > 0)
    share = 1 / (1 + falling / rising)  # of the left tangent
    drop = width / (1 / falling + 1 / rising)
    dip = np.where(dips, share * g[:, :-1] + (1 - share) * g[:, 1:] - drop, np.inf)
    steep = np.where(np.isfinite(df), np.abs(df), 0)
    size = (
        np.abs(f).max(0)
        + np.abs(slopes) * np.abs(z).max(0)
        + (np.maximum(steep[:-1], steep[1:]) * width).max(0)
        + floor
    )
    return rounding.down(np.minimum(g.min(1), dip.min(1)), size, 4 * rounding.LIBRARY_ULPS)
