"""What a verification found."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np

Verdict = Literal["sat", "unsat", "unknown", "timed-out"]


@dataclass(frozen=True)
class Variable:
    """A tensor of the query, with its value in a counterexample."""

    name: str
    element_type: str
    value: np.ndarray

    def numbers(self) -> list[str]:
        """Row-major, each with the digits to read back as the same number in any precision."""
        values = self.value.ravel()
        if values.dtype.kind != "f":
            return [str(int(value)) for value in values]
        return [np.format_float_positional(value, trim="0") for value in values.astype(float)]


@dataclass(frozen=True)
class StageReport:
    name: str
    seconds: float
    open_disjuncts: int | None  # after the stage; None if it was killed before it could tell
    note: str = ""
    failure: str = ""  # in one line, if the stage raised an exception
    traceback: str = ""


@dataclass(frozen=True)
class NearestMiss:
    """The point that came closest to being a counterexample."""

    disjunct: int
    violation: float  # by how much it misses the disjunct's worst condition
    inputs: tuple[Variable, ...]


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    witness: tuple[Variable, ...] = ()  # after `sat`: every declared tensor, in order
    decided_by: str | None = None  # the stage that finished the job
    rests_on: tuple[str, ...] = ()  # after `unsat`: what is trusted beyond checked bounds
    reason: str = ""  # why there is no answer and what to try, or a warning
    stages: tuple[StageReport, ...] = ()
    seconds: float = 0.0
    query_version: str = ""
    arithmetic: str = ""  # after `unsat`: "real", or the float types whose rounding is covered
    # Without an answer, how far the work got. For each open disjunct, by its number, a proved lower
    # bound on its violation; a positive one would refute it.
    open_bounds: dict[int, float] = field(default_factory=dict)
    share_proved: float = 0.0  # of the disjuncts' regions
    nearest_miss: NearestMiss | None = None
    conditions: dict[int, str] = field(default_factory=dict)  # what the worst of them ask, as text

    def __bool__(self) -> bool:
        """`assert verify(...)` would pass on any verdict."""
        raise TypeError('a Result is neither true nor false; test result.verdict == "unsat"')

    def assignment(self) -> str:
        """The witness as the VNN-LIB standard prints it."""
        lines = []
        for variable in self.witness:
            shape = ",".join(map(str, variable.value.shape))
            lines += [f"{variable.name} {variable.element_type} [{shape}]", *variable.numbers()]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        """JSON has no infinity, so a bound that says nothing is null."""
        plain = asdict(replace(self, witness=(), open_bounds={}, nearest_miss=None))
        bounds = {str(k): v if math.isfinite(v) else None for k, v in self.open_bounds.items()}
        plain |= {"witness": _by_name(self.witness) or None, "open_bounds": bounds}
        if miss := self.nearest_miss:
            plain["nearest_miss"] = vars(miss) | {"inputs": _by_name(miss.inputs)}
        return plain


def _by_name(variables: tuple[Variable, ...]) -> dict[str, Any]:
    return {variable.name: variable.value.tolist() for variable in variables}
