"""Turning a proposed point into a counterexample, by replay in onnxruntime."""

from collections.abc import Sequence

import numpy as np

from polypath import rounding
from polypath.binding import Binding
from polypath.model.runtime import Runtime
from polypath.result import Variable
from polypath_specs import Disjuncts, Query, holds


class Replay:
    def __init__(
        self,
        query: Query,
        bindings: Sequence[Binding],
        disjuncts: Disjuncts,
        free: np.ndarray,
        pinned: np.ndarray,
    ) -> None:
        """`disjuncts` has its boxes over all the query's inputs, of which the graph takes `free`."""
        self.query, self.bindings, self.disjuncts = query, bindings, disjuncts
        self.free, self.pinned = free, pinned
        self.runtimes = [Runtime(binding.model, binding.tensors) for binding in bindings]

    def name_of(self, graph_input: int) -> str:
        return self.query.name_of(self.query.inputs[self.free[graph_input]])

    def __call__(self, disjunct: int, point: np.ndarray) -> tuple[Variable, ...] | None:
        """The assignment, if the query as written holds at or right beside the point."""
        box = self.disjuncts.box[disjunct]
        lower, upper = self.disjuncts.lower[box], self.disjuncts.upper[box]
        full = self.pinned.copy()
        full[self.free] = np.nan_to_num(point)
        tried = None
        for strictly in (False, True):
            feeds = self._feeds(full, lower, upper, strictly)
            if (key := [x.tobytes() for network in feeds for x in network]) != tried:
                if assignment := self._judge(feeds):
                    return assignment
                tried = key
        return None

    def _feeds(
        self, point: np.ndarray, lower: np.ndarray, upper: np.ndarray, strictly: bool
    ) -> list[list[np.ndarray]]:
        feeds: list[list[np.ndarray]] = []
        start = 0
        for binding in self.bindings:
            feeds.append([])
            for port, shape, declared in zip(
                binding.model.inputs, binding.shapes, binding.inputs, strict=True
            ):
                part = slice(start, start := start + declared.size)
                value = _inside(point[part], lower[part], upper[part], port.dtype, strictly)
                feeds[-1].append(value.reshape(shape))
        return feeds

    def _judge(self, feeds: list[list[np.ndarray]]) -> tuple[Variable, ...] | None:
        values, types = {}, {}
        for binding, runtime, inputs in zip(self.bindings, self.runtimes, feeds, strict=True):
            for declaration, value in zip(binding.inputs, inputs, strict=True):
                values[declaration], types[declaration] = value, value.dtype
            for declaration, value in zip(binding.computed, runtime(inputs), strict=True):
                values[declaration] = value
                types[declaration] = None if declaration.element_type == "real" else value.dtype
        order = self.query.declarations
        flat = np.concatenate([values[declaration].ravel() for declaration in order], dtype=float)
        if not holds(self.query, flat, [types[declaration] for declaration in order]):
            return None
        declared = self.query.version != "1.0"
        return tuple(
            Variable(d.name, d.element_type if declared else values[d].dtype.name, values[d])
            for d in order
        )


def _inside(
    point: np.ndarray, lower: np.ndarray, upper: np.ndarray, dtype: np.dtype, strictly: bool
) -> np.ndarray:
    """The nearest values of that type in the box; where it holds none, the nearest to it."""
    if dtype.kind != "f":
        return np.clip(np.rint(point), np.ceil(lower - 1e-9), np.floor(upper + 1e-9)).astype(dtype)
    least, most = rounding.cast_up(lower, dtype), rounding.cast_down(upper, dtype)
    if strictly:  # off the faces, even as they look once rounded to the type
        inner = [end.astype(dtype) for end in (lower, upper)]
        for _ in range(2 if dtype == np.float64 else 1):  # float64 ends were rounded outwards
            inner = [
                np.nextafter(inner[0], np.inf, dtype=dtype),
                np.nextafter(inner[1], -np.inf, dtype=dtype),
            ]
        room = inner[0] <= inner[1]
        least, most = np.where(room, inner[0], least), np.where(room, inner[1], most)
    centre = rounding.centre_radius(lower, upper)[0].astype(dtype)
    thin = (least > most) | (upper <= np.nextafter(np.nextafter(lower, np.inf), np.inf))
    largest = np.finfo(dtype).max
    return np.where(thin, centre, np.clip(point.astype(dtype), least, most)).clip(-largest, largest)
