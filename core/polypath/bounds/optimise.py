"""Optimising the alphas of a back-substitution, and the multipliers of its constraints.

Gradients need no autodiff. After the backward walk, take the corner that minimises the form and run
the relaxed network forward from there; each derivative can be read off the values on the way.
"""

from dataclasses import dataclass, replace

import numpy as np

from polypath.bounds.lagrangian import Lagrangian, Tape, guide_form, side_by_side, width
from polypath.bounds.relaxed import Steering
from polypath.graph import Activation, Linear
from polypath.graph.activations.function import row_dot
from polypath.kernels import by_columns, take_rows
from polypath.machine.budget import Budget

_MOMENTUM = 0.6  # lower than is usual, as there are only a few steps
_OVERSHOOT = 1.5  # a step may promise so many times what is still missing
_WORTH_DROPPING = 0.75  # finished rows are dropped once the others are less than this share


@dataclass(frozen=True)
class Schedule:
    steps: int = 20
    alpha_rate: float = 0.3
    multiplier_rate: float = 0.2
    decay: float = 0.9  # of both rates, at each step


class _Adam:
    """Steps that are scaled by the sizes of all gradients so far."""

    def __init__(self, like: np.ndarray) -> None:
        self.mean, self.square = np.zeros_like(like), np.full_like(like, 1e-30)

    def keep(self, rows: np.ndarray) -> None:
        self.mean, self.square = take_rows(self.mean, rows), take_rows(self.square, rows)

    def direction(self, gradient: np.ndarray, step: int, rate: float) -> np.ndarray:
        """Uses up `gradient`."""
        self.mean *= _MOMENTUM
        self.mean += gradient
        gradient *= gradient
        self.square += gradient
        np.sqrt(self.square, out=gradient)
        np.divide(self.mean, gradient, out=gradient)
        gradient *= rate * (1 - _MOMENTUM) / (1 - _MOMENTUM**step) * step**0.5
        return gradient


def optimise(
    steering: Steering,
    start: Lagrangian,
    schedule: Schedule,
    enough: float | np.ndarray,
    budget: Budget,
) -> tuple[Lagrangian, np.ndarray]:
    """The best alphas and multipliers found, with a guess at the bounds that they will prove.

    A row is left alone once its guess is above `enough`.
    """
    ascent = _Ascent(steering, start, enough)
    best = _Best(replace(start.map(ascent.place), alphas=ascent.rows.alphas))
    for step in range(1, schedule.steps + 2):
        value = ascent.evaluate()
        best.consider(ascent.rows, ascent.active, value)
        going = np.flatnonzero(best.values[ascent.active] <= ascent.enough)
        if step > schedule.steps or not len(going) or budget.expired():
            break
        ascent.move(step, schedule, value)
        if len(going) < _WORTH_DROPPING * len(ascent.active):
            ascent.keep(going)
    return best.rows, best.values


class _Best:
    """For each row, the best alphas and multipliers so far. An ascent is not monotone."""

    def __init__(self, start: Lagrangian) -> None:
        multiplier = start.multiplier.astype(np.float32)
        self.rows = replace(start, alphas=start.alphas.copy("F"), multiplier=multiplier)
        self.values = np.full(len(start), -np.inf, np.float32, like=start.alphas)

    def consider(self, rows: Lagrangian, active: np.ndarray, value: np.ndarray) -> None:
        is_better = value > self.values[active]
        gained = np.flatnonzero(is_better)
        places = active[gained]
        self.values[places], self.rows.multiplier[places] = value[gained], rows.multiplier[gained]
        if len(active) == len(self.values):
            np.copyto(self.rows.alphas, rows.alphas, where=is_better[:, None])
        else:
            self.rows.alphas[places] = rows.alphas[gained]


