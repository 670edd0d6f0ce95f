"""Optimising the alphas of a back-substitution, and the multipliers of its constraints.

Gradients need no autodiff. After the backward walk, take the corner that minimises the form and run
the relaxed network forward from there; each derivative can be read off the values on the way.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np

from polypath import rounding
from polypath.bounds.backward import Walk, substitute
from polypath.bounds.relaxed import Relaxed
from polypath.graph import Activation, Graph, Linear
from polypath.graph.activations.function import Path, row_dot
from polypath.kernels import by_columns, take_rows
from polypath.machine.budget import Budget

_OVERSHOOT = 1.5


@dataclass(frozen=True)
class Lagrangian:
    """Each row is the function sum over k of multiplier[k] * (sign[k] * z[column[k]] - limit[k]).

    z is the bounded nodes side by side (`Graph.columns`). The first `leading` terms are the
    objective, with multipliers that add up to 1. The others are constraints: terms that are known
    not to be positive. Together with the alphas this is the whole certificate of a bound.
    """

    column: np.ndarray  # (rows, terms)
    sign: np.ndarray  # (rows, terms) 1 or -1, and 0 for padding
    limit: np.ndarray  # (rows, terms)
    multiplier: np.ndarray  # (rows, terms) not negative
    scale: np.ndarray  # (rows, terms) how large a multiplier is likely to get
    alphas: np.ndarray  # (rows, activations side by side)
    leading: int = field(default=1, kw_only=True)

    def __len__(self) -> int:
        return len(self.column)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return self.map(lambda array: array[rows])

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        arrays = (function(getattr(self, own.name)) for own in fields(self)[:-1])
        return type(self)(*arrays, leading=self.leading)


def side_by_side(graph: Graph, parts: dict[int, np.ndarray], rows: int = 1) -> np.ndarray:
    """Arrays for each activation, laid out as alphas are."""
    blocks = [
        np.broadcast_to(parts[i], (rows, graph.nodes[i].size)) for i in graph.alphas if i in parts
    ]
    return np.concatenate([np.zeros((rows, 0), np.float32), *blocks], 1)


def start_alphas(relaxed: Relaxed, rows: int, path: Path = "area") -> np.ndarray:
    alphas = {index: relaxation.alpha(path) for index, relaxation in relaxed.relaxations.items()}
    return side_by_side(relaxed.graph, alphas, rows)


def objectives(column: np.ndarray, sign: np.ndarray, alphas: np.ndarray) -> Lagrangian:
    """Rows that each bound one neuron, with a sign, under no constraint."""
    ones = np.ones((len(column), 1), np.float32)
    return Lagrangian(column[:, None], sign[:, None], np.zeros(ones.shape), ones, ones, alphas)


def conjunction(
    relaxed: Relaxed, form: np.ndarray, limit: np.ndarray, lower: np.ndarray
) -> Lagrangian:
    """For disjuncts with these rows (disjuncts, rows), a mixture that is positive where they fail.

    Rows can be impossible together although each is possible. The mixture starts on the row whose
    known lower bound comes closest to its limit.
    """
    count, rows = form.shape
    best = np.nan_to_num(lower - limit, nan=-np.inf).argmax(1)[:, None]
    padding = np.isinf(limit)
    best = np.where(np.take_along_axis(padding, best, 1), padding.argmin(1)[:, None], best)
    form, limit = (np.where(padding, np.take_along_axis(a, best, 1), a) for a in (form, limit))
    return Lagrangian(
        form + relaxed.graph.columns[relaxed.graph.output].start,
        np.ones((count, rows), np.int8),
        limit,
        (np.arange(rows) == best).astype(np.float32),
        np.full((count, rows), 0.5, np.float32),
        start_alphas(relaxed, count),
        leading=rows,
    )


def _width(layout: dict[int, slice]) -> int:
    return max((part.stop for part in layout.values()), default=0)


def walk(relaxed: Relaxed, rows: Lagrangian, tape: dict[int, np.ndarray] | None = None) -> Walk:
    """The backward walk of each row. There is one region a row, or one for all."""
    graph, count = relaxed.graph, len(rows)
    multiplier = rows.multiplier.astype(relaxed.dtype)
    alphas = {index: rows.alphas[:, part] for index, part in graph.alphas.items()}
    if relaxed.slack is not None:  # what steering produced is not trusted to be in range
        multiplier = np.where(rows.sign == 0, 0, np.maximum(multiplier, 0))
        for index, relaxation in relaxed.relaxations.items():
            alphas[index] = np.fmin(np.fmax(alphas[index], relaxation.least), relaxation.most)
    seeds = np.zeros(_width(graph.columns) * count, relaxed.dtype, like=rows.alphas)
    places = rows.column * count + np.arange(count, like=rows.alphas)[:, None]
    np.add.at(seeds, places, multiplier * rows.sign)
    seeds = by_columns(seeds.reshape(-1, count).T)
    last = (rows.column * (rows.sign != 0)).max()
    pending = {node: seeds[:, part] for node, part in graph.columns.items() if part.start <= last}
    coefficients, constant, error = substitute(relaxed, pending, alphas, tape)
    if relaxed.slack is not None:
        sizes = np.concatenate([relaxed.magnitudes[node] for node in graph.bounded])[rows.column]
        total = np.where(rows.sign == 0, 0, multiplier * (sizes + np.abs(rows.limit))).sum(1)
        error = (
            error + rounding.gamma(rows.column.shape[1] + len(graph.nodes), relaxed.dtype) * total
        )
    return Walk(coefficients, constant - (multiplier * rows.limit).sum(1), error)


def linear_form(
    relaxed: Relaxed, rows: Lagrangian, tape: dict[int, np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients and constants of forms below the rows."""
    return walk(relaxed, rows, tape).at_input(relaxed, (len(rows),))


