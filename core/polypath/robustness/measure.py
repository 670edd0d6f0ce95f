"""What every measure of robustness does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from polypath.data import Dataset
from polypath.engine.chain import ChainSpec, Step, read_chain
from polypath.machine.budget import Budget
from polypath.machine.executors import Lost
from polypath.machine.numerics import numerics
from polypath.plugin.registry import Registry, installed_plugins
from polypath.robustness.classifier import Case, Classifier
from polypath.robustness.finding import Finding
from polypath.robustness.preparation import Options, require

Fields = dict[str, Any]  # of a finding
Keep = Callable[[Fields], None]

TIMED_OUT = "timed out"
OUT_OF_MEMORY = "ran out of memory"

_COMPARED = 3  # inputs on which the graph is compared with onnxruntime; a misreading shows on any


@dataclass(frozen=True)
class Measure(ABC):
    kind: ClassVar[type[Finding]]
    classifies: ClassVar[bool] = True  # then it has nothing to measure on a misclassified input
    if_misclassified: ClassVar[dict[str, Any]] = {}
    if_unmeasured: ClassVar[dict[str, Any]] = {}
    settings: dict[str, Any]  # the fields that all its findings share; a `target` is the only rival

    def check(self, classifier: Classifier, dataset: Dataset) -> None:
        """Refuse what it cannot measure, before any work is done."""
        with numerics():
            classifier.check(dataset.values[:_COMPARED])
        name, classes = classifier.model.source, classifier.graph.outputs
        dataset.check_classes(classes, name)
        require(classes > 1 or not self.classifies, name, "two or more outputs", classes)
        target = self.settings.get("target")
        require(target in (None, *range(classes)), "target", f"0 to {classes - 1}", target)

    @abstractmethod
    def __call__(self, case: Case, budget: Budget, keep: Keep) -> Fields:
        """The other fields. Those last given to `keep` stand in for them if it is cut short."""

    @property
    def has_own_code(self) -> bool:
        """Whether it calls a function of the user's."""
        return False


def registry_of(options: Options) -> Registry:
    return options.get("registry") or installed_plugins()


def steps_of(chain: ChainSpec, options: Options) -> list[Step]:
    return read_chain(chain, registry_of(options))


def winner(classifier: Classifier, point: np.ndarray, rivals: np.ndarray) -> int:
    return int(rivals[classifier.scores(point)[rivals].argmax()])


def joined(notes: Iterable[str]) -> str:
    """Each of them once, without the empty ones."""
    return "; ".join(note for note in dict.fromkeys(notes) if note)


def note_if_late(budget: Budget) -> str:
    return TIMED_OUT if budget.expired() else ""


def note_on(lost: Lost) -> str:
    return TIMED_OUT if lost.hung else lost.cause
