"""Branch and bound that splits neurons, with a multiplier for each split."""

import math
import time
from dataclasses import dataclass, replace

import numpy as np

from polypath.bounds import Condensed, Lagrangian, conjunction, proved_form
from polypath.options import component, require
from polypath.search import NeuronRule, Outcome, Search, run_search
from polypath.task import Budget, Lemma, Task
from polypath_plugins.branch.neuron_clip import Clipper
from polypath_plugins.branch.phases import Phases, Splits
from polypath_plugins.domains.condensing import bounded_condensed
from polypath_plugins.solvers.lp import least_violation
from polypath_plugins.structure import neuron_split_suitability

_ROOT_STEPS, _LEAF_STEPS = 30, 100  # of optimisation; these two are met once, so more steps pay
_WARM_UP = 60  # sub-problems before a costly clipper is made, as many searches end within them
_CHEAP_CLIPPER = 1 << 28  # multiply-adds; some tens of milliseconds
_WORTH_A_RESTART = 0.85  # of the gap to a proof that a search began with
_LP_WEIGHTS = 50_000  # up to this size, an LP now and then looks inside the box
_FIRST_LP_SECONDS = 0.2  # before that, its import would cost more than the search
_LP_PAUSE = 20  # times as long as an LP took, before the next


@dataclass(frozen=True)
class NeuronSplit:
    """Complete search over the phases of neurons. It suits any number of inputs."""

    branching: NeuronRule = component("branching_rules", "relaxation-loss")
    candidates: int = 2
    steps: int = 4
    clip: bool = True
    batch: int = 4096
    trial: float = math.inf
    resumes = True
    suitability = staticmethod(neuron_split_suitability)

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
            key = f"{replace(self, trial=1)} on {box}"
            splitter, search = task.memory.get(key, (None, None))
            if splitter is None or splitter.is_outdated(members):
                splitter = _DisjunctSplitter(self, task, box, is_warm=splitter is not None)
                search = Search(splitter, members[:, None], self.batch)
                task.memory[key] = splitter, search
            if splitter.lacks_clipper and search.visited < _WARM_UP / 4:
                run_search(task, search, min(self.trial, _WARM_UP))
                if task.budget.expired() or self.trial <= _WARM_UP:
                    continue
            if len(search) and not task.witness:
                splitter.add_clipper()
                run_search(task, search, self.trial)
            if task.witness:
                return
            if not len(search) and not search.stuck:
                del task.memory[key]


def is_worth_a_restart(first_margin: float, margin: float) -> bool:
    """Whether other stages have closed enough of the gap to a proof that a search began with."""
    return bool(margin > first_margin and not margin < _WORTH_A_RESTART * first_margin)


def _consistent(batch: Splits) -> Splits:
    """Crossed bounds leave no counterexample."""
    return batch[~(batch.neuron_lower > batch.neuron_upper).any(1)]


