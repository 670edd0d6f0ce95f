"""Turning a proposed point into a counterexample, by replay in onnxruntime."""

from collections.abc import Sequence

import numpy as np

from polypath import rounding
from polypath.binding import Binding
from polypath.inputs import Inputs
from polypath.model.runtime import Runtime
from polypath.result import Variable
from polypath_specs import Declaration, Disjuncts, Query, holds
from polypath_specs.normal_form import is_point

Values = dict[Declaration, np.ndarray]


def flatten(values: Values, order: Sequence[Declaration]) -> np.ndarray:
    return np.concatenate([values[declaration].ravel() for declaration in order], dtype=float)


class Replay:
    def __init__(
        self, query: Query, bindings: Sequence[Binding], disjuncts: Disjuncts, inputs: Inputs
    ) -> None:
        """`disjuncts` has its boxes over the query's own inputs."""
        self.query, self.bindings, self.disjuncts, self.inputs = query, bindings, disjuncts, inputs
        self.runtimes = [Runtime(binding.model, binding.tensors) for binding in bindings]

    def __call__(self, disjunct: int, point: np.ndarray) -> tuple[Variable, ...] | None:
        """The assignment, if the query as written holds at or right beside the point."""
        order, tried = self.query.declarations, None
        for fit in ("inside", "strictly", "nearest"):
            feeds = self.feeds(disjunct, point, fit)
            if tried == (tried := [value.tobytes() for value in feeds.values()]):
                continue
            values = self.run(feeds)
            exact = [d.role != "input" and d.element_type == "real" for d in order]
            types = [
                None if real else values[d].dtype for d, real in zip(order, exact, strict=True)
            ]
            if holds(self.query, flatten(values, order), types):
                declared = self.query.version != "1.0"
                return tuple(
                    Variable(
                        d.name, d.element_type if declared else values[d].dtype.name, values[d]
                    )
                    for d in order
                )
        return None

    def feeds(self, disjunct: int, point: np.ndarray, fit: str = "inside") -> Values:
        """A point of the graph's inputs, as the models take it."""
        box = self.disjuncts.box[disjunct]
        full = self.inputs.restore(np.nan_to_num(point.astype(float)))
        ends = np.array([full, self.disjuncts.lower[box], self.disjuncts.upper[box]])
        feeds, start = {}, 0
        for binding in self.bindings:
            for (own, port), shape in zip(binding.input_ports, binding.shapes, strict=True):
                value, lower, upper = ends[:, start : (start := start + own.size)]
                feeds[own] = _inside(value, lower, upper, port.dtype, fit).reshape(shape)
        return feeds

    def run(self, feeds: Values) -> Values:
        values = dict(feeds)
        for binding, runtime in zip(self.bindings, self.runtimes, strict=True):
            results = runtime([feeds[declaration] for declaration in binding.inputs])
            values.update(zip(binding.computed, results, strict=True))
        return values


def _inside(
    point: np.ndarray, lower: np.ndarray, upper: np.ndarray, dtype: np.dtype, fit: str
) -> np.ndarray:
    """The nearest values of that type in the box; where it holds none, the nearest to it."""
    if dtype.kind != "f":
        return np.clip(np.rint(point), np.ceil(lower - 1e-9), np.floor(upper + 1e-9)).astype(dtype)
    least, most = rounding.cast_up(lower, dtype), rounding.cast_down(upper, dtype)
    if fit == "nearest":  # a face counts as inside once it is rounded to the type
        least, most = lower.astype(dtype), upper.astype(dtype)
    if fit == "strictly":  # off the faces, even as they look once rounded to the type
        inner = [end.astype(dtype) for end in (lower, upper)]
        for _ in range(2 if dtype == np.float64 else 1):  # float64 ends were rounded outwards
            inner = [
                np.nextafter(inner[0], np.inf, dtype=dtype),
                np.nextafter(inner[1], -np.inf, dtype=dtype),
            ]
        room = inner[0] <= inner[1]
        least, most = np.where(room, inner[0], least), np.where(room, inner[1], most)
    centre = rounding.centre_radius(lower, upper)[0].astype(dtype)
    thin = (least > most) | is_point(lower, upper)
    largest = np.finfo(dtype).max
    return np.where(thin, centre, np.clip(point.astype(dtype), least, most)).clip(-largest, largest)
