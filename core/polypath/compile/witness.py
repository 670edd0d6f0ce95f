"""Turning a proposed point into a counterexample, by replay in onnxruntime."""

from collections.abc import Sequence

import numpy as np

from polypath import rounding
from polypath.compile.binding import Binding
from polypath.compile.inputs import Inputs
from polypath.engine.result import Variable
from polypath.model.runtime import Runtime
from polypath_specs import Declaration, Disjuncts, Query, is_witness, passes_checker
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

    def passes_checker(self, disjunct: int, point: np.ndarray, fit: str) -> bool:
        values = self.run(self.feeds(disjunct, point, fit))
        return passes_checker(
            self.query, [values[declaration] for declaration in self.query.declarations]
        )

    def dtype_of(self, variable: int) -> np.dtype | None:
        """In its model. That of a hidden tensor is not known."""
        declaration = self.query.declaration_of(variable)
        for binding in self.bindings:
            outputs = zip(binding.network.declared("output"), binding.model.outputs, strict=True)
            if port := dict([*binding.input_ports, *outputs]).get(declaration):
                return port.dtype
        return None

    def __call__(self, disjunct: int, point: np.ndarray) -> tuple[Variable, ...] | None:
        """The assignment, if the query as written holds at or right beside the point."""
        order, tried = self.query.declarations, None
        for fit in ("inside", "strictly", "nearest"):
            feeds = self.feeds(disjunct, point, fit)
            content = [value.tobytes() for value in feeds.values()]
            if content == tried:
                continue
            tried = content
            values = self.run(feeds)
            if is_witness(self.query, [values[declaration] for declaration in order]):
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
        batch = self._fitted(np.array([disjunct]), point[None], fit)
        return {declaration: value[0, ...] for declaration, value in batch.items()}

    def values(self, which: np.ndarray, points: np.ndarray, fit: str) -> np.ndarray:
        """(count, variables) at a point for each of these disjuncts."""
        batch = self._fitted(which, points, fit)
        runs = (self.run({d: v[k, ...] for d, v in batch.items()}) for k in range(len(points)))
        return np.array([flatten(run, self.query.declarations) for run in runs])

    def _fitted(self, which: np.ndarray, points: np.ndarray, fit: str) -> Values:
        """Each input (count, *shape) in its type, and inside its box."""
        boxes = self.disjuncts.box[which]
        full = self.inputs.restore(np.nan_to_num(points.astype(float)))
        ends = np.array([full, self.disjuncts.lower[boxes], self.disjuncts.upper[boxes]])
        feeds, start = {}, 0
        for binding in self.bindings:
            for (declaration, port), shape in zip(binding.input_ports, binding.shapes, strict=True):
                value, lower, upper = ends[..., start : start + declaration.size]
                start += declaration.size
                fitted = _inside(value, lower, upper, port.dtype, fit)
                feeds[declaration] = fitted.reshape(len(points), *shape)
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
