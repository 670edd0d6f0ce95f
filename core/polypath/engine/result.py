"""What a verification found."""

from dataclasses import asdict, dataclass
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
        witness = {variable.name: variable.value.tolist() for variable in self.witness}
        return asdict(self) | {"witness": witness or None}
