"""Clipping hidden bounds by what a sub-problem's own bound says about its counterexamples.

That bound comes from a linear form c, splits included, which no counterexample makes positive.
When the bound is nearly good enough, this leaves one corner of the box, where many neurons are
stable: if w lies below a neuron, then so does w + m * c there, for any multiplier m >= 0.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polypath import rounding
from polypath.bounds import BOTH_SIGNS, Box, Interval, Relaxed, path_alphas, substitute_neurons
from polypath.kernels import breadth, on_device
from polypath.task import Budget

_WORTH_TRYING = 0.1  # the share of a neuron's range that clipping is expected to take away
_CACHE = 1 << 16  # numbers worked on at a time
_MAX_WEIGHTS = 1 << 24  # of all forms together: 128 MB, with their reach


@dataclass(frozen=True)
class _Block:
    """Forms below some neighbouring neurons, then below their negations, on the inputs read."""

    columns: np.ndarray  # (neurons,)
    has_phases: bool
    inputs: np.ndarray
    weights: np.ndarray  # (2 * neurons, inputs)
    constant: np.ndarray  # (2 * neurons,)
    norms: np.ndarray  # (2 * neurons,)
    reach: np.ndarray  # (inputs, 2 * neurons) near 1 where a weight is not negligible

    @classmethod
    def merged(cls, blocks: list["_Block"], put: Callable[[np.ndarray], np.ndarray]) -> "_Block":
        """As one block on a device, which pays for each call and hardly for the zeros."""
        inputs = np.unique(np.concatenate([block.inputs for block in blocks]))

        def widened(block: _Block, rows: np.ndarray) -> np.ndarray:
            wide = np.zeros((len(rows), len(inputs)), rows.dtype)
            wide[:, np.searchsorted(inputs, block.inputs)] = rows
            return wide

        def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
            below, above = zip(*(np.split(part, 2) for part in parts), strict=True)
            return put(np.concatenate(below + above))

        return cls(
            put(np.concatenate([block.columns for block in blocks])),
            blocks[0].has_phases,
            put(inputs),
            joined(widened(block, block.weights) for block in blocks),
            joined(block.constant for block in blocks),
            joined(block.norms for block in blocks),
            joined(widened(block, block.reach.T) for block in blocks).T,
        )


class Clipper:
    def __init__(self, relaxed: Relaxed, budget: Budget) -> None:
        self.region, self.put, graph, chunks = relaxed.region, budget.put, relaxed.graph, []
        for node in reversed(graph.functions):  # the last layers gain most
            neurons, places = np.flatnonzero(relaxed.unstable(node)[0]), graph.linear(node).places
            if places is not None:
                neurons = neurons[np.argsort(places[neurons], kind="stable")]
            step = 128 if places is None else 32
            chunks += [(node, neurons[i : i + step]) for i in range(0, len(neurons), step)]
        affordable = np.cumsum([2 * len(part) * graph.inputs for _, part in chunks]) <= _MAX_WEIGHTS
        self.blocks = budget.map(
            lambda chunk: _block(relaxed, *chunk, budget), chunks[: affordable.sum()]
        )

    @cached_property
    def _merged(self) -> list[_Block]:
        runs = [
            list(run) for _, run in itertools.groupby(self.blocks, lambda block: block.has_phases)
        ]
        return [
            _Block.merged(run[k : k + 16], self.put) for run in runs for k in range(0, len(run), 16)
        ]

    def clip(self, neurons: Interval, slope: np.ndarray, offset: np.ndarray) -> Interval:
        """Given for each sub-problem a form (batch, inputs) that cannot be positive."""
        slope, offset = _unit(self.region, slope, offset)
        sizes = np.abs(slope)
        total, lows = sizes.sum(1), np.stack([neurons.lower, -neurons.upper], 1)
        gap = np.maximum(total - offset, 0)  # how far the form can rise from its minimum
        for block in self._merged if on_device(slope) else self.blocks:
            known = lows[:, :, block.columns]
            read = sizes.take(block.inputs, 1)
            mass = read @ block.reach + 1e-30
            share = 1 - gap[:, None] / mass
            useful = share > _WORTH_TRYING
            if block.has_phases:
                useful &= np.tile((known < 0).all(1), 2)
            owner, form = np.nonzero(useful)
            # The best multiplier, if the weights of w and c were unrelated and normal.
            share = np.minimum(share[useful], 0.999)
            multiplier = share / np.sqrt(1 - share**2) * block.norms[form] / mass[useful]
            spread = _spread(block.weights, form, slope.take(block.inputs, 1), owner, multiplier)
            rest = (offset - total + read.sum(1))[owner]  # c's minimum over the other inputs
            size = (block.norms + np.abs(block.constant))[form] + multiplier * (
                3 * total + np.abs(offset)
            )[owner]
            least = rounding.down(
                block.constant[form] + multiplier * rest - spread, size, slope.shape[1] + 4
            )
            side, neuron = form // len(block.columns), form % len(block.columns)
            lows[owner, side, block.columns[neuron]] = np.fmax(known[owner, side, neuron], least)
        return Interval(lows[:, 0], -lows[:, 1])


def _spread(
    w: np.ndarray, form: np.ndarray, c: np.ndarray, owner: np.ndarray, m: np.ndarray
) -> np.ndarray:
    """For each pair, the sum of |w[form] + m * c[owner]|."""
    result, ones = np.empty_like(m), np.ones(w.shape[1], np.float32, like=c)
    step = max(1, _CACHE * breadth(c) // max(1, w.shape[1]))
    for start in range(0, len(m), step):
        part = slice(start, start + step)
        mixed = c.take(owner[part], 0)
        mixed *= m[part, None]
        mixed += w.take(form[part], 0)
        result[part] = np.abs(mixed, out=mixed) @ ones
    return result


def _block(relaxed: Relaxed, node: int, neurons: np.ndarray, budget: Budget) -> _Block:
    budget.check()
    walk = substitute_neurons(relaxed, node, neurons, BOTH_SIGNS, path_alphas(relaxed, ["area"]))
    weights, offset = _unit(relaxed.region, *walk.at_input(relaxed, (1, 2, len(neurons))))
    weights = weights.reshape(2 * len(neurons), -1)
    inputs = np.flatnonzero(weights.any(0))
    weights = weights.take(inputs, 1)
    norms = np.abs(weights).sum(1)
    reach = np.minimum(1, 4 * np.abs(weights).T * norms / (np.square(weights).sum(1) + 1e-30))
    columns = relaxed.graph.columns[node].start + neurons
    has_phases = relaxed.graph.stable_above(node) == 0
    return _Block(columns, has_phases, inputs, weights, offset.ravel(), norms, reach)


def _unit(
    region: Box, coefficients: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The forms in float32, over the box moved to [-1, 1], and still below what they were."""
    centre, radius = (part[0] for part in region.ball)
    sizes = np.abs(coefficients)
    lost = rounding.gamma(0, np.float32) * (sizes @ radius) + len(radius) * rounding.underflow(
        np.float32
    )
    size = np.abs(offset) + lost + sizes @ np.abs(centre)
    value = rounding.down(offset + coefficients @ centre - lost, size, len(centre) + 2)
    return (coefficients * radius).astype(np.float32, "C"), rounding.cast_down(value, np.float32)
