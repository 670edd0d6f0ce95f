"""Sub-problems that fix the phases of neurons: bounding them, and choosing the next split."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from polypath.bounds import Bounds, Box, Interval, Relaxed, propagate
from polypath.bounds.optimise import (
    Lagrangian,
    Schedule,
    linear_form,
    lower_bounds,
    optimise,
    side_by_side,
)
from polypath.bounds.region import join, split
from polypath.graph import RELU, Graph
from polypath.kernels import by_columns, constant
from polypath.machine.budget import Budget
from polypath.search import Frontier, NeuronRule, pick

_TERMS = ("column", "sign", "limit", "multiplier", "scale")


@dataclass(frozen=True)
class Phases:
    """A sub-problem holds bounds on the neurons ("below", "above"), a `Lagrangian` with a term for
    each split, and an estimate of that Lagrangian's minimum ("margin").
    """

    graph: Graph
    region: Box
    leading: int  # terms in the objective
    rule: NeuronRule
    candidates: int

    def roots(self, rows: Lagrangian, bounds: Bounds) -> Frontier:
        below, above = join(self.graph, bounds).outwards(np.float32)
        shared = {"below": below, "above": above, "margin": np.array([-np.inf], np.float32)}
        own = {key: getattr(rows, key) for key in _TERMS} | {
            "alphas": rows.alphas.astype(np.float32)
        }
        return own | {key: np.repeat(array, len(rows), 0) for key, array in shared.items()}

    def _region(self, batch: Frontier) -> Box:
        return self.region.map(lambda array: constant(array, batch["sign"]))

    def rows(self, batch: Frontier) -> Lagrangian:
        arrays = {key: batch[key] for key in (*_TERMS, "alphas")}
        return Lagrangian(**arrays, leading=self.leading)

    def steering(self, batch: Frontier) -> Relaxed:
        ends = Interval(*(by_columns(batch[key]) for key in ("below", "above")))
        return Relaxed.steering(self.graph, self._region(batch), split(self.graph, ends))

    def checked(self, batch: Frontier) -> Relaxed:
        ends = Interval(*(batch[key].astype(float) for key in ("below", "above")))
        return Relaxed.of(self.graph, self._region(batch), split(self.graph, ends))

    def propagated(self, batch: Frontier) -> Frontier:
        """With each split's effect on the later intervals, which products and curves depend on."""
        region = self._region(batch).map(lambda end: np.repeat(end, len(batch["sign"]), 0))
        known = split(
            self.graph, Interval(*(batch[key].astype(float) for key in ("below", "above")))
        )
        below, above = join(self.graph, propagate(self.graph, region, known).bounds).outwards(
            np.float32
        )
        return batch | {"below": below, "above": above}

    def proved(self, batch: Frontier) -> np.ndarray:
        """Lower bounds that include their rounding error."""
        return (
            lower_bounds(self.checked(batch), self.rows(batch))
            if len(batch["sign"])
            else np.zeros(0)
        )

    def improved(
        self, batch: Frontier, steps: int, enough: np.ndarray | float, budget: Budget
    ) -> Frontier:
        used = np.flatnonzero(batch["sign"].any(0)).max() + 1
        batch = batch | {key: batch[key][:, :used] for key in _TERMS}
        schedule = Schedule(steps, 0.3, 0.4, 0.15 ** (1 / max(steps, 8)))
        rows, margin = optimise(self.steering(batch), self.rows(batch), schedule, enough, budget)
        return batch | {"multiplier": rows.multiplier, "alphas": rows.alphas, "margin": margin}

    @cached_property
    def _operands(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each operand of each activation: its column, its alpha, and whether it is a ReLU's."""
        graph, parts = self.graph, [np.zeros((3, 0), int)]
        for index, node in graph.activations.items():
            columns = np.r_[graph.columns[node.source]]
            alphas = np.tile(np.r_[graph.alphas[index]], node.function.arity)
            parts.append(np.array([columns, alphas, np.full(len(alphas), node.function is RELU)]))
        columns, alphas, is_relu = np.hstack(parts)
        return columns, alphas, is_relu.astype(bool)

    def branch(self, batch: Frontier) -> tuple[Frontier, np.ndarray, np.ndarray]:
        """The children, which sub-problems have nothing left to split, and each one's corner.

        The rule's best few neurons are each tried with one backward walk.
        """
        graph, count = self.graph, len(batch["sign"])
        relaxed, rows = self.steering(batch), self.rows(batch)
        tape = {
            i: np.zeros((count, node.size), np.float32, like=rows.alphas)
            for i, node in graph.activations.items()
        }
        corners = relaxed.region.corner(
            linear_form(relaxed, replace(rows, alphas=by_columns(rows.alphas)), tape)[0]
        )
        if not tape:
            return pick(batch, slice(0)), np.ones(count, bool, like=corners), corners
        nodes = graph.activations.values()
        free = np.hstack([node.function.unstable(*relaxed.bounds[node.source]) for node in nodes])
        points = np.hstack(
            [node.function.split_point(*relaxed.bounds[node.source]) for node in nodes]
        )
        scores = np.where(free, np.nan_to_num(self.rule.score_neurons(relaxed, tape)), -np.inf)
        leaves, tried = ~np.any(free, axis=1), min(self.candidates, free.shape[1])
        best = np.argpartition(-scores, tried - 1, 1)[:, :tried]
        best = np.where(np.take_along_axis(free, best, 1), best, scores.argmax(1)[:, None])[~leaves]
        parents, coefficients = np.flatnonzero(~leaves), side_by_side(graph, tape, count)
        if tried > 1 and len(parents):
            trials = self._split(
                batch, np.repeat(parents, tried), best.ravel(), coefficients, points
            )
            relaxed, rows = self.steering(trials), self.rows(trials)
            slope, offset = linear_form(relaxed, replace(rows, alphas=by_columns(rows.alphas)))
            trials["margin"] = relaxed.region.minimum(slope, offset)
            both = trials["margin"].reshape(len(parents), tried, 2)
            # Optimisation wins back most of what one child seems to lose, so the better one counts.
            both = np.minimum(both, 0)
            chosen = np.arange(len(parents)) * tried + (6 * both.max(2) + both.min(2)).argmax(1)
            return pick(trials, (2 * chosen[:, None] + np.arange(2)).ravel()), leaves, corners
        return self._split(batch, parents, best[:, 0], coefficients, points), leaves, corners

    def _split(
        self,
        batch: Frontier,
        parents: np.ndarray,
        operands: np.ndarray,
        coefficients: np.ndarray,
        points: np.ndarray,
    ) -> Frontier:
        """Two children for each: first where the operand is below its split point, then above."""
        parents, operands = np.repeat(parents, 2), np.repeat(operands, 2)
        children, own = pick(batch, parents), np.arange(len(parents), like=parents)
        sign = (1 - 2 * (own % 2)).astype(np.int8)
        (column, alpha, is_relu) = (constant(a, operands)[operands] for a in self._operands)
        point = points[parents, operands]
        children["above"][own[::2], column[::2]] = point[::2]
        children["below"][own[1::2], column[1::2]] = point[1::2]
        a, slope = coefficients[parents, alpha], children["alphas"][own, alpha]
        # A ReLU that was on its lower line starts with the multiplier that keeps the bound.
        multiplier = is_relu * np.maximum(a, 0) * np.where(sign > 0, slope, 1 - slope)
        children["alphas"][own, alpha] = np.where(is_relu, sign < 0, 0.5)
        # A neuron that was split on this side before keeps that term, and its multiplier.
        same = (children["column"] == column[:, None]) & (children["sign"] == sign[:, None])
        same[:, : self.leading] = False
        place = np.where(same.any(1), same.argmax(1), (children["sign"] != 0).sum(1))
        multiplier = multiplier + (children["multiplier"] * same).sum(1)
        scale = np.abs(a) + 0.1 * np.sqrt(np.square(coefficients).mean(1))[parents]
        for key, value in zip(_TERMS, (column, sign, sign * point, multiplier, scale), strict=True):
            children[key] = np.hstack([children[key], np.zeros_like(children[key][:, :1])])
            children[key][own, place] = value
        return children
