"""Refinement by linear programming over the triangle relaxation."""

from dataclasses import dataclass

import numpy as np

from polypath.bounds import Condensed, Interval, Relaxed, propagate
from polypath.resources import Budget
from polypath.task import Declined, Task
from polypath_plugins.domains import is_affine, unstable
from polypath_plugins.encoding import Encoding
from polypath_plugins.neuron_split import bounded_condensed
from polypath_plugins.programs import Solution, WarmLp

_MAX_ENTRIES = 4_000_000


def encodable(task: Task, box: int) -> Condensed:
    """The box's graph, condensed on the best bounds so far, if a solver can take it."""
    small = bounded_condensed(task, box)
    if sum(small.graph.costs) > 3 * _MAX_ENTRIES:
        raise Declined("the network is too large for a solver")
    return small


def least_violation(relaxed: Relaxed, form: np.ndarray, limit: np.ndarray, budget: Budget) -> Solution:
    """Minimise a disjunct's largest `output - limit` over the relaxation. The point is an input."""
    encoding = Encoding().extend(relaxed, relaxed.graph.output)
    violation = encoding.add_violation(encoding.variables[relaxed.graph.output][form], limit)
    bound, point = WarmLp(encoding, budget).minimise(violation)
    return Solution(bound, None if point is None else point[encoding.variables[0]])


@dataclass(frozen=True)
class Lp:
    """Linear programs for each unstable neuron's bounds, and then for each disjunct."""

    hidden: bool = True

    def run(self, task: Task) -> None:
        disjuncts = task.problem.disjuncts
        for box, members in task.by_box():
            task.budget.check()
            small = encodable(task, box)
            relaxed = small.relaxed()
            if self.hidden:
                # Leave the disjuncts some of the time, as tighter neurons alone decide nothing.
                budget = task.budget.within(0.8 * task.budget.remaining())
                relaxed = propagate(small.graph, small.region, small.bounds, 0, lambda *at, b=budget: _refine(*at, b))  # type: ignore[misc]
            output = small.graph.output
            lower = relaxed.bounds[output].lower.copy()
            lp = WarmLp(Encoding().extend(relaxed, output), task.budget)
            for form in np.unique(disjuncts.form[members]):
                bound = lp.minimise(lp.program.encoding.variables[output][form]).bound
                lower[0, form] = np.clip(bound, lower[0, form], relaxed.bounds[output].upper[0, form])
            relaxed.set_bounds(output, Interval(lower, relaxed.bounds[output].upper))
            task.learn(np.array([box]), small.expand(relaxed.bounds, task.relaxed(box).bounds))
            task.refute(members, lower)
            for disjunct in np.intersect1d(members, task.open):
                which = np.array([disjunct])
                found = least_violation(relaxed, disjuncts.form[disjunct], disjuncts.limit[disjunct], task.budget)
                if found.bound > 0:
                    task.close(which)
                elif found.point is not None and task.propose(which, small.restore(found.point[None])):
                    return


def _refine(relaxed: Relaxed, node: int, budget: Budget) -> Interval:
    neurons = np.flatnonzero(unstable(relaxed, node)[0])
    if is_affine(relaxed.graph, node) or not len(neurons) or budget.expired():
        return relaxed.bounds[node]
    encoding = Encoding().extend(relaxed, node)
    lp, (lower, upper) = WarmLp(encoding, Budget(np.inf)), relaxed.bounds[node].map(np.copy)
    lp.budget = budget
    for neuron in neurons:
        variable, ends = int(encoding.variables[node][neuron]), (lower[0, neuron], upper[0, neuron])
        if budget.expired():
            break
        lower[0, neuron] = np.clip(lp.minimise(variable).bound, *ends)
        upper[0, neuron] = np.clip(-lp.minimise(variable, -1).bound, *ends)
    return Interval(lower, upper)
