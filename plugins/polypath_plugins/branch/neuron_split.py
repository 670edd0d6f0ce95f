"""Branch and bound that splits neurons, with a multiplier for each split."""

import math
import time
from dataclasses import dataclass, replace

import numpy as np

from polypath.bounds import Condensed
from polypath.bounds.optimise import conjunction, linear_form
from polypath.bounds.region import join
from polypath.engine.task import Declined, Task
from polypath.graph import RELU
from polypath.machine.budget import Budget
from polypath.options import component, require
from polypath.search import Frontier, NeuronRule, Outcome, Search, pick, run_search
from polypath_plugins.branch.neuron_clip import Clipper
from polypath_plugins.branch.phases import Phases
from polypath_plugins.domains.paths import MultiPath

_ROOT_STEPS, _LEAF_STEPS = 30, 100


def bounded_condensed(task: Task, box: int) -> Condensed:
    small = task.condensed(box, fallback=MultiPath(screen=True))
    ends = (small.region.lower, small.region.upper, *join(small.graph, small.bounds))
    if not all(np.isfinite(end).all() for end in ends):
        raise Declined("an input or a neuron is unbounded")
    return small


@dataclass(frozen=True)
class NeuronSplit:
    """Complete search over the phases of neurons. It suits any number of inputs."""

    branching: NeuronRule = component("branching_rules", "relaxation-loss")
    candidates: int = 2
    steps: int = 4
    clip: bool = True
    batch: int = 4096
    trial: float = math.inf

    def __post_init__(self) -> None:
        require(
            hasattr(self.branching, "score_neurons"), "that branching rule does not split neurons"
        )
        require(
            min(self.steps, self.candidates, self.batch, self.trial) > 0,
            "the numbers must be positive",
        )

    def run(self, task: Task) -> None:
        for box, members in task.by_box():
            task.budget.check()
            key, method = f"neuron-split {box}", replace(self, trial=1)
            # An earlier search goes on, unless there are better bounds to start from.
            if task.memory.get(key, (None,))[0] != (method, task.version(box)):
                splitter = _Disjuncts(self, task, bounded_condensed(task, box))
                task.memory[key] = (
                    (method, task.version(box)),
                    Search(splitter, members[:, None], self.batch),
                    members,
                )
            _, search, disjuncts = task.memory[key]
            run_search(task, search, disjuncts, self.trial)
            if task.witness:
                return
            if not len(search) and not search.stuck:
                del task.memory[key]


def _consistent(batch: Frontier) -> Frontier:
    """Crossed bounds leave no counterexample."""
    return pick(batch, ~(batch["below"] > batch["above"]).any(1))


class _Disjuncts:
    """Each sub-problem is one disjunct. It is refuted once a mixture of its rows is positive."""

    def __init__(self, settings: NeuronSplit, task: Task, small: Condensed) -> None:
        self.steps, self.problem, self.small = settings.steps, task.problem, small
        rows = task.problem.disjuncts.form.shape[1]
        self.phases = Phases(
            small.graph, small.region, rows, settings.branching, settings.candidates
        )
        self.next_lp = time.monotonic() + 0.2 if sum(small.graph.costs) < 50_000 else math.inf
        clip = settings.clip and not task.problem.ball  # a ball has no corner to be confined to
        self.clipper = Clipper(small.relaxed(), task.overall) if clip else None

    def roots(self, disjuncts: np.ndarray) -> Frontier:
        table, small = self.problem.disjuncts, self.small
        form, limit = table.form[disjuncts[:, 0]], table.limit[disjuncts[:, 0]]
        rows = conjunction(
            small.relaxed(), form, limit, small.bounds[small.graph.output].lower[0, form]
        )
        return self.phases.roots(rows, small.bounds) | {"disjunct": disjuncts}

    def expand(self, batch: Frontier, room: int, budget: Budget) -> Outcome:
        phases = self.phases
        if any(node.function is not RELU for node in phases.graph.activations.values()):
            batch = _consistent(phases.propagated(batch))
            which, start = batch["disjunct"][:, 0], phases.graph.columns[phases.graph.output].start
            lower = np.take_along_axis(
                batch["below"], start + self.problem.disjuncts.form[which], 1
            )
            batch = pick(batch, ~self.problem.refutes(which, lower))
            if not len(batch["margin"]):
                return Outcome(batch)
        for _ in range(2 if self.clipper else 1):  # clipped bounds pay before the next split
            is_root = np.isneginf(batch["margin"]).all()
            batch = self._unrefuted(
                phases.improved(batch, _ROOT_STEPS if is_root else self.steps, 0, budget)
            )
            if not len(batch["margin"]):
                return Outcome(batch)
        budget.check()
        batch = pick(batch, np.argsort(-batch["margin"]))
        children, leaves, points = phases.branch(batch)
        which, stuck = batch["disjunct"][:, 0], []
        for leaf in np.flatnonzero(leaves):
            if not self._refuted(pick(batch, slice(leaf, leaf + 1)), points[leaf], budget):
                stuck.append(which[leaf])
        if (start := time.monotonic()) > self.next_lp:  # corners miss what lies inside the box
            self._refuted(pick(batch, slice(-1, None)), points[-1], budget)
            self.next_lp = start + 20 * (time.monotonic() - start)
        outputs = phases.graph.float32.evaluate(points)[-1]
        which, points = self.problem.promising(which, points, outputs)
        return Outcome(children, np.array(stuck, int), (which, self.small.restore(points)))

    def _unrefuted(self, batch: Frontier) -> Frontier:
        phases = self.phases
        if not self.clipper:
            alive = ~(batch["margin"] > 0)
            alive[~alive] = ~(phases.proved(pick(batch, ~alive)) > 0)
            return pick(batch, alive)
        slope, offset = linear_form(phases.checked(batch), phases.rows(batch))
        alive = ~(phases.region.minimum(slope, offset) > 0)
        batch = self.clipper.clip(pick(batch, alive), slope[alive], offset[alive])
        return _consistent(batch)

    def _refuted(self, leaf: Frontier, point: np.ndarray, budget: Budget) -> bool:
        """By an LP, which is exact once every phase is fixed. Its solution replaces `point`."""
        from polypath_plugins.solvers.lp import least_violation

        if self.problem.ball:  # an LP sees only a polytope around it
            leaf = self.phases.improved(leaf, _LEAF_STEPS, 0, budget)
            if self.phases.proved(leaf)[0] > 0:
                return True
        table, disjunct = self.problem.disjuncts, leaf["disjunct"][0, 0]
        leaf = {key: np.asarray(array) for key, array in leaf.items()}  # a solver is on the host
        found = least_violation(
            self.phases.checked(leaf), table.form[disjunct], table.limit[disjunct], budget
        )
        budget.check()  # an LP that ran out of time says nothing about being stuck
        if found.point is not None:
            point[:] = found.point
        return found.bound > 0
