"""The one thing that an abstract domain has to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from polypath.bounds.region import Bounds, Box, Interval
from polypath.bounds.relaxed import Relaxed, require_proof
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
    """What a domain has proved."""

    bounds: Bounds  # for `graph.output`, and for any others of `graph.bounded`
    forms: Forms | None = None
    relaxed: Relaxed | None = None  # saves a branching rule from relaxing the graph again

    def __post_init__(self) -> None:
        if self.relaxed is not None:
            require_proof(self.relaxed)


class Domain(Protocol):
    def bound(self, graph: Graph, batch: Batch) -> Estimate:
        """Bounds that hold in exact arithmetic for each region of the batch."""


def checked_bound(domain: Domain, graph: Graph, batch: Batch) -> Estimate:
    """A domain's estimate, met with what was known, after making sure that it is well formed."""
    estimate = domain.bound(graph, batch)
    if graph.output not in estimate.bounds:
        raise ValueError("the domain gave no bounds for the output")
    check_bounds(graph, estimate.bounds, len(batch.region))
    bounds = dict(batch.known)
    for node in estimate.bounds.keys() & graph.columns.keys():
        bounds[node] = Interval(*estimate.bounds[node]).meet(batch.known.get(node))
        if not np.all(bounds[node].lower <= bounds[node].upper):
            raise ValueError(f"the bounds for node {node} contradict those that are known")
    return Estimate(bounds, estimate.forms, estimate.relaxed)


def check_bounds(graph: Graph, bounds: Bounds, regions: int) -> None:
    """Raises ValueError unless each is a range, with a row for each region."""
    for node in bounds.keys() & graph.columns.keys():
        lower, upper = bounds[node]
        if not lower.shape == upper.shape == (regions, graph.nodes[node].size):
            raise ValueError(f"the bounds for node {node} have the shape {lower.shape}")
        if not np.all(lower <= upper):
            raise ValueError(f"the bounds for node {node} are NaN or crossed")
        if np.isposinf(lower).any() or np.isneginf(upper).any():
            raise ValueError(f"the bounds for node {node} are an empty range")
