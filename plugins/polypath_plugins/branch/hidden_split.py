"""Tightening hidden neurons by a small branch and bound on each of their bounds.

In a deep, fully connected network, loose bounds on one layer leave the next one looser still, and
no amount of splitting for the output's sake repairs that.
"""

import contextlib
from dataclasses import dataclass, replace

import numpy as np

from polypath.bounds import (
    Batch,
    Condensed,
    Estimate,
    Interval,
    Relaxed,
    condense,
    objectives,
    start_alphas,
)
from polypath.kernels import breadth
from polypath.options import component, require
from polypath.search import BestFirst, NeuronRule, Outcome, Search
from polypath.task import Budget, ByBounds, Task
from polypath_plugins.branch.phases import Phases, Splits
from polypath_plugins.domains.condensing import bounded_condensed
from polypath_plugins.domains.paths import DeepPoly, is_affine
from polypath_plugins.structure import hidden_split_suitability

_ROOT_STEPS = 15
_ROUND = 192  # leaves that are split at a time
_DEVICE_WORK = 1 << 31  # multiply-adds for a layer, from which a device pays


@dataclass(frozen=True)
class HiddenSplit:
    """Tighten each unstable neuron's own bounds by splitting the neurons before it."""

    branching: NeuronRule = component("branching_rules", "relaxation-loss")
    subproblems: float = 10_000
    candidates: int = 1
    steps: int = 4
    passes = 2.5  # less goes to the roots alone, which is what `slopes` does
    suitability = staticmethod(hidden_split_suitability)

    def __post_init__(self) -> None:
        require(
            hasattr(self.branching, "score_neurons"), "that branching rule does not split neurons"
        )
        require(
            min(self.subproblems, self.candidates, self.steps) >= 1, "the numbers must be positive"
        )

    def run(self, task: Task) -> None:
        for box, members in task.by_box():
            small, original = bounded_condensed(task, box), task.relaxed(box).bounds
            graph, bounds = small.graph, small.bounds
            layers = [
                n for n in graph.functions if not (is_affine(graph, n) or graph.linear(n).is_copy)
            ]
            for done, node in enumerate(layers):
                relaxed = Relaxed.of(graph, small.region, bounds)
                if not len(neurons := np.flatnonzero(relaxed.unstable(node)[0])):
                    continue
                # A count is the usual limit, and time may be shared out generously. Without a
                # count, each layer gets an equal part.
                parts = len(layers) - done
                parts = min(3, parts) if self.subproblems < np.inf else parts
                budget = task.budget.within(task.budget.remaining() / parts)
                bounds = bounds | {
                    node: self._tighten(relaxed, node, neurons, budget, task.overall)
                }
                wanted = np.unique(task.problem.disjuncts.form[members])[None]
                batch = Batch(small.region, wanted, bounds, task.overall)
                bounds = DeepPoly(screen=True).bound(graph, batch).bounds
                evidence = ByBounds([box], Estimate(small.expand(bounds, original)))
                task.learn(evidence)
                task.close(members, evidence)
                if not len(members := np.intersect1d(members, task.open)):
                    break
                task.budget.check()

    def _tighten(
        self, relaxed: Relaxed, node: int, neurons: np.ndarray, budget: Budget, overall: Budget
    ) -> Interval:
        """The neurons are dealt out to the cores, and each core has a search of its own."""
        small = condense(relaxed.up_to(node), neurons, overall)
        phases = Phases(small.graph, small.region, 1, self.branching, self.candidates)
        offloaded = budget.offloads(self.subproblems * sum(small.graph.costs) > _DEVICE_WORK)
        cores = 1 if offloaded else min(budget.cores, len(neurons))
        parts = [np.arange(core, len(neurons), cores) for core in range(cores)]
        enough = relaxed.graph.stable_above(node)
        each = replace(budget, memory=budget.memory // cores)

        def least_values(outputs: np.ndarray) -> np.ndarray:
            splitter = _BoundSplitter(phases, small, outputs, enough, self.steps)
            return splitter.search(self.subproblems / cores, each, offloaded)

        lower, upper = relaxed.bounds[node].map(np.copy)
        for part, (least, negated) in zip(parts, budget.map(least_values, parts), strict=True):
            chosen = neurons[part]
            lower[0, chosen] = np.fmax(lower[0, chosen], least)
            upper[0, chosen] = np.fmin(upper[0, chosen], -negated)
        return Interval(lower, upper)


class _BoundSplitter:
    """A goal is a lower bound on one output, or on its negation: the least over its leaves.

    No goal is ever refuted. A leaf is *retired*, with a proved bound, once splitting it is no use.
    """

    def __init__(
        self, phases: Phases, small: Condensed, outputs: np.ndarray, enough: float, steps: int
    ) -> None:
        self.phases, self.small, self.enough, self.steps = phases, small, enough, steps
        self.outputs = np.tile(outputs, 2)  # by goal
        self.signs = np.repeat(np.array([1, -1], np.int8), len(outputs))
        self.floor = np.full(len(self.signs), np.inf)  # the least bound of the retired leaves
        self.ceiling = np.full(len(self.signs), enough, np.float32)  # none needs, or can have, more
        self.is_stable = np.zeros(len(self.signs), bool)  # the opposite goal has shown that

    def search(self, allowance: float, budget: Budget, offloaded: bool) -> np.ndarray:
        """(2, outputs) lower bounds on the outputs, and on their negations."""
        goals = np.arange(len(self.signs))[:, None]
        search = Search(self, goals, _ROUND, BestFirst(self.choose))
        search.batch_size = _ROUND
        if offloaded:
            search.offload()

        def going_on() -> bool:
            """Every goal needs its root. The allowance counts children, two for each visit."""
            return bool(len(search.waiting)) or (
                2 * (search.visited - len(goals)) < allowance and not budget.expired()
            )

        with contextlib.suppress(MemoryError):  # the leaves so far still give bounds
            search.run(budget, going_on)
        if len(search.waiting):
            raise MemoryError
        for batch in search.open_batches():
            self.retire(batch)
        return self.floor.reshape(2, -1)

    def roots(self, goals: np.ndarray) -> Splits:
        graph, numbers = self.small.graph, goals[:, 0]
        columns = graph.columns[graph.output].start + self.outputs[numbers]
        alphas = start_alphas(self.small.relaxed(), len(goals))
        rows = objectives(columns, self.signs[numbers], alphas)
        return self.phases.roots(goals, rows, self.small.bounds)

    def expand(self, batch: Splits, room: int, budget: Budget) -> Outcome[Splits]:
        """Leaves are bounded as they are made, so that the worst can be told from the others."""
        is_root = np.isneginf(batch.guess) & (batch.share == 1)
        is_useful = ~is_root & np.asarray(self._is_useful(batch), like=batch.goals)
        self.retire(batch[~(is_root | is_useful)])
        made = [batch[:0]]
        if is_root.any():
            roots = self.phases.improved(batch[is_root], _ROOT_STEPS, self.enough, budget)
            made.append(replace(roots, guess=np.fmax(roots.guess, np.float32(-1e38))))
        if is_useful.any():
            children, is_leaf, corners = self.phases.branch(batch := batch[is_useful])
            self.retire(batch[is_leaf])
            values = self.phases.graph.float32.evaluate(corners)[-1]
            reached = np.asarray((values[:, self.outputs] * self.signs).min(0))
            np.minimum(self.ceiling, reached, out=self.ceiling)
            if len(children):
                ceiling = self.ceiling[np.asarray(children.goals[:, 0])]
                made.append(self.phases.improved(children, self.steps, ceiling, budget))
        return Outcome(Splits.join(made[1:] or made))

    def _is_useful(self, leaves: Splits) -> np.ndarray:
        goals = np.asarray(leaves.goals[:, 0])
        return (np.asarray(leaves.guess) < self.ceiling[goals]) & ~self.is_stable[goals]

    def retire(self, leaves: Splits) -> None:
        step = 512 * min(breadth(leaves.goals), 16)
        for start in range(0, len(leaves), step):
            part = leaves[start : start + step]
            bounds = np.asarray(self.phases.proved(part))
            np.minimum.at(self.floor, np.asarray(part.goals[:, 0]), bounds)

    def choose(self, leaves: Splits) -> np.ndarray:
        """The worst leaves of each goal, and more on the side of a neuron that is nearer to zero.

        Those that are no use to split come along, to be retired.
        """
        goals, guess, count = (
            np.asarray(leaves.goals[:, 0]),
            np.asarray(leaves.guess),
            len(self.floor),
        )
        worst = self.floor.astype(np.float32)
        np.minimum.at(worst, goals, guess)
        opposite = np.roll(worst, count // 2)
        self.is_stable = (opposite > self.enough) & np.isfinite(opposite)
        is_useful = self._is_useful(leaves)
        order = np.lexsort((guess, goals))
        order = order[is_useful[order]]
        rank = np.arange(len(order)) - np.searchsorted(goals[order], goals[order])
        in_worst_third = rank <= np.bincount(goals, minlength=count)[goals[order]] // 3
        order, rank = order[in_worst_third], rank[in_worst_third]
        distance = np.nan_to_num(np.abs(worst) / (np.abs(worst) + np.abs(opposite)))
        priority = (rank + 1) * (0.1 + distance[goals[order]]) ** 1.5
        chosen = order[np.argsort(priority)[: max(_ROUND, len(leaves) // 8)]]
        return np.concatenate([chosen, np.flatnonzero(~is_useful)])