class _DisjunctSplitter:
    """Each sub-problem is one disjunct. It is refuted once a mixture of its rows is positive."""

    suits_device = True

    def __init__(self, settings: NeuronSplit, task: Task, box: int, is_warm: bool) -> None:
        self.steps, self.task, self.problem = settings.steps, task, task.problem
        self.small: Condensed = bounded_condensed(task, box)
        self.version, self.first_margins = task.knowledge.version, task.margins.copy()
        graph, rows = self.small.graph, task.problem.disjuncts.form.shape[1]
        self.phases = Phases(
            graph, self.small.region, rows, settings.branching, settings.candidates
        )
        is_small = sum(graph.costs) < _LP_WEIGHTS
        self.next_lp = time.monotonic() + _FIRST_LP_SECONDS if is_small else math.inf
        self.clipper: Clipper | None = None
        # A ball has no corner to be confined to.
        self.lacks_clipper = settings.clip and not task.problem.ball
        neurons = sum(node.size for node in graph.activations.values())
        if is_warm or neurons * sum(graph.costs) < _CHEAP_CLIPPER:
            self.add_clipper()

    def add_clipper(self) -> None:
        if self.lacks_clipper:
            self.clipper = Clipper(self.small.relaxed(), self.task.overall)
            self.lacks_clipper = False

    def is_outdated(self, disjuncts: np.ndarray) -> bool:
        """Whether other stages have improved the bounds by enough to start again from those."""
        if self.version == self.task.knowledge.version:
            return False
        margins = self.first_margins, self.task.margins
        return is_worth_a_restart(*(margin[disjuncts].sum() for margin in margins))

    def roots(self, goals: np.ndarray) -> Splits:
        table, small = self.problem.disjuncts, self.small
        form, limit = table.form[goals[:, 0]], table.limit[goals[:, 0]]
        lower = small.bounds[small.graph.output].lower[0, form]
        return self.phases.roots(
            goals, conjunction(small.relaxed(), form, limit, lower), small.bounds
        )

    def expand(self, batch: Splits, room: int, budget: Budget) -> Outcome[Splits]:
        phases, lemmas = self.phases, list[Lemma]()
        if not phases.graph.is_piecewise_linear:
            batch = self._propagated(batch)
        for _ in range(2 if self.clipper else 1):  # clipped bounds pay before the next split
            if len(batch):
                steps = _ROOT_STEPS if np.isneginf(batch.guess).all() else self.steps
                batch = self._unrefuted(phases.improved(batch, steps, 0, budget), lemmas)
        if not len(batch):
            return Outcome(batch, lemmas=lemmas)
        budget.check()
        batch = batch[np.argsort(-batch.guess)]
        children, is_leaf, points = phases.branch(batch)
        disjuncts = batch.goals[:, 0]
        stuck = [
            int(disjuncts[leaf])
            for leaf in np.flatnonzero(is_leaf).tolist()
            if not self._is_refuted(batch[leaf : leaf + 1], points[leaf], budget)
        ]
        if (start := time.monotonic()) > self.next_lp:  # corners miss what lies inside the box
            self._is_refuted(batch[-1:], points[-1], budget)
            self.next_lp = start + _LP_PAUSE * (time.monotonic() - start)
        outputs = phases.graph.float32.evaluate(points)[-1]
        proposals = self.problem.proposals(disjuncts, points, outputs, self.small.restore)
        return Outcome(children, stuck, proposals, lemmas)

    def _propagated(self, batch: Splits) -> Splits:
        """Those that intervals alone do not refute, once they have felt the splits."""
        graph, batch = self.phases.graph, _consistent(self.phases.propagated(batch))
        disjuncts = batch.goals[:, 0]
        columns = graph.columns[graph.output].start + self.problem.disjuncts.form[disjuncts]
        lower = np.take_along_axis(batch.neuron_lower, columns, 1)
        return batch[~self.problem.refutes(disjuncts, lower)]

    def _unrefuted(self, batch: Splits, lemmas: list[Lemma]) -> Splits:
        phases = self.phases
        slope, offset = proved_form(phases.relaxed(batch), phases.rows(batch))
        proved = phases.region.minimum(slope, offset)
        if self.task.evidence is not None and (proved > 0).any():
            lemmas.append(phases.lemma(batch[proved > 0]))
        batch = replace(batch, margin=np.fmax(batch.margin, Lagrangian.as_margin(proved)[:, None]))
        is_alive = ~(proved > 0)
        batch = batch[is_alive]
        if not self.clipper:
            return batch
        neurons = self.clipper.clip(batch.neurons, slope[is_alive], offset[is_alive])
        return _consistent(batch.with_neurons(neurons))

    def _is_refuted(self, leaf: Splits, point: np.ndarray, budget: Budget) -> bool:
        """By an LP, which is exact once every phase is fixed. Its solution replaces `point`."""
        if self.problem.ball:  # an LP sees only a polytope around it
            leaf = self.phases.improved(leaf, _LEAF_STEPS, 0, budget)
            if self.phases.proved(leaf)[0] > 0:
                return True
        leaf = leaf.map(np.asarray)  # a solver is on the host
        table, disjunct = self.problem.disjuncts, leaf.goals[0, 0]
        found = least_violation(
            self.phases.relaxed(leaf), table.form[disjunct], table.limit[disjunct], budget
        )
        budget.check()  # an LP that ran out of time says nothing about being stuck
        if found.point is not None:
            point[:] = found.point
        return found.bound > 0
