"""Inputs and labels as they were given, before any model has a say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from polypath.data.classes import ClassNames


@dataclass(frozen=True)
class Source:
    name: str
    values: np.ndarray  # (inputs, ...), or perhaps one input without that axis
    labels: np.ndarray | None = None  # of all inputs, whatever the limit
    files: Sequence[Path] = ()  # all images; `values` has the first as (height, width, channels)
    folders: Sequence[str] = ()  # the classes that `labels` number
    ids: Mapping[str, list[str]] = field(default_factory=dict)  # a table's columns that name rows
    is_table: bool = False
    classes: ClassNames | None = None  # if the user named them

    def name_of(self, index: int) -> str:
        return str(self.files[index] if self.files else index)
