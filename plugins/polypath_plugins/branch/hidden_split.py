"""Tightening hidden neurons by a small branch and bound on each of their bounds.

In a deep, fully connected network, loose bounds on one layer leave the next one looser still, and
no amount of splitting for the output's sake repairs that.
"""

from dataclasses import dataclass, replace

import numpy as np

from polypath.bounds import Batch, Interval, Relaxed, condense
from polypath.bounds.optimise import objectives, start_alphas
from polypath.engine.task import Task
from polypath.graph import RELU
from polypath.kernels import breadth
from polypath.machine.budget import Budget
from polypath.options import component, require
from polypath.search import Frontier, NeuronRule, pick
from polypath.search.frontier import join_frontiers, moved, size_of_one
from polypath_plugins.branch.neuron_split import bounded_condensed
from polypath_plugins.branch.phases import Phases
from polypath_plugins.domains.paths import DeepPoly, is_affine, unstable

_LEAF_BYTES = 1 << 28
_ROUND = 192  # leaves split at a time


@dataclass(frozen=True)
class HiddenSplit:
    """Tighten each unstable neuron's own bounds by splitting the neurons before it."""

    branching: NeuronRule = component("branching_rules", "relaxation-loss")
    subproblems: int = 10_000
    candidates: int = 1
    steps: int = 4

    def __post_init__(self) -> None:
        require(
            hasattr(self.branching, "score_neurons"), "that branching rule does not split neurons"
        )
        require(
            min(self.subproblems, self.candidates, self.steps) >= 1, "the numbers must be positive"
        )

    def run(self, task: Task) -> None:
        for box, members in task.by_box():
            small, boxes = bounded_condensed(task, box), np.array([box])
            graph, bounds, original = small.graph, small.bounds, task.relaxed(box).bounds
            layers = [
                n for n in graph.functions if not (is_affine(graph, n) or graph.linear(n).is_copy)
            ]
            for done, node in enumerate(layers):
                relaxed = Relaxed.of(graph, small.region, bounds)
                if not len(neurons := np.flatnonzero(unstable(relaxed, node)[0])):
                    continue
                budget = task.budget.within(task.budget.remaining() / min(3, len(layers) - done))
                bounds = bounds | {node: self._tighten(relaxed, node, neurons, budget)}
                wanted = np.unique(task.problem.disjuncts.form[members])[None]
                batch = Batch(small.region, wanted, bounds, task.budget)
                bounds = DeepPoly(screen=True).bound(graph, batch).bounds
                task.learn(boxes, small.expand(bounds, original))
                task.refute(members, bounds[graph.output].lower)
                if not len(members := np.intersect1d(members, task.open)):
                    break
                task.budget.check()

    def _tighten(
        self, relaxed: Relaxed, node: int, neurons: np.ndarray, budget: Budget
    ) -> Interval:
        small = condense(relaxed.up_to(node), neurons, budget)
        phases = Phases(small.graph, small.region, 1, self.branching, self.candidates)
        enough = 0 if relaxed.graph.functions[node] == [RELU] else np.inf
        offloaded = budget.offloads(self.subproblems * sum(small.graph.costs) > 1 << 31)
        budget = replace(budget, cores=1) if offloaded else budget
        parts = [
            part
            for k in range(budget.cores)
            if len(part := np.arange(k, len(neurons), budget.cores))
        ]

        def search(part: np.ndarray) -> np.ndarray:
            columns = np.tile(part, 2) + small.graph.columns[small.graph.output].start
            signs = np.repeat(np.array([1, -1], np.int8), len(part))
            rows = objectives(columns, signs, start_alphas(small.relaxed(), len(columns)))
            roots = phases.roots(rows, small.bounds) | {"goal": np.arange(len(rows))}
            roots = moved(roots, budget) if offloaded else roots
            return self._best_first(phases, roots, enough, self.subproblems // len(parts), budget)

        lower, upper = relaxed.bounds[node].map(np.copy)
        for part, found in zip(parts, budget.map(search, parts), strict=True):
            own, (least, most) = neurons[part], found.reshape(2, -1)
            lower[0, own] = np.fmax(lower[0, own], least)
            upper[0, own] = np.fmin(upper[0, own], -most)
        return Interval(lower, upper)

    def _best_first(
        self, phases: Phases, roots: Frontier, enough: float, allowance: int, budget: Budget
    ) -> np.ndarray:
        """A lower bound for each root: the least over its leaves, of which the worst get split."""
        goals = len(roots["goal"])
        column = roots["column"][:, 0] - phases.graph.columns[phases.graph.output].start
        sign = roots["sign"][:, 0]
        floor = np.full(goals, np.inf)  # over the leaves that are done with
        ceiling = np.full(goals, enough, np.float32)  # no bound needs, or can have, more than this
        leaves = phases.improved(roots, 15, enough, budget)

        def retire(batch: Frontier) -> None:
            for start in range(0, len(batch["goal"]), 512 * wide):
                part = pick(batch, slice(start, start + 512 * wide))
                np.minimum.at(floor, np.asarray(part["goal"]), np.asarray(phases.proved(part)))

        wide = min(breadth(roots["goal"]), 16)
        room = min(budget.room(roots["goal"]) // 8, _LEAF_BYTES * wide) // budget.cores
        while allowance > 0 and not budget.expired():
            goal, margin = np.asarray(leaves["goal"]), np.asarray(leaves["margin"])
            if len(goal) * size_of_one(leaves) > room:
                break
            worst = floor.astype(np.float32)
            np.minimum.at(worst, goal, margin)
            stable = worst > enough
            going = (margin < ceiling[goal]) & ~np.roll(stable, goals // 2)[goal]
            if not going.any():
                break
            # Worst leaves first, and more of them on the side of a neuron that is nearer to zero.
            order = np.lexsort((margin, goal))
            order = order[going[order]]
            rank = np.arange(len(order)) - np.searchsorted(goal[order], goal[order])
            worth = rank <= np.bincount(goal, minlength=goals)[goal[order]] // 3
            order, rank = order[worth], rank[worth]
            far = np.nan_to_num(
                np.abs(worst) / (np.abs(worst) + np.abs(np.roll(worst, goals // 2)))
            )
            priority = (rank + 1) * (0.1 + far[goal[order]]) ** 1.5
            chosen = order[np.argsort(priority)[: max(_ROUND * min(wide, 4), len(goal) // 8)]]
            retire(pick(leaves, ~going))
            rest = going.copy()
            rest[chosen] = False
            parts = [pick(leaves, rest)]
            for start in range(0, len(chosen), _ROUND * wide):
                batch = pick(leaves, chosen[start : start + _ROUND * wide])
                children, ends, corners = phases.branch(batch)
                retire(pick(batch, ends))
                values = phases.graph.float32.evaluate(corners)[-1]
                np.minimum(ceiling, (values[:, column] * sign).min(0), out=ceiling)
                if len(children["goal"]):
                    parts.append(
                        phases.improved(children, self.steps, ceiling[children["goal"]], budget)
                    )
                allowance -= len(children["goal"])
            leaves = join_frontiers(parts)
        retire(leaves)
        return floor
