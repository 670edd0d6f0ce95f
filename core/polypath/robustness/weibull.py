"""Estimating a supremum from the maxima of batches, by a reverse Weibull distribution."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# Times the squared shape, which otherwise runs off when the maxima look like a Gumbel distribution.
_PENALTY = 0.01
_GAPS = np.geomspace(1e-6, 30, 60)  # from the largest maximum to the end point, in their range
_LEAST_P = 0.001  # of the test of a fit; below it the fit is not trusted
_NEWTON_STEPS = 12  # from a shape of 1, enough to settle at any that the penalty allows
_EQUAL = 1e-6  # maxima within this share of each other differ only by float32 rounding


class Fit(NamedTuple):
    end: float
    p_value: float | None  # of the Kolmogorov-Smirnov test; None if the maxima are all equal


def _depths(maxima: np.ndarray) -> np.ndarray:
    """(..., batches) from 0 at the largest to 1 at the least."""
    top = maxima.max(-1, keepdims=True)
    return (top - maxima) / (top - maxima.min(-1, keepdims=True) + 1e-300)


def survey(maxima: np.ndarray) -> np.ndarray:
    """(3, series) the likeliest gap, shape and scale for each series of maxima (series, batches).

    Given the gap, the scale has a formula and the shape takes a few Newton steps. So all gaps are
    tried at once, which does what restarting an optimiser from many shapes would.
    """
    count = maxima.shape[-1]
    logs = np.log(_depths(maxima)[:, None] + _GAPS[:, None])  # (series, gaps, batches)
    top = logs.max(-1)
    logs -= top[..., None]
    shape, total = np.ones(logs.shape[:2]), logs.sum(-1)
    for _ in range(_NEWTON_STEPS):
        weights = np.exp(shape[..., None] * logs)
        mass = weights.sum(-1)
        mean, square = ((weights * logs**k).sum(-1) / mass for k in (1, 2))
        slope = count * (1 / shape - mean) + total - 2 * _PENALTY * shape
        bend = count * (1 / shape**2 + square - mean**2) + 2 * _PENALTY
        shape = np.maximum(shape + slope / bend, shape / 4)
    average = np.exp(shape[..., None] * logs).mean(-1)
    merit = count * (np.log(shape / average) - top) + (shape - 1) * total - _PENALTY * shape**2
    # Below a shape of 1 the likelihood has a spurious peak on the largest maximum itself.
    inner = (merit[:, 1:] > merit[:, :-1]).cumsum(1) > 0
    best = np.where(inner.any(1), np.where(inner, merit[:, 1:], -np.inf).argmax(1) + 1, 0)
    cells = (np.arange(len(best)), best)
    return np.array([_GAPS[best], shape[cells], (np.exp(top) * average ** (1 / shape))[cells]])


def fit(maxima: np.ndarray, start: np.ndarray) -> Fit:
    """SciPy's fit to one series, from what `survey` found. A poor one gives the largest maximum."""
    from scipy import optimize, stats

    def penalised(cost: Callable[..., float], guess: Any, args: Any, disp: int) -> Any:
        def total(values: np.ndarray) -> float:
            return cost(values, *args) + _PENALTY * values[0] ** 2

        return optimize.fmin(total, guess, xtol=1e-2, ftol=1e-2, maxfun=120, disp=False)

    top, width, (gap, shape, scale) = float(maxima.max()), float(np.ptp(maxima)), start
    if not width > _EQUAL * top:
        return Fit(top, None)
    heights = -_depths(maxima)
    with warnings.catch_warnings(action="ignore"):  # the test below judges the fit
        found = stats.weibull_max.fit(heights, shape, loc=gap, scale=scale, optimizer=penalised)
    p_value = float(stats.kstest(heights, stats.weibull_max.cdf, found).pvalue)
    return Fit(top + width * max(float(found[1]), 0) if p_value >= _LEAST_P else top, p_value)
