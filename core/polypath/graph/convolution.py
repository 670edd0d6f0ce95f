"""Convolution in any number of dimensions, as one small matrix applied to many windows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from polypath.graph.operators import (
    COPY_COST,
    Dense,
    Entries,
    Operator,
    Tile,
    distinct,
    is_everything,
    renumbering,
)
from polypath.graph.tiled import Tiled
from polypath.kernels import breadth, constant

_CACHE = 1 << 16  # numbers gathered at a time
_MIN_COLUMNS = 256  # of one matrix product, below which BLAS is slow
_SMALL_STENCIL = 1 << 20  # indices; a stencil this small is built even if a matrix is smaller
_LEAST_TILE = 1 << 12  # weights in a window; with fewer, Python's time for each tile counts
_MOST_IN_TILES = 1 << 23  # weights, as each window has its own copy of them


@dataclass(frozen=True)
class _Stencil:
    """One direction of a convolution. An index one past the end stands for zero."""

    kernel: np.ndarray  # (channels, taps)
    reads: np.ndarray  # (taps, windows) the input under each tap
    writes: np.ndarray  # (outputs,) window * channels + channel

    @classmethod
    def over(
        cls,
        kernel: np.ndarray,
        strides: Sequence[int],
        inputs: np.ndarray,
        outputs: np.ndarray,
        shape: tuple[int, int],
    ) -> "_Stencil":
        """Arguments as for `Convolution.over`."""
        inputs = np.where(inputs < 0, shape[1], inputs)
        reads = _under_taps(inputs, kernel.shape[:-2], strides, outputs.shape[:-1])
        matrix = kernel.reshape(-1, kernel.shape[-1]).T
        outputs = outputs.reshape(reads.shape[1], -1)
        # Dilation and strides leave taps and channels without weights, and padding unused windows.
        taps, channels = np.any(matrix, axis=0), np.any(matrix, axis=1)
        if not taps.any():
            taps[0] = channels[0] = True
        if not channels.all():
            matrix, outputs = matrix[channels], outputs[:, channels]
        if not taps.all():
            matrix, reads = matrix[:, taps], reads[taps]
        used = (outputs >= 0).any(1)
        if not used.all():
            outputs, reads = outputs[used], reads.compress(used, axis=1)
        outputs = outputs.ravel()
        writes = np.full(shape[0], outputs.size)
        writes[outputs[outputs >= 0]] = np.flatnonzero(outputs >= 0)
        return cls(np.asfortranarray(matrix), reads, writes)

    @property
    def cost(self) -> int:
        per_read = COPY_COST + 3 * len(self.kernel) // 2
        return per_read * self.reads.size + 2 * COPY_COST * len(self.writes)

    @cached_property
    def _order(self) -> np.ndarray:
        """`writes`, for results that are stored channel by channel."""
        channels, windows = len(self.kernel), self.reads.shape[1]
        window, channel = np.divmod(self.writes, channels)
        return np.where(window < windows, channel * windows + window, channels * windows)

    def apply(self, x: np.ndarray) -> np.ndarray:
        (taps, windows), rows = self.reads.shape, len(x)
        kernel, reads, order = (constant(a, x) for a in (self.kernel, self.reads, self._order))
        padded = np.empty((x.shape[1] + 1, rows), x.dtype, like=x)
        padded[:-1], padded[-1] = x.T, 0
        result = np.empty((len(kernel) * windows + 1, rows), np.result_type(x, kernel), like=x)
        result[-1] = 0
        by_channel = result[:-1].reshape(len(kernel), windows * rows)
        step = max(1, _CACHE * breadth(x) // max(1, taps * rows), _MIN_COLUMNS // max(1, rows))
        for start in range(0, windows, step):
            gathered = padded.take(reads[:, start : start + step], 0, mode="clip")
            part = by_channel[:, start * rows : (start + step) * rows]
            np.matmul(kernel, gathered.reshape(taps, part.shape[1]), out=part)
        return result.take(order, 0, mode="clip").T

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of these outputs are computed at all, and their windows and channels."""
        window, channel = np.divmod(self.writes[rows], len(self.kernel))
        real = np.flatnonzero(window < self.reads.shape[1])
        return real, window[real], channel[real]

    def dense(self, inputs: int) -> Dense:
        real, window, channel = self.locate(np.arange(len(self.writes)))
        matrix = np.zeros((len(self.writes), inputs + 1), self.kernel.dtype)
        matrix[real[:, None], self.reads.T[window]] = self.kernel[channel]
        return Dense(matrix[:, :-1])

    def suits_tiles(self, inputs: int) -> bool:
        """Whether so many rows and columns are missing that it pays to cut the kernel down."""
        if self.kernel.size < _LEAST_TILE or not (windows := self.reads.shape[1]):
            return False
        weights = len(self.writes) * np.count_nonzero(self.reads < inputs) // windows
        is_sparse = weights < self.kernel.size * windows * 0.6
        return is_sparse and _LEAST_TILE * windows <= weights <= _MOST_IN_TILES

    def tiles(self, rows: np.ndarray, is_used: np.ndarray, dtype: Any) -> list[Tile]:
        """One for each window that reads anything."""
        is_used = np.append(is_used, False)
        real, window, channel = self.locate(rows)
        order = np.argsort(window, kind="stable")
        rows, channel = rows[real[order]], channel[order]
        windows, starts = np.unique(window[order], return_index=True)
        kernel, tiles = np.ascontiguousarray(self.kernel.T, dtype), []
        for reads, start, stop in zip(
            self.reads.T[windows], starts, [*starts[1:], len(rows)], strict=False
        ):
            if len(taps := is_used.take(reads).nonzero()[0]):
                weights = kernel.take(taps, 0).take(channel[start:stop], 1)
                tiles.append(Tile(rows[start:stop], reads.take(taps).astype(np.intp), weights))
        return tiles

    def restrict(self, rows: np.ndarray, inputs: np.ndarray) -> "_Stencil":
        """`inputs` is a table from `renumbering`."""
        real, window, channel = self.locate(rows)
        used, window = np.unique(window, return_inverse=True)
        writes = np.full(len(rows), len(used) * len(self.kernel))
        writes[real] = window * len(self.kernel) + channel
        return _Stencil(self.kernel, inputs[self.reads[:, used]], writes)


