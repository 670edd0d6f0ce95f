"""What a measure found on one input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from polypath.data import Picture, StoredInput


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What was measured on one input. What could not be measured is None."""

    model: str
    index: int
    input: str  # its file, or its index again
    label: int | None = None
    is_labelled: bool = False  # otherwise `label` is only the model's own prediction
    label_name: str | None = None
    predicted: int | None = None
    predicted_name: str | None = None
    misclassified: bool = False
    counterexample_class: int | None = None
    counterexample_name: str | None = None
    rests_on: tuple[str, ...] = ()
    note: str = ""
    seconds: float = 0.0
    class_names: Sequence[str] = field(default=(), repr=False, compare=False)  # if known
    stored_input: StoredInput | None = field(default=None, repr=False, compare=False)
    counterexample: np.ndarray | None = field(default=None, repr=False, compare=False)
    picture: Picture | None = field(default=None, repr=False, compare=False)

    @property
    def original(self) -> np.ndarray | None:
        """The input in the model's shape and type. It is made anew each time, to save memory."""
        return self.stored_input.as_array() if self.stored_input else None

    @property
    def is_reached(self) -> bool:
        """If not, the run ended before the model had even classified this input."""
        return self.predicted is not None

    @property
    def bracket(self) -> tuple[float, float]:
        """The size up to which the label is proved to hold, and that of the counterexample."""
        return 0.0, math.inf

    def as_json(self) -> dict[str, Any]:
        """Without the inputs themselves. JSON has no infinity, so that becomes null."""
        return {f.name: _plain(getattr(self, f.name)) for f in fields(self) if f.repr}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return list(map(_plain, value.tolist()))
    return None if isinstance(value, float) and not math.isfinite(value) else value