class _Ascent:
    """Projected gradient ascent on the rows that are still `active`."""

    def __init__(self, steering: Steering, start: Lagrangian, enough: float | np.ndarray) -> None:
        graph, lines = steering.graph, steering.relaxations
        regions = max((len(relaxation.least) for relaxation in lines.values()), default=1)
        self.least = by_columns(
            side_by_side(graph, {i: r.least for i, r in lines.items()}, regions)
        )
        self.most = by_columns(side_by_side(graph, {i: r.most for i, r in lines.items()}, regions))
        alphas = by_columns(np.clip(start.alphas.astype(np.float32), self.least, self.most))
        self.place = lambda array: np.asarray(array, like=alphas)  # on the device, if that is used
        start = start.map(self.place)
        limit, multiplier = start.limit.astype(np.float32), start.multiplier.astype(np.float32)
        self.steering, self.shares_region = steering, regions == 1
        self.rows = replace(start, limit=limit, alphas=alphas, multiplier=multiplier)
        self.active = np.arange(len(start), like=alphas)
        self.enough = np.zeros(len(start), np.float32, like=alphas) + enough
        self.by_alpha, self.by_multiplier = _Adam(alphas), _Adam(multiplier)

    def evaluate(self) -> np.ndarray:
        """(active,) the minimum of each row's form."""
        self.tape: Tape = {}
        coefficients, constant = guide_form(self.steering, self.rows, self.tape)
        self.corner = self.steering.region.corner(coefficients)
        return constant + row_dot(coefficients, self.corner)

    def move(self, step: int, schedule: Schedule, value: np.ndarray) -> None:
        rows, fade = self.rows, schedule.decay ** (step - 1)
        z, gradient = _relaxed_values(self.steering, rows, self.tape, self.corner)
        move = self.by_alpha.direction(gradient.copy("F"), step, schedule.alpha_rate * fade)
        move += rows.alphas
        np.minimum(np.maximum(move, self.least, out=move), self.most, out=move)
        move -= rows.alphas
        gain, change = row_dot(gradient, move), np.zeros_like(rows.multiplier)
        if rows.column.shape[1] > 1:
            gradient = rows.sign * np.take_along_axis(z, rows.column, 1) - rows.limit
            gradient[:, : rows.leading] -= value[:, None]
            change = self._multiplier_change(gradient, step, schedule.multiplier_rate * fade)
            gain += row_dot(gradient, change)
        # Close to `enough`, a step that promises far more than is missing would only overshoot.
        missing = np.abs(self.enough - value)
        damping = np.fmin(1, _OVERSHOOT * missing / np.abs(gain)).astype(np.float32)[:, None]
        move *= damping
        rows.alphas[...] += move
        multiplier = rows.multiplier + damping * change
        multiplier /= np.maximum(multiplier[:, : rows.leading].sum(1, keepdims=True), 1e-6)
        self.rows = replace(rows, multiplier=multiplier)

    def _multiplier_change(self, gradient: np.ndarray, step: int, rate: float) -> np.ndarray:
        """In proportion to each one's size, and never to below zero."""
        rows = self.rows
        change = self.by_multiplier.direction(gradient.copy(), step, rate)
        change[:, : rows.leading] *= rows.leading > 1  # a single objective keeps the weight 1
        return np.maximum(change * (rows.scale + rows.multiplier / 2), -rows.multiplier)

    def keep(self, going: np.ndarray) -> None:
        self.active, self.enough = self.active[going], self.enough[going]
        self.rows = replace(self.rows[going], alphas=take_rows(self.rows.alphas, going))
        self.by_alpha.keep(going)
        self.by_multiplier.keep(going)
        self.steering = self.steering.take(going)
        if not self.shares_region:
            self.least, self.most = take_rows(self.least, going), take_rows(self.most, going)


def _relaxed_values(
    steering: Steering, rows: Lagrangian, tape: Tape, point: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run the relaxed network: the bounded nodes side by side, and the derivatives by alpha."""
    graph, values, last = steering.graph, [point], rows.last_column
    z = np.zeros((len(rows), width(graph)), steering.dtype, order="F", like=point)
    derivatives = np.zeros_like(rows.alphas)
    for index, node in enumerate(graph.nodes[1:], 1):
        if isinstance(node, Linear):
            values.append(node.combine(values))
            values[-1] += node.bias
            if part := graph.columns.get(index):
                z[:, part] = values[-1]
                if part.stop > last:
                    break
        elif isinstance(node, Activation):
            part, relaxation = graph.alphas[index], steering.relaxations[index]
            a = tape[index] if index in tape else np.zeros_like(derivatives[:, part])
            value, derivatives[:, part] = relaxation.forward(
                a, rows.alphas[:, part], values[node.source]
            )
            values.append(value)
    return z, derivatives
