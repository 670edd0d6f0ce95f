"""Taking one measure on every input of a data set, for each of some models."""

import functools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from polypath.api import has_own_plugins
from polypath.data import Dataset, Picture
from polypath.kernels import HOST
from polypath.machine.budget import Budget, OutOfTime, machine_budget
from polypath.machine.calls import call, calls_stay_here
from polypath.machine.executors import Cluster, Executor, Here, Local, Lost
from polypath.machine.jobs import GRACE
from polypath.machine.news import listening, tell
from polypath.machine.numerics import numerics
from polypath.machine.worker import can_fork
from polypath.robustness.classifier import Case, Classifier
from polypath.robustness.finding import Finding
from polypath.robustness.measure import OUT_OF_MEMORY, TIMED_OUT, Fields, Measure, note_on, winner
from polypath.robustness.preparation import Clock, Loaded, Options

_OWN_TARGET = "the target is its own label"
_SHOWN = ("certified", "attacked", "proved", "failing")  # on a terminal, as they improve


class _Item(NamedTuple):
    place: int  # among all the findings
    model: int
    values: np.ndarray
    label: int | None
    seconds: float


class _News(NamedTuple):
    place: int
    fields: Fields
    is_final: bool = False


@dataclass(frozen=True)
class _Job:
    """The measure on one input."""

    measure: Measure
    classifiers: list[Classifier]
    pictures: list[Picture | None]
    clip: tuple[float, float]

    def __call__(self, item: _Item, budget: Budget) -> Fields:
        start, budget = time.monotonic(), budget.within(item.seconds)
        classifier, target = self.classifiers[item.model], self.measure.settings.get("target")
        point = item.values.astype(classifier.dtype).astype(float)
        scores = classifier.scores(point)
        label = int(scores.argmax()) if item.label is None else item.label
        others = np.delete(np.arange(len(scores)), label)
        wrong = not (scores[label] > scores[others]).all()
        rivals = others if target is None else np.array([target])
        case = Case(classifier, point, label, rivals, self.clip, self.pictures[item.model])
        found: Fields = {"label": label, "predicted": int(scores.argmax()), "misclassified": wrong}

        def update(fields: Fields) -> None:
            found.update(fields, seconds=time.monotonic() - start)
            if (counterexample := fields.get("counterexample")) is not None:
                found["counterexample"] = counterexample.reshape(classifier.shape)
                if "counterexample_class" not in fields:
                    found["counterexample_class"] = winner(classifier, counterexample, rivals)

        def keep(fields: Fields) -> None:
            update(fields)
            tell(_News(item.place, dict(found)))

        if target == label:
            update({"note": _OWN_TARGET})
        elif wrong and self.measure.classifies:
            update(self.measure.if_misclassified)
            if not case.is_fooled(point):  # another class than the target wins
                found.pop("attacked", None)
        else:
            keep({})
            try:
                with numerics():
                    update(self.measure(case, budget, keep))
            except MemoryError:
                update({"note": OUT_OF_MEMORY})
            except OutOfTime:
                update({"note": TIMED_OUT})
        return found


@dataclass(frozen=True)
class _Schedule:
    """Each input has `seconds`, less its share of what loading, compiling and overruns took."""

    seconds: float
    deadline: float  # of the last input
    workers: int

    def allot(self, inputs_left: int) -> float:
        turns = math.ceil(inputs_left / self.workers)
        return min(self.seconds, max(self.deadline - time.monotonic(), 0) / turns)


def _run(job: _Job, datasets: list[Dataset], executor: Executor, schedule: _Schedule) -> None:
    """Compile each model once, and then tell the fields of every finding."""
    for classifier, dataset in zip(job.classifiers, datasets, strict=True):
        job.measure.check(classifier, dataset)
        classifier.logits  # noqa: B018  (here, so that every forked worker inherits it)
    count = len(datasets[0].values)
    total = count * len(datasets)

    def items() -> Iterator[tuple[_Item, float]]:
        for place in range(total):
            model, index = divmod(place, count)
            dataset, seconds = datasets[model], schedule.allot(total - place)
            item = _Item(place, model, dataset.values[index], _label(dataset, index), seconds)
            yield item, seconds

    for item, found in executor.map(job, items()):
        if isinstance(found, Lost):
            latest = found.latest.fields if isinstance(found.latest, _News) else {}
            found = latest | {"note": note_on(found), "seconds": found.seconds}
        tell(_News(item.place, found, is_final=True))


def _label(dataset: Dataset, index: int) -> int | None:
    return None if dataset.labels is None else int(dataset.labels[index])


