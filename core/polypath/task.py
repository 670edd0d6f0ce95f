"""What a stage works with: its task, and the evidence that it reports back."""

from polypath.engine.evidence import (
    ByBounds,
    ByDuals,
    BySearch,
    BySubtask,
    Evidence,
    InRationals,
    Lemma,
    Trusted,
)
from polypath.engine.problem import Problem, Proposals, Row
from polypath.engine.result import Variable
from polypath.engine.task import Declined, Stage, Task
from polypath.machine.budget import Budget, OutOfTime
from polypath_specs import Disjuncts

__all__ = [
    "Budget",
    "ByBounds",
    "ByDuals",
    "BySearch",
    "BySubtask",
    "Declined",
    "Disjuncts",
    "Evidence",
    "InRationals",
    "Lemma",
    "OutOfTime",
    "Problem",
    "Proposals",
    "Row",
    "Stage",
    "Task",
    "Trusted",
    "Variable",
]
