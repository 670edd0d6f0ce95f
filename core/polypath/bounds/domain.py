"""The one thing that an abstract domain has to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from polypath.bounds.region import Bounds, Box
from polypath.bounds.relaxed import Relaxed
from polypath.graph import Graph
from polypath.machine.budget import Budget


@dataclass(frozen=True)
class Batch:
    region: Box
    wanted: np.ndarray  # (batch, rows) the outputs whose lower bounds matter
    known: Bounds = field(default_factory=dict)  # these hold already; splits are among them
    budget: Budget = field(default_factory=Budget)


class Forms(NamedTuple):
    """Linear functions of the input that lie below the wanted outputs, exactly."""

    coefficients: np.ndarray  # (forms, rows, batch, inputs)
    constant: np.ndarray  # (forms, rows, batch)

    @classmethod
    def joined(cls, pieces: Sequence["Forms"]) -> "Forms":
        """With the rows of one piece after the other."""
        if len(pieces) == 1:
            return pieces[0]
        return cls(*(np.concatenate(arrays, 1) for arrays in zip(*pieces, strict=True)))


@dataclass(frozen=True)
class Estimate:
    bounds: Bounds  # for `graph.output`, and for any others of `graph.bounded`
    forms: Forms | None = None
    relaxed: Relaxed | None = None  # saves a branching rule from relaxing the graph again


class Domain(Protocol):
    def bound(self, graph: Graph, batch: Batch) -> Estimate:
        """Bounds that hold in exact arithmetic for each region of the batch."""
