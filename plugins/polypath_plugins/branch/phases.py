"""Sub-problems that fix the phases of neurons: bounding them, and choosing the next split."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from polypath.bounds import (
    Bounds,
    Box,
    Interval,
    Lagrangian,
    Relaxed,
    Schedule,
    Steering,
    guide_form,
    join_bounds,
    lower_bounds,
    optimise,
    propagate,
    side_by_side,
    split_bounds,
)
from polypath.graph import Graph
from polypath.kernels import by_columns, constant
from polypath.search import NeuronRule, Subproblems
from polypath.task import Budget, Lemma

_TERMS = ("column", "sign", "limit", "multiplier", "scale")  # the arrays with one for each split
_ALPHA_RATE, _MULTIPLIER_RATE = 0.3, 0.4
_LAST_RATE = 0.15  # of the first, after the last step or the eighth
# Optimisation wins back most of what one child seems to lose, so the better child counts for more.
_BETTER_CHILD = 6


@dataclass(frozen=True, kw_only=True)
class Splits(Subproblems):
    """Each holds bounds on the neurons, and a `Lagrangian` with a term for each of its splits."""

    neuron_lower: np.ndarray  # (count, the graph's bounded nodes side by side)
    neuron_upper: np.ndarray
    column: np.ndarray
    sign: np.ndarray
    limit: np.ndarray
    multiplier: np.ndarray
    scale: np.ndarray
    alphas: np.ndarray
    guess: np.ndarray  # (count,) the Lagrangian's minimum without its rounding error: no proof

    @property
    def neurons(self) -> Interval:
        return Interval(self.neuron_lower, self.neuron_upper)

    def with_neurons(self, neurons: Interval) -> "Splits":
        return replace(self, neuron_lower=neurons.lower, neuron_upper=neurons.upper)


class Branching(NamedTuple):
    children: Splits
    is_leaf: np.ndarray  # (parents,) those with nothing left to split
    corners: np.ndarray  # (parents, inputs) where each one's bound is least


@dataclass(frozen=True)
class Phases:
    graph: Graph
    region: Box
    leading: int  # terms in the objective
    rule: NeuronRule
    candidates: int

    def roots(self, goals: np.ndarray, rows: Lagrangian, bounds: Bounds) -> Splits:
        lower, upper = join_bounds(self.graph, bounds).outwards(np.float32)
        return Splits.roots(
            goals,
            neuron_lower=lower,
            neuron_upper=upper,
            alphas=rows.alphas.astype(np.float32),
            guess=np.array([-np.inf], np.float32),
            **{name: getattr(rows, name) for name in _TERMS},
        ).map(np.copy)

    def rows(self, batch: Splits) -> Lagrangian:
        terms = {name: getattr(batch, name) for name in _TERMS}
        return Lagrangian(**terms, alphas=batch.alphas, leading=self.leading)

    def _region(self, batch: Splits) -> Box:
        return self.region.map(lambda array: constant(array, batch.sign))

    def _bounds(self, batch: Splits) -> Bounds:
        return split_bounds(self.graph, batch.neurons.map(lambda end: end.astype(float)))

    def steering(self, batch: Splits) -> Steering:
        bounds = split_bounds(self.graph, batch.neurons.map(by_columns))
        return Steering.of(self.graph, self._region(batch), bounds)

    def relaxed(self, batch: Splits) -> Relaxed:
        return Relaxed.of(self.graph, self._region(batch), self._bounds(batch))

    def lemma(self, batch: Splits) -> Lemma:
        return Lemma(self.region, self._bounds(batch), self.rows(batch))

    def proved(self, batch: Splits) -> np.ndarray:
        """Lower bounds that include their rounding error."""
        return lower_bounds(self.relaxed(batch), self.rows(batch)) if len(batch) else np.zeros(0)

    def propagated(self, batch: Splits) -> Splits:
        """With each split's effect on the later intervals, which products and curves depend on."""
        region = self._region(batch).map(lambda end: np.repeat(end, len(batch), 0))
        bounds = propagate(self.graph, region, self._bounds(batch)).bounds
        return batch.with_neurons(join_bounds(self.graph, bounds).outwards(np.float32))

    def improved(
        self, batch: Splits, steps: int, enough: np.ndarray | float, budget: Budget
    ) -> Splits:
        """With better slopes and multipliers."""
        used = np.flatnonzero(batch.sign.any(0)).max() + 1
        batch = replace(batch, **{name: getattr(batch, name)[:, :used] for name in _TERMS})
        schedule = Schedule(steps, _ALPHA_RATE, _MULTIPLIER_RATE, _LAST_RATE ** (1 / max(steps, 8)))
        rows, guess = optimise(self.steering(batch), self.rows(batch), schedule, enough, budget)
        return replace(batch, multiplier=rows.multiplier, alphas=rows.alphas, guess=guess)

    def branch(self, batch: Splits) -> Branching:
        graph, count, steering = self.graph, len(batch), self.steering(batch)
        tape = {
            index: np.zeros((count, node.size), np.float32, like=batch.alphas)
            for index, node in graph.activations.items()
        }
        corners = steering.region.corner(self._guide_form(steering, batch, tape)[0])
        if not tape:
            return Branching(batch[:0], np.ones(count, bool, like=corners), corners)
        operands = [(n.function, steering.bounds[n.source]) for n in graph.activations.values()]
        is_free = np.hstack([function.unstable(*ends) for function, ends in operands])
        points = np.hstack([function.split_point(*ends) for function, ends in operands])
        scores = np.where(is_free, np.nan_to_num(self.rule.score_neurons(steering, tape)), -np.inf)
        is_leaf, tried = ~np.any(is_free, axis=1), min(self.candidates, is_free.shape[1])
        best = np.argpartition(-scores, tried - 1, 1)[:, :tried]
        best = np.where(np.take_along_axis(is_free, best, 1), best, scores.argmax(1)[:, None])
        parents, coefficients = np.flatnonzero(~is_leaf), side_by_side(graph, tape, count)
        children = self._split(
            batch, np.repeat(parents, tried), best[parents].ravel(), coefficients, points
        )
        if tried > 1 and len(parents):
            children = self._best_of(children, tried)
        return Branching(children, is_leaf, corners)

    def _guide_form(
        self, steering: Steering, batch: Splits, tape: dict[int, np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        return guide_form(
            steering, replace(self.rows(batch), alphas=by_columns(batch.alphas)), tape
        )

    def _best_of(self, trials: Splits, tried: int) -> Splits:
        """Of so many pairs of children for each parent, the best by one backward walk."""
        steering = self.steering(trials)
        trials = replace(trials, guess=steering.region.minimum(*self._guide_form(steering, trials)))
        pairs = np.minimum(trials.guess.reshape(-1, tried, 2), 0)
        best = (_BETTER_CHILD * pairs.max(2) + pairs.min(2)).argmax(1)
        chosen = np.arange(len(pairs)) * tried + best
        return trials[(2 * chosen[:, None] + np.arange(2)).ravel()]

    @cached_property
    def _operands(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each operand of each activation: its column, its alpha's, and if it has phases."""
        graph, parts = self.graph, [np.zeros((3, 0), int)]
        for index, node in graph.activations.items():
            columns = np.r_[graph.columns[node.source]]
            alphas = np.tile(np.r_[graph.alphas[index]], node.function.arity)
            has_phases = np.full(len(alphas), node.function.has_phases)
            parts.append(np.array([columns, alphas, has_phases]))
        columns, alphas, has_phases = np.hstack(parts)
        return columns, alphas, has_phases.astype(bool)

    def _split(
        self,
        batch: Splits,
        parents: np.ndarray,
        operands: np.ndarray,
        coefficients: np.ndarray,
        points: np.ndarray,
    ) -> Splits:
        """Two children for each: first where the operand is below its split point, then above."""
        parents, operands = np.repeat(parents, 2), np.repeat(operands, 2)
        children, each = batch[parents], np.arange(len(parents), like=parents)
        sign, point = (1 - 2 * (each % 2)).astype(np.int8), points[parents, operands]
        column, alpha, has_phases = (constant(a, operands)[operands] for a in self._operands)
        children.neuron_upper[each[::2], column[::2]] = point[::2]
        children.neuron_lower[each[1::2], column[1::2]] = point[1::2]
        a, slope = coefficients[parents, alpha], children.alphas[each, alpha]
        # A ReLU that was on its lower line starts with the multiplier that keeps the bound.
        multiplier = has_phases * np.maximum(a, 0) * np.where(sign > 0, slope, 1 - slope)
        children.alphas[each, alpha] = np.where(has_phases, sign < 0, 0.5)
        # A neuron that was split on this side before keeps that term, and its multiplier.
        is_same = (children.column == column[:, None]) & (children.sign == sign[:, None])
        is_same[:, : self.leading] = False
        place = np.where(is_same.any(1), is_same.argmax(1), (children.sign != 0).sum(1))
        multiplier = multiplier + (children.multiplier * is_same).sum(1)
        scale = np.abs(a) + 0.1 * np.sqrt(np.square(coefficients).mean(1))[parents]
        terms = {}
        for name, value in zip(
            _TERMS, (column, sign, sign * point, multiplier, scale), strict=True
        ):
            old = getattr(children, name)
            terms[name] = np.hstack([old, np.zeros_like(old[:, :1])])
            terms[name][each, place] = value
        return replace(children, share=children.share / 2, **terms)
