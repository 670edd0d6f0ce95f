"""Taking one measure on every input of a data set, for each of some models."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from polypath.api import installed_plugins, machine_budget, numerics
from polypath.arrays import HOST
from polypath.chain import ChainSpec, Step, read_chain
from polypath.data import Dataset, Picture
from polypath.executors import Cluster, Executor, Lost, one_core_each
from polypath.registry import Registry
from polypath.resources import Budget
from polypath.robustness.classifier import Case, Classifier
from polypath.robustness.finding import Finding
from polypath.robustness.preparation import Options, require


@dataclass(frozen=True)
class Measure(ABC):
    kind: ClassVar[type[Finding]]
    classifies: ClassVar[bool] = True  # then it has nothing to measure on a misclassified input
    if_misclassified: ClassVar[dict[str, Any]] = {}
    settings: dict[str, Any]  # the fields that all its findings share; a `target` is the only rival

    def check(self, classifier: Classifier, dataset: Dataset) -> None:
        """Refuse what it cannot measure, before any work is done."""
        with numerics():
            classifier.check(dataset.values[:3])
        name, classes = classifier.model.source, classifier.graph.outputs
        dataset.check_classes(classes, name)
        require(classes > 1 or not self.classifies, name, "two or more outputs", classes)
        target = self.settings.get("target")
        require(target in (None, *range(classes)), "target", f"0 to {classes - 1}", target)

    @abstractmethod
    def __call__(self, case: Case, budget: Budget) -> dict[str, Any]:
        """The other fields."""


def registry_of(options: Options) -> Registry:
    return options.get("registry") or installed_plugins()


def steps_of(chain: ChainSpec, options: Options) -> list[Step]:
    return read_chain(chain, registry_of(options))


@dataclass(frozen=True)
class _Job:
    measure: Measure
    classifiers: list[Classifier]
    pictures: list[Picture | None]
    clip: tuple[float, float]
    timeout: float

    def __call__(self, item: tuple[int, int, np.ndarray, int | None], budget: Budget) -> Any:
        (number, _, values, label), start = item, time.monotonic()
        classifier, target = self.classifiers[number], self.measure.settings.get("target")
        point = values.astype(classifier.dtype).astype(float)
        scores = classifier.scores(point)
        label = int(scores.argmax()) if label is None else label
        others = np.delete(np.arange(len(scores)), label)
        wrong = not (scores[label] > scores[others]).all()
        found: dict[str, Any] = {"label": label, "predicted": int(scores.argmax())}
        rivals = others if target is None else np.array([target])
        case = Case(classifier, point, label, rivals, self.clip, self.pictures[number])
        if target == label:
            found["note"] = "the target is its own label"
        elif wrong and self.measure.classifies:
            found |= self.measure.if_misclassified
            if not case.is_fooled(point):  # another class than the target wins
                found.pop("attacked", None)
        else:
            try:
                with numerics():
                    found |= self.measure(case, budget.within(self.timeout))
            except MemoryError:
                found["note"] = "ran out of memory"
        if (counterexample := found.get("counterexample")) is not None:
            found["counterexample"] = counterexample.reshape(classifier.shape)
            found.setdefault("counterexample_class", winner(classifier, counterexample, rivals))
        return found | {"misclassified": wrong, "seconds": time.monotonic() - start}


def winner(classifier: Classifier, point: np.ndarray, rivals: np.ndarray) -> int:
    return int(rivals[classifier.scores(point)[rivals].argmax()])


def _executor(items: int, options: Options) -> Executor:
    machine = machine_budget(options.get("cores"), None, options.get("device", HOST))
    if address := options.get("cluster"):
        return Cluster(address, replace(machine, cores=options.get("cores") or 1))
    return one_core_each(items, machine)


def study(
    measure: Measure,
    prepared: list[tuple[Classifier, Dataset]],
    options: Options,
    timeout: float | None = None,
) -> list[Any]:
    """The findings, model by model in the order of the inputs. `timeout` is for each."""
    require(timeout is None or timeout > 0, "timeout", "a positive number of seconds", timeout)
    for classifier, dataset in prepared:
        measure.check(classifier, dataset)
    classifiers, datasets = [c for c, _ in prepared], [d for _, d in prepared]
    clip, seconds = options.get("clip") or (-math.inf, math.inf), timeout or math.inf
    job = _Job(measure, classifiers, [dataset.picture for dataset in datasets], clip, seconds)
    count = len(datasets[0].values)

    def items() -> Iterator[tuple[Any, float]]:
        for number, dataset in enumerate(datasets):
            for index, values in enumerate(dataset.values):
                label = None if dataset.labels is None else int(dataset.labels[index])
                yield (number, index, values, label), 2 * seconds + 30

    findings: list[Finding] = []
    early: dict[int, Finding] = {}
    total, tell = count * len(prepared), options.get("progress")
    executor = _executor(total, options)
    for (number, index, values, label), found in executor.map(job, items()):
        classifier, dataset = prepared[number]
        found = {"label": label, "note": found.cause} if isinstance(found, Lost) else found
        named = dataset.folders and found["label"] is not None
        early[number * count + index] = measure.kind(
            model=classifier.model.source,
            index=index,
            input=dataset.names[index],
            is_labelled=dataset.labels is not None,
            label_name=dataset.folders[found["label"]] if named else None,
            original=values.astype(classifier.dtype).reshape(classifier.shape),
            picture=dataset.picture,
            **measure.settings | found,
        )
        while len(findings) in early:
            findings.append(early.pop(len(findings)))
            if tell:
                tell(findings[-1], len(findings), total)
    return findings
