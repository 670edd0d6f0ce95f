"""Splitting only the few neurons that matter most, with the lines of all the others fixed.

In a large network, a hundred or two of the thousands of unstable neurons cause most of what a bound
loses. The network that keeps only those is small, and `neuron-split` searches it. If that network
has a counterexample and the real one has not, the next keeps twice as many.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from polypath.bounds import (
    Estimate,
    Lagrangian,
    Relaxed,
    Schedule,
    conjunction,
    fix_lines,
    guide_form,
    lower_bounds,
    optimise,
)
from polypath.options import component, require
from polypath.search import NeuronRule
from polypath.task import (
    ByBounds,
    BySearch,
    BySubtask,
    Declined,
    Disjuncts,
    Lemma,
    OutOfTime,
    Problem,
    Task,
    Variable,
)
from polypath_plugins.branch.neuron_split import NeuronSplit, is_worth_a_restart
from polypath_plugins.domains.condensing import bounded_condensed
from polypath_plugins.domains.influence import costliest, count_unstable
from polypath_plugins.structure import two_level_suitability

_ROOTS = 16  # disjuncts whose slopes are optimised together
_ROOT_STEPS, _ROOT_WORK = 12, 1 << 30  # there are fewer steps if one row would take more work
_CONDENSING_ROWS = 0.25  # condensing takes as long as walks for this share of the unstable neurons


@dataclass(frozen=True)
class TwoLevel:
    """For large ReLU networks: search a small one that keeps only the neurons that matter."""

    neurons: int = 128
    branching: NeuronRule = component("branching_rules", "relaxation-loss")
    trial: float = math.inf
    resumes = True
    suitability = staticmethod(two_level_suitability)

    def __post_init__(self) -> None:
        require(self.neurons > 0, "neurons must be positive")
        self.search  # noqa: B018, as making it checks its options

    @property
    def search(self) -> NeuronSplit:
        return NeuronSplit(branching=self.branching, trial=self.trial)

    def run(self, task: Task) -> None:
        if not task.graph.is_piecewise_linear:
            raise Declined("it needs a network of ReLUs")
        for box, members in task.by_box():
            task.budget.check()
            state = task.memory.setdefault(f"{self} on {box}", _State())
            if state.version != task.knowledge.version:
                state.whole = self._whole(task, box, len(members))
                state.version = task.knowledge.version
            # A trial is lost if any disjunct is too hard. Otherwise, better bounds may yet come.
            order = np.argsort(task.margins[members] * (1 if self.trial < math.inf else -1))
            self._refute(task, state, members[order])
            if task.witness:
                return

    def _whole(self, task: Task, box: int, disjuncts: int) -> "_Whole":
        """A trial is meant to save the time for condensing."""
        if self.trial == math.inf or not task.known(np.array([box])):
            small = bounded_condensed(task, box)
            return _Whole(task, small.relaxed(), small.restore)
        relaxed = task.relaxed(box)
        if disjuncts * self.neurons > max(self.neurons, _CONDENSING_ROWS * count_unstable(relaxed)):
            raise Declined("too many disjuncts are open for a trial")
        return _Whole(task, relaxed, lambda points: points)

    def _refute(self, task: Task, state: "_State", disjuncts: np.ndarray) -> None:
        """One after the other, starting with any that an earlier turn left."""
        if (part := state.part) and (part.disjunct not in task.open or part.is_outdated()):
            state.part = None
        while not (task.witness or task.budget.expired()):
            left = [d for d in disjuncts.tolist() if d in task.open and d not in state.given_up]
            if not left:
                return
            if state.part is None:
                state.part = state.whole.part_for(left, state.neurons.get(left[0], self.neurons))
            elif not self._advance(task, state, state.part):
                return

    def _advance(self, task: Task, state: "_State", part: "_Part") -> bool:
        """Search the part, and say whether the stage should go on."""
        part.search(self.search, state.visited)
        if part.is_refuted:
            task.close(np.array([part.disjunct]), part.evidence)
        elif not part.is_too_loose:
            return False
        elif part.keeps_all:
            state.given_up.add(part.disjunct)
        else:
            state.neurons[part.disjunct] = 2 * part.neurons
        state.visited, state.part = state.visited + part.subtask.visited, None
        return part.is_refuted or self.trial == math.inf


@dataclass
class _State:
    """What the stage keeps between its turns, for one box."""

    whole: "_Whole" = field(init=False)
    version: int = -1  # of the knowledge in `whole`
    part: "_Part | None" = None  # whose search is under way
    neurons: dict[int, int] = field(default_factory=dict)  # by disjunct, where more are needed
    given_up: set[int] = field(default_factory=set)
    visited: int = 0  # the sub-problems of earlier parts


class _Whole:
    """The upper level: the whole network, on which lines and neurons are chosen."""

    def __init__(
        self, task: Task, relaxed: Relaxed, restore: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.task, self.relaxed, self.restore = task, relaxed, restore
        self.steering = relaxed.steering()
        self.roots: dict[int, Lagrangian] = {}  # by disjunct, with optimised slopes

    def part_for(self, disjuncts: list[int], neurons: int) -> "_Part | None":
        """For the first of them. None if slopes were optimised instead, which may close some."""
        if (disjunct := disjuncts[0]) not in self.roots:
            self._optimise(np.array(disjuncts[:_ROOTS]))
            return None
        graph, root = self.relaxed.graph, self.roots[disjunct]
        tape = {index: np.zeros((1, node.size)) for index, node in graph.activations.items()}
        guide_form(self.steering, root, tape)
        # These are the lines of the root's own walk, so that the search starts from its bound.
        slopes = {
            index: np.where(a > 0, root.alphas[:, graph.alphas[index]], lines.alpha("parallel"))[0]
            for (index, a), lines in zip(
                tape.items(), self.relaxed.relaxations.values(), strict=True
            )
        }
        return _Part(self, disjunct, neurons, costliest(self.relaxed, tape, neurons), slopes)

    def _optimise(self, disjuncts: np.ndarray) -> None:
        task, relaxed, table = self.task, self.relaxed, self.task.problem.disjuncts
        form, graph = table.form[disjuncts], relaxed.graph
        lower = relaxed.bounds[graph.output].lower[0, form]
        start = conjunction(relaxed, form, table.limit[disjuncts], lower)
        schedule = Schedule(min(_ROOT_STEPS, _ROOT_WORK // sum(graph.costs)))
        rows, guess = optimise(self.steering, start, schedule, 0, task.overall)
        self.roots |= {d: rows[k : k + 1] for k, d in enumerate(disjuncts.tolist())}
        if len(hopeful := np.flatnonzero(guess > 0)):
            refuted = hopeful[lower_bounds(relaxed, rows[hopeful]) > 0]
            lemmas = [Lemma(relaxed.region, relaxed.bounds, rows[k : k + 1]) for k in refuted]
            task.close(disjuncts[refuted], BySearch(disjuncts[refuted], lemmas))


class _Part:
    """The lower level: one disjunct, as a task of its own on the small network."""

    def __init__(
        self,
        whole: _Whole,
        disjunct: int,
        neurons: int,
        kept: dict[int, np.ndarray],
        slopes: dict[int, np.ndarray],
    ) -> None:
        task, table, one = whole.task, whole.task.problem.disjuncts, [disjunct]
        self.task, self.disjunct, self.neurons = task, disjunct, neurons
        self.restore, self.inputs = whole.restore, whole.relaxed.graph.inputs
        self.first_margin = task.margins[disjunct]
        self.keeps_all = neurons >= count_unstable(whole.relaxed)
        graph, region, bounds = fix_lines(
            whole.relaxed, kept, slopes, table.form[disjunct], task.overall
        )
        rows = np.arange(graph.outputs)[None], table.limit[one], table.strict[one]
        problem = Problem(
            graph, Disjuncts(region.lower, region.upper, np.zeros(1, int), *rows), self._judge
        )
        self.subtask = Task(problem, task.overall, evidence=None if task.evidence is None else [])
        self.subtask.learn(ByBounds([0], Estimate(bounds)))

    def _judge(self, _: int, point: np.ndarray) -> tuple[Variable, ...]:
        """Any counterexample of the small network ends its search."""
        return (Variable("input", "real", point),)

    def search(self, stage: NeuronSplit, visited_before: int) -> None:
        task, subtask, disjunct = self.task, self.subtask, self.disjunct
        subtask.budget, subtask.overall, subtask.pace = task.budget, task.overall, None
        subtask.report = lambda _: task.report(f"{visited_before + subtask.visited:,} sub-problems")
        before = subtask.visited
        with contextlib.suppress(OutOfTime):
            stage.run(subtask)
        task.visited += subtask.visited - before
        task.report_pace((subtask.pace or 0) / len(task.open))
        task.proved_shares[disjunct] = max(task.proved_shares[disjunct], subtask.proved_shares[0])
        task.searched_margins[disjunct] = max(
            task.searched_margins[disjunct], subtask.searched_margins[0]
        )
        if miss := subtask.nearest_miss:
            task.propose(np.array([disjunct]), self.restore(miss.point[None, : self.inputs]))

    @property
    def is_refuted(self) -> bool:
        return not len(self.subtask.open)

    @property
    def is_too_loose(self) -> bool:
        return bool(self.subtask.witness or self.subtask.stuck)

    @property
    def evidence(self) -> BySubtask:
        return BySubtask(self.disjunct, self.subtask.problem, self.subtask.evidence or ())

    def is_outdated(self) -> bool:
        return is_worth_a_restart(self.first_margin, self.task.margins[self.disjunct])
