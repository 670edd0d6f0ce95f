"""A relaxed graph as linear constraints: the one encoding behind `lp` and `milp`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from polypath import rounding
from polypath.bounds import Ball, Relaxed
from polypath.graph import Activation, Linear


class Solution(NamedTuple):
    bound: float  # on the objective, from below; infinite if the constraints contradict each other
    point: np.ndarray | None = None
    duals: np.ndarray | None = None  # that prove the bound; a MILP solver gives none


@dataclass
class Encoding:
    """least <= matrix @ v <= most, with lower <= v <= upper, for every execution in the region.

    Solvers see the rows as written. The true value of a row may miss its limits by `error`, which
    `minimum` accounts for.
    """

    lower: np.ndarray = field(default_factory=lambda: np.zeros(0))
    upper: np.ndarray = field(default_factory=lambda: np.zeros(0))
    binary: list[int] = field(default_factory=list)
    variables: dict[int, np.ndarray] = field(default_factory=dict)  # by node; -1 stands for zero
    entries: list[tuple[np.ndarray, ...]] = field(default_factory=list)  # rows, variables, weights
    least: np.ndarray = field(default_factory=lambda: np.zeros(0))
    most: np.ndarray = field(default_factory=lambda: np.zeros(0))
    error: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def add_variables(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        start = len(self.lower)
        self.lower, self.upper = np.append(self.lower, lower), np.append(self.upper, upper)
        return np.arange(start, len(self.lower))

    def add_rows(
        self,
        terms: Sequence[tuple[np.ndarray, np.ndarray | float]],
        least: np.ndarray | float = -np.inf,
        most: np.ndarray | float = np.inf,
        error: np.ndarray | float = 0.0,
    ) -> int:
        """Each term has a variable and a weight for each row. Returns the first row's number."""
        start, count = len(self.least), len(terms[0][0])
        for variables, weights in terms:
            self.add_entries(start + np.arange(count), variables, np.broadcast_to(weights, count))
        self.least, self.most, self.error = (
            np.append(old, np.broadcast_to(new, count))
            for old, new in ((self.least, least), (self.most, most), (self.error, error))
        )
        return start

    def add_entries(self, rows: np.ndarray, variables: np.ndarray, weights: np.ndarray) -> None:
        kept = (variables >= 0) & (weights != 0)
        self.entries.append((rows[kept], variables[kept], weights[kept]))

    def matrix(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self.entries = [tuple(map(np.concatenate, zip(*self.entries, strict=True)))]
        rows, variables, weights = self.entries[0]
        return rows, variables, weights

    def add_ball(self, ball: Ball) -> None:
        """Each input spends at least some tangents of |step|^p. That is exact for p = 1."""
        x, centre, whole = self.variables[0], ball.centre[0], ball.radius**ball.norm
        spent = self.add_variables(np.zeros(len(x)), np.full(len(x), whole))
        steps = ball.radius * np.geomspace(1, 0.1 / len(x) ** 0.5, 30 if len(x) <= 32 else 6)
        tangents = [(1.0, 0.0)] if ball.norm == 1 else [(2 * step, step**2) for step in steps]
        for slope, drop in tangents:
            error = rounding.gamma(2) * (slope * np.abs(centre) + drop + whole)
            for tilt in (slope, -slope):
                self.add_rows([(spent, 1.0), (x, -tilt)], -tilt * centre - drop, error=error)
        row = self.add_rows([(spent[:1], 1.0)], most=whole, error=rounding.gamma(0) * whole)
        self.add_entries(np.full(len(x) - 1, row), spent[1:], np.ones(len(x) - 1))

    def add_linear(self, relaxed: Relaxed, index: int) -> None:
        node = relaxed.graph.nodes[index]
        assert isinstance(node, Linear)
        size = relaxed.magnitudes[index][None]
        lower, upper = relaxed.bounds.get(index, (-size, size))
        self.variables[index] = values = self.add_variables(lower[0], upper[0])
        # An error that a solver's tolerance would not cover gets a variable of its own.
        error, noise = relaxed.errors[index], np.full(node.size, -1)
        large = error > 1e-9 * (upper - lower)[0]
        noise[large] = self.add_variables(-error[large], error[large])
        start = self.add_rows([(values, 1.0), (noise, 1.0)], node.bias, node.bias, error * ~large)
        for source, operator in node.terms:
            rows, columns, weights = operator.entries(np.arange(node.size))
            self.add_entries(start + rows, self.variables[source][columns], -weights)

    def add_activation(self, relaxed: Relaxed, index: int, exact: bool) -> None:
        """With `exact`, each unstable ReLU gets a binary variable in place of its chord."""
        node = relaxed.graph.nodes[index]
        assert isinstance(node, Activation)
        z, relaxation = self.variables[node.source], relaxed.relaxations[index]
        lower, upper = (end[0] for end in relaxed.bounds[node.source])
        least, most = (end[0] for end in node.function.image(*relaxed.bounds[node.source]))
        if not node.function.has_phases:
            self.variables[index] = h = self.add_variables(least, most)
            for alpha in (0.0, 0.5, 1.0):
                lines = [part[0] for part in relaxation.lines(relaxation.least + alpha)]
                for slopes, limits in (
                    (lines[0], (lines[1], np.inf)),
                    (lines[2], (-np.inf, lines[3])),
                ):
                    operands = zip(
                        z.reshape(-1, node.size), -slopes.reshape(-1, node.size), strict=True
                    )
                    self.add_rows([(h, 1.0), *operands], *limits)
            return
        open_ = node.function.unstable(lower, upper)
        self.variables[index] = np.where(upper <= 0, -1, z)
        self.variables[index][open_] = h = self.add_variables(least[open_], most[open_])
        z, lower, upper = z[open_], lower[open_], upper[open_]
        self.add_rows([(h, 1.0), (z, -1.0)], least=0.0)
        if exact:
            on = self.add_variables(np.zeros(len(h)), np.ones(len(h)))
            self.binary += on.tolist()
            self.add_rows([(h, 1.0), (on, -upper)], most=0.0)
            self.add_rows([(h, 1.0), (z, -1.0), (on, -lower)], most=-lower)
        else:
            _, _, slope, offset = relaxation.lines(relaxation.least)
            self.add_rows([(h, 1.0), (z, -slope[0, open_])], most=offset[0, open_])

    def extend(self, relaxed: Relaxed, stop: int, exact: bool = False) -> "Encoding":
        """Encode the nodes up to and including `stop`."""
        for index in range(len(self.variables), stop + 1):
            if index == 0:
                self.variables[0] = self.add_variables(
                    relaxed.region.lower[0], relaxed.region.upper[0]
                )
                if isinstance(relaxed.region, Ball):
                    self.add_ball(relaxed.region)
            elif index in relaxed.graph.activations:
                self.add_activation(relaxed, index, exact)
            else:
                self.add_linear(relaxed, index)
        return self

    def add_violation(self, outputs: np.ndarray, limit: np.ndarray) -> int:
        """A variable that is at least each `outputs[k] - limit[k]`, and can be their maximum."""
        outputs, limit = outputs[np.isfinite(limit)], limit[np.isfinite(limit)]
        least = rounding.down(self.lower[outputs] - limit).max(keepdims=True, initial=-1e9)
        most = rounding.up(self.upper[outputs] - limit).max(keepdims=True, initial=-1e9)
        (violation,) = self.add_variables(least, most)
        self.add_rows([(outputs, 1.0), (np.full(len(outputs), violation), -1.0)], most=limit)
        return int(violation)

    def minimum(self, cost: np.ndarray, duals: np.ndarray) -> float:
        """A rigorous lower bound on cost @ v, whatever the duals (Neumaier and Shcherbina).

        cost @ v = duals @ (matrix @ v) + (cost - duals @ matrix) @ v, and each part has a range.
        """
        rows, variables, weights = self.matrix()
        limit = np.where(duals > 0, self.least, self.most)
        duals, limit = np.where(np.isfinite(limit), [duals, limit], 0)
        products, count = duals[rows] * weights, len(self.lower)
        reduced = cost - np.bincount(variables, products, count)
        size = np.maximum(np.abs(self.lower), np.abs(self.upper))
        value = (
            duals @ limit
            - np.abs(duals) @ self.error
            + reduced @ np.where(reduced > 0, self.lower, self.upper)
        )
        total = np.abs(duals) @ (np.abs(limit) + self.error)
        total += (np.abs(cost) + np.bincount(variables, np.abs(products), count) + 1e-290) @ size
        return float(rounding.down(np.asarray(value), total, count + 2 * len(limit)))
