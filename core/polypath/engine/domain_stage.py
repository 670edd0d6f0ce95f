"""Any domain as a stage."""

from dataclasses import dataclass

import numpy as np

from polypath.bounds import Batch, Domain, Estimate, checked_bound, is_large
from polypath.engine.evidence import ByBounds
from polypath.engine.task import Task

_NEURONS = 1 << 19  # in all the boxes of one batch, so that its arrays fit the caches
_MOST_BOXES = 1024


@dataclass(frozen=True)
class DomainStage:
    """Bound each box once."""

    domain: Domain
    runs_to_its_end = True

    def suitability(self, task: Task) -> float:
        return self.domain.suitability(task) if hasattr(self.domain, "suitability") else 1.0

    def run(self, task: Task) -> None:
        groups, neurons = list(task.by_box()), sum(node.size for node in task.graph.nodes)
        step = max(1, min(_MOST_BOXES, _NEURONS // neurons))
        for start in range(0, len(groups), step):
            task.budget.check()
            numbers, members = zip(*groups[start : start + step], strict=True)
            boxes, disjuncts = np.array(numbers), np.concatenate(members)
            owners = np.repeat(np.arange(len(boxes)), list(map(len, members)))
            is_needed = np.zeros((len(boxes), task.graph.outputs), bool)
            is_needed[owners[:, None], task.problem.disjuncts.form[disjuncts]] = True
            wanted = np.argsort(~is_needed, 1, kind="stable")[:, : is_needed.sum(1).max()]
            evidence = ByBounds(boxes, self._bound(task, boxes, wanted))
            task.learn(evidence)
            task.close(disjuncts, evidence)

    def _bound(self, task: Task, boxes: np.ndarray, wanted: np.ndarray) -> Estimate:
        """A large network that has bounds already is far cheaper in its condensed form."""
        known = task.known(boxes)
        if len(boxes) > 1 or not known or not is_large(task.graph, known):
            batch = Batch(task.problem.region(boxes), wanted, known, task.budget)
            return checked_bound(self.domain, task.graph, batch)
        small = task.condensed(int(boxes[0]))
        batch = Batch(small.region, wanted, small.bounds, task.budget)
        return Estimate(small.expand(checked_bound(self.domain, small.graph, batch).bounds, known))
