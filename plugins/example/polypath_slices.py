"""A search as a polypath stage. docs/writing-searches.md has all that it relies on.

It takes the boxes with the worst bounds first, and cuts each into several slices.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from polypath import hookimpl
from polypath.bounds import Batch, Box, Domain, checked_bound
from polypath.options import component, require
from polypath.search import BestFirst, Outcome, Search, Subproblems, run_search
from polypath.task import Budget, Declined, Problem, Task

POLYPATH_API = 1

_FEW_INPUTS = 8  # with more, there are too many boxes
_ROUND = 256  # boxes at least; choosing looks at all open ones, so a round must not be short
_LEAST_WIDTH = 1e-9  # as a share of the root's; by then rounding outweighs what a cut gains


@dataclass(frozen=True, kw_only=True)
class Boxes(Subproblems):
    lower: np.ndarray  # (count, inputs)
    upper: np.ndarray


@dataclass(frozen=True)
class Slicer:
    problem: Problem
    domain: Domain
    slices: int

    def roots(self, goals: np.ndarray) -> Boxes:
        region = self.problem.region(self.problem.disjuncts.box[goals[:, 0]])
        return Boxes.roots(goals, lower=region.lower, upper=region.upper)

    def expand(self, batch: Boxes, room: int, budget: Budget) -> Outcome[Boxes]:
        batch = self.unrefuted(batch, budget)
        if not len(batch):
            return Outcome(batch)
        disjuncts, middles = batch.goals[:, 0], Box(batch.lower, batch.upper).middle
        outputs = self.problem.graph.evaluate(middles)[-1]
        proposals = self.problem.proposals(disjuncts, middles, outputs)
        widths = self.relative_widths(batch)
        is_stuck = widths.max(1) < _LEAST_WIDTH
        children = self.sliced(batch[~is_stuck], widths[~is_stuck].argmax(1))
        return Outcome(children, disjuncts[is_stuck], proposals)

    def unrefuted(self, batch: Boxes, budget: Budget) -> Boxes:
        graph, disjuncts = self.problem.graph, batch.goals[:, 0]
        wanted = self.problem.disjuncts.form[disjuncts]  # (count, rows)
        boxes = Batch(Box(batch.lower, batch.upper), wanted, budget=budget)
        lower = checked_bound(self.domain, graph, boxes).bounds[graph.output].lower
        margin = self.problem.margins(disjuncts, np.take_along_axis(lower, wanted, 1))
        is_refuted = margin > 0
        return replace(batch, margin=np.fmax(batch.margin, margin[:, None]))[~is_refuted]

    def relative_widths(self, batch: Boxes) -> np.ndarray:
        """(count, inputs) as shares of the root's, so that the inputs' units do not matter."""
        roots = self.roots(batch.goals)
        whole = roots.upper - roots.lower
        return (batch.upper - batch.lower) / np.where(whole > 0, whole, 1)

    def sliced(self, batch: Boxes, axes: np.ndarray) -> Boxes:
        """Neighbours share their cut, so that no point falls between them."""
        cells = np.arange(len(batch)), axes
        cuts = np.linspace(batch.lower[cells], batch.upper[cells], self.slices + 1)
        parts = []
        for start, end in itertools.pairwise(cuts):
            lower, upper = batch.lower.copy(), batch.upper.copy()
            lower[cells], upper[cells] = start, end
            parts.append(replace(batch, lower=lower, upper=upper, share=batch.share / self.slices))
        return Boxes.join(parts)


def worst_first(boxes: Boxes) -> np.ndarray:
    return np.argsort(boxes.margin[:, 0])[: max(_ROUND, len(boxes) // 4)]


@dataclass(frozen=True)
class Slices:
    """Best-first search that cuts the input box into slices."""

    domain: Domain = component("domains", "deeppoly")
    slices: int = 3
    resumes = True

    def __post_init__(self) -> None:
        require(self.slices >= 2, "slices must be 2 or more")

    def suitability(self, task: Task) -> float:
        return 1.0 if task.problem.free_inputs <= _FEW_INPUTS else 0.0

    def run(self, task: Task) -> None:
        problem, key = task.problem, repr(self)
        if key not in task.memory:
            if not problem.region(problem.disjuncts.box[task.open]).is_bounded:
                raise Declined("an input is unbounded")
            slicer = Slicer(problem, self.domain, self.slices)
            task.memory[key] = Search(slicer, task.open[:, None], frontier=BestFirst(worst_first))
        run_search(task, task.memory[key])


@hookimpl
def polypath_stages() -> dict[str, type]:
    return {"slices": Slices}
