"""Refinement by linear programming over the triangle relaxation."""

import contextlib
import functools
from dataclasses import dataclass

import numpy as np

from polypath.bounds import Condensed, Estimate, Interval, Relaxed, propagate
from polypath.task import Budget, ByBounds, ByDuals, Declined, OutOfTime, Task
from polypath_plugins.domains.condensing import bounded_condensed
from polypath_plugins.domains.paths import is_affine
from polypath_plugins.solvers.encoding import Encoding, Solution

# Of the time. The disjuncts need some too, as tighter neurons alone decide nothing.
_HIDDEN_SHARE = 0.8


def encodable(task: Task, box: int, max_weights: int) -> Condensed:
    """The box's graph, condensed on the best bounds so far, if a solver can take it."""
    small = bounded_condensed(task, box)
    if sum(small.graph.costs) > max_weights:
        raise Declined("the network has more than max_weights weights")
    return small


def least_violation(
    relaxed: Relaxed, form: np.ndarray, limit: np.ndarray, budget: Budget
) -> Solution:
    """Minimise a disjunct's largest `output - limit` over the relaxation. The point is an input."""
    from polypath_plugins.solvers.programs import WarmLp, in_own_thread  # PuLP is slow to import

    encoding = Encoding().extend(relaxed, relaxed.graph.output)
    violation = encoding.add_violation(encoding.variables[relaxed.graph.output][form], limit)
    found = in_own_thread(lambda: WarmLp(encoding, budget).minimise(violation))()
    inputs = None if found.point is None else found.point[encoding.variables[0]]
    return found._replace(point=inputs)


@dataclass(frozen=True)
class Lp:
    """Linear programs for each unstable neuron's bounds, and then for each disjunct."""

    hidden: bool = True
    max_weights: int = 10_000_000

    def run(self, task: Task) -> None:
        disjuncts = task.problem.disjuncts
        for box, members in task.by_box():
            task.budget.check()
            small = encodable(task, box, self.max_weights)
            relaxed = small.relaxed()
            if self.hidden:
                budget = task.budget.within(_HIDDEN_SHARE * task.budget.remaining())
                refine = functools.partial(_refine, budget=budget)
                relaxed = propagate(small.graph, small.region, small.bounds, 0, refine)
                relaxed.set_bounds(small.graph.output, refine(relaxed, small.graph.output))
                bounds = small.expand(relaxed.bounds, task.relaxed(box).bounds)
                task.learn(evidence := ByBounds([box], Estimate(bounds)))
                task.close(members, evidence)
            for disjunct in np.intersect1d(members, task.open):
                which = np.array([disjunct])
                found = least_violation(
                    relaxed, disjuncts.form[disjunct], disjuncts.limit[disjunct], task.budget
                )
                task.close(which, ByDuals(disjunct, found.bound, found.duals))
                if found.bound > 0 or found.point is None:
                    continue
                if task.propose(which, small.restore(found.point[None])):
                    return


def _refine(relaxed: Relaxed, node: int, budget: Budget) -> Interval:
    neurons = np.flatnonzero(relaxed.unstable(node)[0])
    if is_affine(relaxed.graph, node) or not len(neurons) or budget.expired():
        return relaxed.bounds[node]
    from polypath_plugins.solvers.programs import WarmLp, in_own_thread  # PuLP is slow to import

    encoding = Encoding().extend(relaxed, node)
    lower, upper = relaxed.bounds[node].map(np.copy)

    @in_own_thread
    def tighten() -> None:
        lp = WarmLp(encoding, budget)
        for neuron in neurons:
            budget.check()
            variable = int(encoding.variables[node][neuron])
            ends = lower[0, neuron], upper[0, neuron]
            lower[0, neuron] = np.clip(lp.minimise(variable).bound, *ends)
            upper[0, neuron] = np.clip(-lp.minimise(variable, -1).bound, *ends)

    with contextlib.suppress(OutOfTime):
        tighten()
    return Interval(lower, upper)
