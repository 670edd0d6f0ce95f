"""One query on its way through a worker, and what is known of it at any moment."""

import functools
import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from polypath.compile.loading import Networks, QuerySource, load_models
from polypath.engine.result import Result, StageReport, Verdict
from polypath.engine.run import Progress
from polypath.machine.budget import Budget
from polypath.machine.calls import call, call_beside_torch, calls_stay_here, can_fork_beside_torch
from polypath.machine.jobs import Lost
from polypath.machine.news import tell
from polypath.model.files import Model
from polypath.model.nnet import NnetUnits
from polypath.model.sources import is_large_module, is_module
from polypath_specs import Query, read_query

Outcome = TypeVar("Outcome")
Work = Callable[[Query, dict[str | None, Model]], Outcome]

_NOTE_SECONDS = 0.05  # between two notes that only the record hears


@dataclass(frozen=True)
class QueryRead:
    """The first news of any work on a query."""

    version: str
    tensors: tuple[str, ...]  # the names that it declares


def call_on_models(
    work: Work[Outcome],
    query: QuerySource,
    network: Networks,
    nnet_units: NnetUnits | None,
    budget: Budget,
    here: bool,
) -> Outcome | Lost:
    """Read a query and its models and do some work on them, all in a worker and within the budget.

    A PyTorch module is the user's live code, which only a new fork has as it is now. One that is
    small is exported sooner in this process, as is any where there can be no fork.
    """
    sources = network.values() if isinstance(network, Mapping) else [network]
    modules = [] if here or calls_stay_here() else list(filter(is_module, sources))
    work_on_models = functools.partial(_load_and_work, work, query, network, nnet_units)
    if any(map(is_large_module, modules)) and can_fork_beside_torch(budget):
        return call_beside_torch(work_on_models, budget)
    if modules:
        query, models = load_models(query, network, nnet_units)
        exported = models.get(None) or models
        work_on_models = functools.partial(_load_and_work, work, query, exported, nnet_units)
    return call(work_on_models, budget, here)


def _load_and_work(
    work: Work[Outcome], query: QuerySource, network: Networks, nnet_units: NnetUnits | None
) -> Outcome:
    if isinstance(query, str | os.PathLike):
        query = read_query(query)
    if isinstance(query, Query):
        tell(QueryRead(query.version, tuple(tensor.name for tensor in query.declarations)))
    else:  # a Property
        tell(QueryRead("1.0", ("X", "Y")))
    return work(*load_models(query, network, nnet_units))


class Reporter:
    """A worker's side of the record. It serves as the chain's `progress`."""

    def __init__(self, every_note: bool) -> None:
        self.every_note, self.last_note = every_note, -math.inf

    def __call__(self, stage: str, news: Any) -> None:
        if isinstance(news, str) and news and not self.every_note:
            if time.monotonic() < self.last_note + _NOTE_SECONDS:
                return
            self.last_note = time.monotonic()
        tell((stage, news))


class Record:
    """Hears a worker's news, so that there is an answer even if the worker never gives one."""

    def __init__(self, progress: Progress | None = None) -> None:
        self.progress, self.start = progress, time.monotonic()
        self.version = ""
        self.tensors: tuple[str, ...] = ()
        self.interim: Result | None = None  # the worker's latest account of how far it has got
        self.ended: list[StageReport] = []
        self.current: dict[str, StageReport] = {}  # by name; several, if they take turns
        self.running, self.heard = "", self.start  # a stage that has not ended, and its last news

    def hear(self, message: QueryRead | Result | tuple[str, str | StageReport]) -> None:
        if isinstance(message, QueryRead):
            self.version, self.tensors = message.version, message.tensors
        elif isinstance(message, Result):
            self.interim = message
        else:
            self._hear_of_stage(*message)
            if self.progress:
                self.progress(*message)

    def _hear_of_stage(self, name: str, news: str | StageReport) -> None:
        self._count_time()
        if isinstance(news, StageReport):
            self.ended.append(news)
            self.current, self.running = {}, ""
        else:
            earlier = self.current.get(name, StageReport(name, 0.0, None))
            self.current[name], self.running = replace(earlier, note=news), name

    def _count_time(self) -> None:
        """What has passed since the last news goes to the running stage."""
        since, self.heard = self.heard, time.monotonic()
        if stage := self.current.get(self.running):
            self.current[self.running] = replace(stage, seconds=stage.seconds + self.heard - since)

    def cut_short(self, verdict: Verdict, reason: str) -> Result:
        """The answer, if the work ends now for this reason."""
        self._count_time()
        result = Result(verdict) if self.interim is None else self.interim
        stages = list(self.ended)
        left = len(result.open_bounds) or (stages[-1].open_disjuncts if stages else None)
        for stage in self.current.values():
            note = f"{stage.note}; stopped" if stage.name == self.running else stage.note
            stages.append(replace(stage, open_disjuncts=left, note=note.removeprefix("; ")))
        failures = dict.fromkeys(stage.failure for stage in stages if stage.failure)
        return replace(
            result,
            verdict=verdict,
            reason=reason if reason == result.reason else "; ".join([*failures, reason]),
            stages=tuple(stages),
            seconds=time.monotonic() - self.start,
            query_version=self.version,
        )

    def after_loss(self, lost: Lost) -> Result:
        if not lost.hung:
            cause = f"the verifier's process died, perhaps for lack of memory: {lost.cause}"
            return self.cut_short("unknown", cause)
        if self.interim is not None:
            return self.cut_short("timed-out", self.interim.reason)
        if self.ended or self.current:
            return self.cut_short("timed-out", "try a longer --timeout")
        place = "the time ran out in reading and compiling the query and its models"
        return self.cut_short("timed-out", f"{place}; try a longer --timeout")
