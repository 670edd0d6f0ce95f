"""The condensed graph that searches and solvers start from."""

import numpy as np

from polypath.bounds import Condensed, join_bounds
from polypath.task import Declined, Task
from polypath_plugins.domains.paths import MultiPath


def bounded_condensed(task: Task, box: int) -> Condensed:
    """With a finite bound on everything."""
    small = task.condensed(box, fallback=MultiPath(screen=True))
    ends = (small.region.lower, small.region.upper, *join_bounds(small.graph, small.bounds))
    if not all(np.isfinite(end).all() for end in ends):
        raise Declined("an input or a neuron is unbounded")
    return small
