"""Taking one measure on every input of a data set, for each of some models."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, TypedDict

import numpy as np

from polypath.api import installed_plugins, machine_budget, numerics
from polypath.arrays import HOST
from polypath.chain import ChainSpec, Step, read_chain
from polypath.data import Dataset, Inputs, Labels, Picture, fit, model_shapes, read_inputs
from polypath.executors import Cluster, Executor, Lost, one_core_each
from polypath.model.sources import ModelSource, as_model
from polypath.registry import Registry
from polypath.resources import Budget
from polypath.robustness.classifier import Case, Classifier, input_shape, normalising
from polypath_specs import InputError

Models = ModelSource | Sequence[ModelSource]


class Options(TypedDict, total=False):
    """The keywords that all measures take. docs/robustness.md describes them."""

    labels: Labels | None
    argmin: bool
    clip: tuple[float, float] | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    limit: int | None
    cores: int | None
    device: str
    cluster: str | None
    registry: Registry | None
    progress: (
        Callable[[Any, int, int], None] | None
    )  # a finding, how many are done, and of how many


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What was measured on one input. What could not be measured is None."""

    model: str
    index: int
    input: str  # its file, or its index again
    label: int | None = None
    label_name: str | None = None
    predicted: int | None = None
    misclassified: bool = False
    counterexample_class: int | None = None
    rests_on: tuple[str, ...] = ()
    note: str = ""
    seconds: float = 0.0
    original: np.ndarray | None = field(
        default=None, repr=False, compare=False
    )  # in the model's shape and type
    counterexample: np.ndarray | None = field(default=None, repr=False, compare=False)
    picture: Picture | None = field(default=None, repr=False, compare=False)

    @property
    def bracket(self) -> tuple[float, float]:
        """The size up to which the label is proved to hold, and that of the counterexample."""
        return 0.0, math.inf

    def as_json(self) -> dict[str, Any]:
        """Without the inputs themselves. JSON has no infinity, so that becomes null."""
        return {f.name: _plain(getattr(self, f.name)) for f in fields(self) if f.repr}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return list(map(_plain, value.tolist()))
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True)
class Measure(ABC):
    kind: ClassVar[type[Finding]]
    classifies: ClassVar[bool] = True  # then it has nothing to measure on a misclassified input
    if_misclassified: ClassVar[dict[str, Any]] = {}
    settings: dict[str, Any]  # the fields that all its findings share; a `target` is the only rival

    def check(self, classifier: Classifier, dataset: Dataset) -> None:
        """Refuse what it cannot measure, before any work is done."""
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


def require(condition: bool, name: str, expected: str, value: object) -> None:
    if not condition:
        raise InputError(name, f"expected {expected}, not {value}")


def _by_channel(name: str, given: Any, dataset: Dataset) -> np.ndarray:
    """(inputs,) from one number, or one for each channel or each input."""
    numbers, spread = np.ravel(np.asarray(given, float)), np.zeros(dataset.values.shape[1])
    require(bool(np.isfinite(numbers).all()), name, "finite numbers", given)
    require(name == "mean" or numbers.min() > 0, name, "positive numbers", given)
    if dataset.picture and len(numbers) == dataset.picture.places.shape[2]:
        spread[dataset.picture.places] = numbers
        return spread
    require(len(numbers) in (1, len(spread)), name, "one number, or one for each channel", given)
    return spread + numbers


def prepare(models: Models, inputs: Inputs, options: Options) -> list[tuple[Classifier, Dataset]]:
    """Each model, compiled and checked, with the inputs as it takes them."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    clip, mean, std = options.get("clip"), options.get("mean"), options.get("std")
    require(not clip or -math.inf < clip[0] < clip[1] < math.inf, "clip", "LOW below HIGH", clip)
    source = read_inputs(inputs, options.get("labels"), options.get("limit"))
    shapes, prepared = model_shapes(source), []
    names: set[str] = set()
    for number, given in enumerate(models if isinstance(models, list | tuple) else [models], 1):
        model = as_model(given, [[shape] for shape in shapes])
        if model.source in names:
            model = replace(model, source=f"{model.source} ({number})")
        names.add(model.source)
        shape = input_shape(model, shapes)
        dataset = fit(source, shape, model.source, clip, options.get("limit"))
        if mean is not None or std is not None:
            shift = _by_channel("mean", 0 if mean is None else mean, dataset)
            scale = _by_channel("std", 1 if std is None else std, dataset)
            model = normalising(model, shift.reshape(shape), scale.reshape(shape))
        classifier = Classifier(model, shape, options.get("argmin", False), options.get("registry"))
        with numerics():
            classifier.check(dataset.values[:3])
        prepared.append((classifier, dataset))
    return prepared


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