class Convolution(Operator):
    def __init__(self, forward: _Stencil, backward: _Stencil) -> None:
        self._forward, self._backward = forward, backward
        self.shape = (len(forward.writes), len(backward.writes))

    @classmethod
    def over(
        cls,
        kernel: np.ndarray,
        strides: Sequence[int],
        inputs: np.ndarray,
        outputs: np.ndarray,
        shape: tuple[int, int],
    ) -> Operator:
        """A convolution without padding, between two images of indices.

        `kernel` is (*window, in channels, out channels). `inputs` (*image, in channels) and
        `outputs` (*image, out channels) hold each column and row at most once, and -1 elsewhere.
        """
        forward = _Stencil.over(kernel, strides, inputs, outputs, shape)
        # The transpose is again a convolution: it has stride 1, and a set of channels for each
        # offset within a stride.
        rank = len(strides)
        spans = [-(-size // step) for size, step in zip(kernel.shape, strides, strict=False)]
        cells = [size + span - 1 for size, span in zip(outputs.shape, spans, strict=False)]
        backward_reads = np.prod([*cells, *spans, kernel.shape[-1]], dtype=float)
        if backward_reads > max(_SMALL_STENCIL, math.prod(shape)):
            return forward.dense(shape[1])  # the kernel covers most of the image
        flipped = np.flip(_by_offset(kernel, spans, strides, 0), tuple(range(rank)))
        flipped = flipped.reshape(*spans, -1, kernel.shape[-1]).swapaxes(-1, -2)
        margins = [(span - 1, span - 1) for span in spans] + [(0, 0)]
        padded = np.pad(outputs, margins, constant_values=-1)
        targets = _by_offset(inputs, cells, strides, -1).reshape(*cells, -1)
        return cls(forward, _Stencil.over(flipped, [1] * rank, padded, targets, shape[::-1]))

    def _apply(self, x: np.ndarray) -> np.ndarray:
        return self._forward.apply(x)

    @cached_property
    def T(self) -> "Convolution":
        return Convolution(self._backward, self._forward)

    @property
    def cost(self) -> int:
        return (self._forward.cost + self._backward.cost) // 2

    @property
    def fan(self) -> int:
        return max(len(self._forward.reads), len(self._backward.reads))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Convolution":
        both = (self._forward, self._backward)
        return Convolution(*(replace(side, kernel=function(side.kernel)) for side in both))

    def scaled(self, factor: np.ndarray) -> "Convolution | None":
        forward, backward = self._forward, self._backward
        real, _, channel = forward.locate(np.arange(self.shape[0]))
        by_channel = np.zeros(len(forward.kernel))
        by_channel[channel] = factor[real]
        inside = backward.reads < self.shape[0]
        seen = np.append(factor, 0)[backward.reads]
        by_tap = seen[np.arange(len(seen)), inside.argmax(1)] if seen.size else np.zeros(len(seen))
        if (by_channel[channel] != factor[real]).any() or (
            inside & (seen != by_tap[:, None])
        ).any():
            return None
        return Convolution(
            replace(forward, kernel=forward.kernel * by_channel[:, None]),
            replace(backward, kernel=backward.kernel * by_tap),
        )

    def entries(self, rows: np.ndarray) -> Entries:
        real, window, channel = self._forward.locate(rows)
        columns, weights = self._forward.reads.T[window], self._forward.kernel[channel]
        kept = (columns < self.shape[1]) & (weights != 0)
        return np.repeat(real, kept.sum(1)), columns[kept].astype(np.intp), weights[kept]

    def support(self, rows: np.ndarray) -> np.ndarray:
        reads = self._forward.reads
        windows = distinct(self._forward.locate(rows)[1], reads.shape[1])
        if len(windows) < reads.shape[1]:
            reads = reads[:, windows]
        return distinct(reads, self.shape[1])

    def tiles(self, rows: np.ndarray, is_used: np.ndarray, dtype: Any) -> list[Tile]:
        return self._forward.tiles(rows, is_used, dtype)

    def restrict(self, rows: np.ndarray, columns: np.ndarray) -> Operator:
        is_whole = is_everything(rows, self.shape[0]) and is_everything(columns, self.shape[1])
        if is_whole and math.prod(self.shape) > self._forward.cost:
            return self
        forward = self._forward.restrict(rows, renumbering(columns, self.shape[1]))
        if forward.suits_tiles(len(columns)):
            # Walks mostly go backward, and a tile gathers inputs faster than it adds to outputs.
            backward = self._backward.restrict(columns, renumbering(rows, self.shape[0]))
            every, is_used = np.arange(len(columns)), np.ones(len(rows), bool)
            tiles = backward.tiles(every, is_used, backward.kernel.dtype)
            return Tiled(tiles, (len(columns), len(rows))).T
        if len(rows) * len(columns) > forward.cost:
            backward = self._backward.restrict(columns, renumbering(rows, self.shape[0]))
            return Convolution(forward, backward)
        return forward.dense(len(columns))


def _under_taps(
    image: np.ndarray, window: Sequence[int], strides: Sequence[int], counts: Sequence[int]
) -> np.ndarray:
    """(taps, windows) from an image (*axes, channels), with `counts` windows along its axes."""
    rank = len(window)
    # With the channels outermost, the one large copy below moves whole rows of the image.
    planes = np.ascontiguousarray(np.moveaxis(image, -1, 0), np.int32)
    view = sliding_window_view(planes, tuple(window), tuple(range(1, rank + 1)))
    starts = [slice(0, count * step, step) for count, step in zip(counts, strides, strict=True)]
    view = view[(slice(None), *starts)]  # (channels, *counts, *window)
    view = np.moveaxis(view, range(-rank, 0), range(rank))  # (*window, channels, *counts)
    return view.copy().reshape(math.prod(view.shape[: rank + 1]), -1)


def _by_offset(
    array: np.ndarray, cells: Sequence[int], strides: Sequence[int], fill: int
) -> np.ndarray:
    """Cut the leading axes into cells of one stride: (*cells, *strides, *other axes)."""
    rank, rest = len(cells), array.shape[len(cells) :]
    sizes = [count * step for count, step in zip(cells, strides, strict=True)]
    fitted = np.full((*sizes, *rest), fill, array.dtype)
    common = tuple(slice(min(pair)) for pair in zip(sizes, array.shape, strict=False))
    fitted[common] = array[common]
    split = fitted.reshape(*np.column_stack([cells, strides]).ravel(), *rest)
    return np.moveaxis(split, range(1, 2 * rank, 2), range(rank, 2 * rank))
