"""For input splitting: where in its box each disjunct can still hold."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from polypath import rounding
from polypath.bounds import Box, Forms, Relaxed, Schedule, conjunction, optimise, proved_walk
from polypath.task import Budget, Lemma, Problem

_RATE, _DECAY = 0.4, 0.8  # for the few steps of optimisation that each box gets


def grouped(keys: np.ndarray, most: int | None = None) -> np.ndarray:
    """(groups, members) the positions of each run of equal keys. Short runs repeat their last."""
    place = np.arange(len(keys)) - np.searchsorted(keys, keys)
    starts = np.flatnonzero(place % (most or len(keys)) == 0)
    sizes = np.diff(starts, append=len(keys))
    return starts[:, None] + np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)


@dataclass(frozen=True)
class Pairs:
    """Each box of a batch, with each of its disjuncts that is not yet refuted."""

    owner: np.ndarray  # (pairs,) the box, ascending
    disjunct: np.ndarray  # (pairs,)
    lower: np.ndarray  # (pairs, inputs) the part of the box where the disjunct may hold
    upper: np.ndarray
    margins: np.ndarray  # (pairs, rows) lower bounds on how far each row is above its limit
    margin: np.ndarray  # (pairs,) the best lower bound on a violation; a positive one refutes
    weights: np.ndarray  # (pairs, rows) the mixture of rows that gave it
    slope: np.ndarray  # (pairs, inputs) the coefficients of its form
    error: np.ndarray  # (pairs,) about how much of the margin is lost to rounding

    def __len__(self) -> int:
        return len(self.owner)

    def __getitem__(self, which: np.ndarray) -> Self:
        return type(self)(*(array[which] for array in vars(self).values()))

    @property
    def region(self) -> Box:
        return Box(self.lower, self.upper)

    @classmethod
    def of(
        cls,
        problem: Problem,
        disjuncts: np.ndarray,
        inherited: np.ndarray,
        region: Box,
        lower: np.ndarray,
        forms: Forms | None,
    ) -> Self:
        """From bounds and forms for the rows of `disjuncts` (boxes, members), member by member.

        `inherited` has the margin of each from the box's parent.
        """
        lower = lower.reshape(disjuncts.size, -1)
        alive = ~problem.refutes(disjuncts.ravel(), lower).reshape(disjuncts.shape)
        alive[:, 1:] &= disjuncts[:, 1:] != disjuncts[:, :-1]
        owner, member = np.nonzero(alive)
        which, zeros = disjuncts[owner, member], np.zeros_like(region.lower[owner])
        limit = problem.disjuncts.limit[which]
        margins = np.nan_to_num(lower[alive.ravel()] - limit, nan=-np.inf)
        ends = (region.lower[owner], region.upper[owner])
        margin = np.fmax(margins.max(1), inherited[owner, member])
        pairs = cls(owner, which, *ends, margins, margin, margins, zeros, zeros[:, 0])
        if forms is None or not len(pairs):
            return pairs
        cells = np.s_[:, member * limit.shape[1] + np.arange(limit.shape[1])[:, None], owner]
        constant = rounding.down(forms.constant[cells] - limit.T).reshape(-1, len(pairs))
        coefficients = forms.coefficients[cells].reshape(*constant.shape, -1)
        return pairs.clipped(coefficients, rounding.cast_down(constant, zeros.dtype))

    def clipped(
        self, coefficients: np.ndarray, constant: np.ndarray, alive: np.ndarray | bool = True
    ) -> Self:
        """Cut away where any of these forms (forms, pairs, inputs) is positive."""
        region, alive = self.region, np.ones(len(self), bool) & alive
        for _ in range(min(2, len(constant))):  # each cut raises the other forms' minima
            room = -region.minimum(coefficients, constant)
            region = region.clip(coefficients, room)
            alive &= ~((room < 0).any(0) | (region.lower > region.upper).any(1))
        return replace(self, lower=region.lower, upper=region.upper)[alive]

    def optimised(
        self,
        problem: Problem,
        relaxed: Relaxed,
        whole: Box,
        steps: int,
        budget: Budget,
        lemmas: list[Lemma] | None,
    ) -> Self:
        """After a few steps on the last walk's slopes and on the mixture of rows.

        Only the `whole` region's part of each box counts.
        """
        region = whole.within(self.lower, self.upper)
        bounds, relaxed = relaxed.bounds, replace(relaxed.take(self.owner), region=region)
        form, limit = problem.disjuncts.form[self.disjunct], problem.disjuncts.limit[self.disjunct]
        merit = self.margins
        if limit.shape[1] > 1:  # a row that holds at the centre will not be refuted on its own
            outputs = relaxed.graph.evaluate(relaxed.region.ball[0])[-1]
            above = problem.violation(self.disjunct, outputs)
            merit = np.nan_to_num(above / (np.abs(above) - np.minimum(self.margins, 0)), nan=-2)
        start = conjunction(relaxed, form, limit, limit + merit)
        rows, _ = optimise(
            relaxed.steering(), start, Schedule(steps, _RATE, _RATE, _DECAY), 0, budget
        )
        if lemmas is not None:
            taken = {node: ends.map(lambda end: end[self.owner]) for node, ends in bounds.items()}
            lemmas.append(Lemma(region, taken, rows))
        found = proved_walk(relaxed, rows)
        slope, constant = found.at_input(relaxed, (len(self),))
        proved = relaxed.region.minimum(slope, constant)
        size = np.abs(slope) @ relaxed.region.magnitude
        pairs = replace(
            self,
            lower=region.lower,
            upper=region.upper,
            margin=np.fmax(rows.as_margin(proved), self.margin),
            weights=rows.multiplier + start.multiplier,
            slope=slope,
            error=found.error + rounding.gamma(slope.shape[1], slope.dtype) * size,
        )
        return pairs.clipped(slope[None], constant[None], alive=~(proved > 0))