def lower_bounds(relaxed: Relaxed, rows: Lagrangian) -> np.ndarray:
    return relaxed.region.minimum(*linear_form(relaxed, rows))


def relaxed_values(
    relaxed: Relaxed, rows: Lagrangian, tape: dict[int, np.ndarray], point: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run the relaxed network: the bounded nodes side by side, and the derivatives by the alphas."""
    graph, values = relaxed.graph, [point]
    z = np.zeros((len(rows), _width(graph.columns)), relaxed.dtype, order="F", like=point)
    derivatives = np.zeros_like(rows.alphas)
    last = (rows.column * (rows.sign != 0)).max()
    for index, node in enumerate(graph.nodes[1:], 1):
        if isinstance(node, Linear):
            values.append(node.combine(values))
            values[-1] += node.bias
            if part := graph.columns.get(index):
                z[:, part] = values[-1]
                if part.stop > last:
                    break
        elif isinstance(node, Activation):
            part, source = graph.alphas[index], values[node.source]
            a = tape[index] if index in tape else np.zeros_like(derivatives[:, part])
            value, derivatives[:, part] = relaxed.relaxations[index].forward(
                a, rows.alphas[:, part], source
            )
            values.append(value)
    return z, derivatives


@dataclass(frozen=True)
class Schedule:
    steps: int = 20
    alpha_rate: float = 0.3
    multiplier_rate: float = 0.2
    decay: float = 0.9  # of both rates, at each step


class _Adam:
    def __init__(self, like: np.ndarray) -> None:
        self.mean, self.square = np.zeros_like(like), np.full_like(like, 1e-30)

    def keep(self, rows: np.ndarray) -> None:
        self.mean, self.square = take_rows(self.mean, rows), take_rows(self.square, rows)

    def direction(self, gradient: np.ndarray, step: int, rate: float) -> np.ndarray:
        """Uses up `gradient`."""
        momentum = 0.6
        self.mean *= momentum
        self.mean += gradient
        gradient *= gradient
        self.square += gradient
        np.sqrt(self.square, out=gradient)
        np.divide(self.mean, gradient, out=gradient)
        gradient *= rate * (1 - momentum) / (1 - momentum**step) * step**0.5
        return gradient


def optimise(
    relaxed: Relaxed,
    start: Lagrangian,
    schedule: Schedule,
    enough: float | np.ndarray,
    budget: Budget,
) -> tuple[Lagrangian, np.ndarray]:
    """The best alphas and multipliers found, with their estimated bounds.

    `relaxed` is unchecked. A row is left alone once its bound is above `enough`.
    """
    graph, count, lead = relaxed.graph, len(start), start.leading
    regions = max((len(part.least) for part in relaxed.relaxations.values()), default=1)
    ranges = [{i: r.least for i, r in relaxed.relaxations.items()}]
    ranges += [{i: r.most for i, r in relaxed.relaxations.items()}]
    least, most = (by_columns(side_by_side(graph, ends, regions)) for ends in ranges)
    alphas = by_columns(np.clip(start.alphas.astype(np.float32), least, most))
    start = start.map(lambda array: np.asarray(array, like=alphas))
    limit, multiplier = start.limit.astype(np.float32), start.multiplier.astype(np.float32)
    rows = replace(start, limit=limit, alphas=alphas, multiplier=multiplier)
    best = replace(start, alphas=alphas.copy("F"), multiplier=rows.multiplier.copy())
    bounds = np.full(count, -np.inf, np.float32, like=alphas)
    enough, active = np.zeros_like(bounds) + enough, np.arange(count, like=alphas)
    by_alpha, by_multiplier = _Adam(alphas), _Adam(rows.multiplier)
    for step in range(1, schedule.steps + 2):
        tape: dict[int, np.ndarray] = {}
        coefficients, constant = linear_form(relaxed, rows, tape)
        corner = relaxed.region.corner(coefficients)
        value = constant + row_dot(coefficients, corner)
        better = value > bounds[active]
        gained = np.flatnonzero(better)
        own = active[gained]
        bounds[own], best.multiplier[own] = value[gained], rows.multiplier[gained]
        if len(active) == count:
            np.copyto(best.alphas, rows.alphas, where=better[:, None])
        else:
            best.alphas[own] = rows.alphas[gained]
        going = np.flatnonzero(bounds[active] <= enough[active])
        if step > schedule.steps or not len(going) or budget.expired():
            break
        z, gradient = relaxed_values(relaxed, rows, tape, corner)
        fade = schedule.decay ** (step - 1)
        move = by_alpha.direction(gradient.copy("F"), step, schedule.alpha_rate * fade)
        move += rows.alphas
        np.minimum(np.maximum(move, least, out=move), most, out=move)
        move -= rows.alphas
        gain, change = row_dot(gradient, move), np.zeros_like(rows.multiplier)
        if rows.column.shape[1] > 1:
            gradient = rows.sign * np.take_along_axis(z, rows.column, 1) - rows.limit
            gradient[:, :lead] -= value[:, None]
            change = by_multiplier.direction(gradient.copy(), step, schedule.multiplier_rate * fade)
            change[:, :lead] *= lead > 1
            change = np.maximum(change * (rows.scale + rows.multiplier / 2), -rows.multiplier)
            gain += row_dot(gradient, change)
        # Close to `enough`, a step that promises far more than is missing would only overshoot.
        missing = np.abs(enough[active] - value)
        damping = np.fmin(1, _OVERSHOOT * missing / np.abs(gain)).astype(np.float32)[:, None]
        move *= damping
        rows.alphas[...] += move
        multiplier = rows.multiplier + damping * change
        multiplier /= np.maximum(multiplier[:, :lead].sum(1, keepdims=True), 1e-6)
        rows = replace(rows, multiplier=multiplier)
        if len(going) < 0.75 * len(active):
            active, rows = active[going], replace(rows[going], alphas=take_rows(rows.alphas, going))
            by_alpha.keep(going)
            by_multiplier.keep(going)
            relaxed = relaxed.take(going)
            if regions > 1:
                least, most = take_rows(least, going), take_rows(most, going)
    return best, bounds