class _Collector:
    """Makes findings of the news, and hands them to `progress` in the order of the inputs."""

    def __init__(self, measure: Measure, loaded: list[Loaded], options: Options) -> None:
        self.measure, self.loaded, self.progress = measure, loaded, options.get("progress")
        self.count = len(loaded[0].dataset.values)
        self.total = self.count * len(loaded)
        self.findings: list[Finding] = []
        self.waiting: dict[int, _News] = {}  # the latest on each input that has no finding yet
        self.heard: dict[int, float] = {}  # and when

    def hear(self, news: _News) -> None:
        self.waiting[news.place], self.heard[news.place] = news, time.monotonic()
        if not news.is_final and news.place == len(self.findings):
            tell(f"input {news.place % self.count}: {_status(news.fields)}")
        place = len(self.findings)
        while place in self.waiting and self.waiting[place].is_final:
            self._add(self.waiting.pop(place).fields)
            del self.heard[place]
            place += 1

    def cut_short(self, note: str) -> None:
        """Every input that is left gets what is known of it."""
        while len(self.findings) < self.total:
            place = len(self.findings)
            fields: Fields = {"note": f"{note} before this input was reached"}
            if news := self.waiting.get(place):
                seconds = news.fields["seconds"] + time.monotonic() - self.heard[place]
                fields = news.fields | {"note": note, "seconds": seconds}
            self.hear(_News(place, fields, is_final=True))

    def _add(self, fields: Fields) -> None:
        model, index = divmod(len(self.findings), self.count)
        classifier, dataset = self.loaded[model].classifier, self.loaded[model].dataset
        stored = None
        if isinstance(classifier, Classifier):
            stored = dataset.stored_input(index, classifier.shape, classifier.dtype)
        fields = {"label": _label(dataset, index)} | fields
        if fields.get("note") != _OWN_TARGET:
            fields = self.measure.if_unmeasured | fields
        finding = self.measure.kind(
            model=self.loaded[model].name,
            index=index,
            input=dataset.names[index],
            is_labelled=dataset.labels is not None,
            label_name=dataset.class_name(fields["label"]),
            predicted_name=dataset.class_name(fields.get("predicted")),
            counterexample_name=dataset.class_name(fields.get("counterexample_class")),
            class_names=dataset.class_names,
            stored_input=stored,
            picture=dataset.picture,
            **self.measure.settings | fields,
        )
        self.findings.append(finding)
        if self.progress:
            self.progress(finding, len(self.findings), self.total)


def _status(fields: Fields) -> str:
    names = [name for name in _SHOWN if fields.get(name) is not None]
    return ", ".join(f"{name} {fields[name]:.4g}" for name in names) or "at work"


def _executor(items: int, machine: Budget, options: Options, here: bool) -> tuple[Executor, int]:
    """And how many items it runs at once."""
    if address := options.get("cluster"):
        return Cluster(address, replace(machine, cores=options.get("cores") or 1)), 1
    workers = min(items, machine.cores)
    if items == 1 or machine.device != HOST or (here and (workers == 1 or not can_fork())):
        return Here(machine), 1
    # Even a single worker is of use: if it has to be killed, the next input gets a new one.
    return Local.dividing(machine, workers, GRACE), workers


def measure_all(
    measure: Measure, loaded: list[Loaded], options: Options, clock: Clock
) -> list[Any]:
    """The findings, model by model in the order of the inputs."""
    collector = _Collector(measure, loaded, options)
    for entry in loaded:
        if isinstance(entry.classifier, Lost) and entry.classifier.hung:
            collector.cut_short(TIMED_OUT)
            return collector.findings
    classifiers = [entry.pair[0] for entry in loaded]
    datasets = [entry.dataset for entry in loaded]
    clip = options.get("clip") or (-math.inf, math.inf)
    job = _Job(measure, classifiers, [dataset.picture for dataset in datasets], clip)
    machine = machine_budget(options.get("cores"), None, options.get("device", HOST))
    here = has_own_plugins(options.get("registry")) or measure.has_own_code or calls_stay_here()
    executor, workers = _executor(collector.total, machine, options, here)
    deadline = clock.deadline(collector.total, workers)
    if isinstance(executor, Cluster):  # its workers may come and go, and have the devices
        deadline, machine = math.inf, replace(machine, device=HOST)
    schedule = _Schedule(clock.seconds, deadline, workers)
    run = functools.partial(_run, job, datasets, executor, schedule)
    try:
        with listening(collector.hear):
            lost = call(run, replace(machine, deadline=deadline), here)
    except MemoryError:
        collector.cut_short(OUT_OF_MEMORY)
    else:
        if lost:
            collector.cut_short(note_on(lost))
    return collector.findings
