"""Fidelity as a proof: how far two models' outputs can be apart around an input."""

import math
import time
from typing import NamedTuple

import numpy as np

import polypath
from polypath.networks import Classifier

_CLOSE = 1.15  # a bound that is this near to a difference that occurs is good enough


class Difference(NamedTuple):
    found: float  # the largest that was seen to occur
    proved: float  # no output differs by more, anywhere in the region


def difference_query(
    shape: tuple[int, ...], outputs: tuple[int, ...], box: np.ndarray, bound: float
) -> str:
    """VNN-LIB 2.0: two networks on one input of the box (2, size), with outputs too far apart."""

    def decimal(value: float) -> str:
        return np.format_float_positional(value, trim="0")

    def places(sizes: tuple[int, ...]) -> list[str]:
        return [str(list(index)) for index in np.ndindex(sizes)]

    lines = ["(vnnlib-version <2.0>)"]
    for name, x, y in (("plain", "X", "Y"), ("marked", "U", "V")):
        ports = f"(declare-input {x} real {list(shape)}) (declare-output {y} real {list(outputs)})"
        lines.append(f"(declare-network {name} {ports})")
    for i, (low, high) in zip(places(shape), box.T, strict=True):
        lines.append(
            f"(assert (and (>= X{i} {decimal(low)}) (<= X{i} {decimal(high)}) (== X{i} U{i})))"
        )
    apart = [
        f"(> (- {a}{j} {b}{j}) {decimal(bound)})" for j in places(outputs) for a, b in ("YV", "VY")
    ]
    return "\n".join([*lines, f"(assert (or {' '.join(apart)}))"])


def bound_difference(
    plain: Classifier, marked: Classifier, point: np.ndarray, box: np.ndarray, timeout: float
) -> Difference:
    """Bisect between what occurs and what is proved."""
    deadline, models = time.monotonic() + timeout, {"plain": plain.model, "marked": marked.model}
    found = low = float(np.abs(plain.run(point) - marked.run(point)).max())
    proved, outputs = math.inf, plain.output_shape
    while proved > _CLOSE * low + 1e-4 and (left := deadline - time.monotonic()) > 0:
        bound = float(f"{2 * low + 1e-4 if math.isinf(proved) else (low + proved) / 2:.3g}")
        query = polypath.parse_query(difference_query(plain.shape, outputs, box, bound), "fidelity")
        result = polypath.verify(query, models, timeout=left / 3)
        if result.verdict == "unsat":
            proved = bound
        elif result.witness:
            found = max(
                found, float(np.abs(result.witness[1].value - result.witness[3].value).max())
            )
        low = max(found, low if result.verdict == "unsat" else bound)
    return Difference(found, proved)
