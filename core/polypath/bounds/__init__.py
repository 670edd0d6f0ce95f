"""Walkers over a graph, from which domains and stages are built."""

from polypath.bounds.backward import linear_bounds, substitute
from polypath.bounds.ball import Ball
from polypath.bounds.condense import Condensed, condense
from polypath.bounds.domain import Batch, Domain, Estimate, Forms
from polypath.bounds.forward import propagate
from polypath.bounds.region import Bounds, Box, Interval
from polypath.bounds.relaxed import Relaxed
from polypath.bounds.tighten import tighten_paths

__all__ = [
    "Ball",
    "Batch",
    "Bounds",
    "Box",
    "Condensed",
    "Domain",
    "Estimate",
    "Forms",
    "Interval",
    "Relaxed",
    "condense",
    "linear_bounds",
    "propagate",
    "substitute",
    "tighten_paths",
]
