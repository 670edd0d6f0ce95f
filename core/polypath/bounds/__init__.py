"""Walkers over a graph, from which domains and stages are built."""

from polypath.bounds.backward import linear_bounds, path_alphas, substitute, substitute_neurons
from polypath.bounds.ball import Ball
from polypath.bounds.condense import Condensed, condense, is_large
from polypath.bounds.domain import Batch, Domain, Estimate, Forms, checked_bound
from polypath.bounds.early_stop import substitute_to_cuts
from polypath.bounds.fixed_lines import FixedLines, fix_lines
from polypath.bounds.forward import propagate
from polypath.bounds.generators import generators_fit, push_generators
from polypath.bounds.lagrangian import (
    Lagrangian,
    conjunction,
    guide_form,
    lower_bounds,
    objectives,
    proved_form,
    proved_walk,
    side_by_side,
    start_alphas,
)
from polypath.bounds.optimise import Schedule, optimise
from polypath.bounds.region import Bounds, Box, Interval, join_bounds, split_bounds, stacked_bounds
from polypath.bounds.relaxed import Relaxed, Steering
from polypath.bounds.tighten import BOTH_SIGNS, path_bounds, tighten_neurons, tighten_paths

__all__ = [
    "BOTH_SIGNS",
    "Ball",
    "Batch",
    "Bounds",
    "Box",
    "Condensed",
    "Domain",
    "Estimate",
    "FixedLines",
    "Forms",
    "Interval",
    "Lagrangian",
    "Relaxed",
    "Schedule",
    "Steering",
    "checked_bound",
    "condense",
    "conjunction",
    "fix_lines",
    "generators_fit",
    "guide_form",
    "is_large",
    "join_bounds",
    "linear_bounds",
    "lower_bounds",
    "objectives",
    "optimise",
    "path_alphas",
    "path_bounds",
    "propagate",
    "proved_form",
    "proved_walk",
    "push_generators",
    "side_by_side",
    "split_bounds",
    "stacked_bounds",
    "start_alphas",
    "substitute",
    "substitute_neurons",
    "substitute_to_cuts",
    "tighten_neurons",
    "tighten_paths",
]
