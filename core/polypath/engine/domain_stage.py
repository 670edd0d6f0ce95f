"""Any domain as a stage."""

from dataclasses import dataclass

import numpy as np

from polypath.bounds import Batch, Domain, checked_bound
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
            batch = Batch(task.problem.region(boxes), wanted, task.known(boxes), task.budget)
            evidence = ByBounds(boxes, checked_bound(self.domain, task.graph, batch))
            task.learn(evidence)
            task.close(disjuncts, evidence)
