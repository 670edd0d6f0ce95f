"""One search over forked processes, as small arrays would only fight over the GIL in threads.

Each worker has a frontier of its own. When one runs dry, the coordinator asks another for half of
its frontier. Only the coordinator replays points and closes disjuncts.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from polypath.machine.budget import Budget, OutOfTime
from polypath.machine.capacity import confined
from polypath.machine.channel import Channel, readable
from polypath.machine.worker import Worker
from polypath.search.frontier import Remainder
from polypath.search.loop import Search, Share
from polypath.task import Lemma, Proposals

_REPORT_SECONDS = 0.05
_REPORT_COST = 30  # reports take at most one part in so many of the time

Order = Literal["share", "stop"] | Share


@dataclass(frozen=True)
class _Report:
    """From a worker. Its counts and findings are those since its last report."""

    visited: int
    left: int  # the sub-problems that it keeps; with none, it waits for more
    remainder: Remainder  # of those
    given: Share | None  # half of them if it was asked, or all if it has stopped
    proposals: Proposals | None
    stuck: set[int] = field(default_factory=set)
    lemmas: list[Lemma] = field(default_factory=list)


class _Member:
    """A worker's side."""

    def __init__(self, search: Search, channel: Channel) -> None:
        self.search, self.channel = search, channel
        self.order: Order | None = None
        self.next_report = time.monotonic() + _REPORT_SECONDS

    def work(self, budget: Budget) -> None:
        while True:
            with contextlib.suppress(OutOfTime):
                self.search.run(budget, self.going_on, lambda offer: self.report(proposals=offer))
            self.report(given=self.search.give_all())
            while isinstance(order := self.channel.receive(), str):
                pass  # going idle has answered it
            self.search.receive(order)
            self.order = None

    def going_on(self) -> bool:
        while self.order != "stop" and self.channel.has_message():
            self.order = self.channel.receive()
        if self.order == "share" and len(self.search) > 1:
            self.report(given=self.search.give_half())
            self.order = None
        elif time.monotonic() > self.next_report:
            self.report()
        return self.order != "stop"

    def report(self, given: Share | None = None, proposals: Proposals | None = None) -> None:
        search, start = self.search, time.monotonic()
        findings = (search.stuck, search.lemmas)
        state = (search.visited, len(search), search.remainder())
        self.channel.send(_Report(*state, given, proposals, *findings))
        search.visited, search.stuck, search.lemmas = 0, set(), []
        self.next_report = start + max(_REPORT_SECONDS, _REPORT_COST * (time.monotonic() - start))


def _serve(search: Search, budget: Budget, channel: Channel) -> None:
    try:
        with confined(budget.memory, budget.cores):
            _Member(search, channel).work(budget)
    except Exception as error:
        is_memory = isinstance(error, MemoryError)
        channel.send(
            MemoryError() if is_memory else RuntimeError(f"a worker failed with {error!r}")
        )


class Team:
    """The coordinator's side."""

    def __init__(self, search: Search, budget: Budget) -> None:
        self.search, self.budget = search, budget
        self.workers: list[Worker] = []
        self.busy: dict[Channel, tuple[int, Remainder]] = {}  # with what each has left
        self.idle: list[Channel] = []
        self.asked: set[Channel] = set()  # for half of what they have
        self.is_stopping = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:  # all at once, as each takes a moment to go
            worker.kill()
        for worker in self.workers:
            worker.stop()

    def run(
        self,
        propose: Callable[[Proposals], bool],
        going_on: Callable[[int, Callable[[], Remainder]], bool],
    ) -> None:
        """Afterwards the search holds what is still open, unless it is no longer whole.

        Once a proposal is confirmed or the time is up, nobody will ask for that.
        """
        was_whole = self.search.is_whole
        self._start()
        while self.busy:
            self._ask_for_work()
            ready = readable(self.busy, self.budget.deadline)
            self.budget.check()
            for channel in ready:
                if isinstance(report := channel.receive(), Exception):
                    raise report
                if report.proposals and propose(report.proposals):
                    return
                self._take(channel, report)
            left = len(self.search) + sum(count for count, _ in self.busy.values())
            if not going_on(left, self._remainder) and not self.is_stopping:
                self.is_stopping = True
                for channel in self.busy:
                    channel.send("stop")
        self.search.is_whole = was_whole

    def _start(self) -> None:
        cores, shares = self.budget.cores, [self._holding(self.search.give_all())]
        self.search.is_whole = False
        while len(shares) < cores:
            shares.append(self._holding(max(shares, key=len).give_half()))
        each = replace(self.budget, cores=1, memory=self.budget.memory // cores)
        for share in shares:
            self.workers.append(Worker(functools.partial(_serve, share, each), fork=True))
            self.busy[self.workers[-1].channel] = len(share), share.remainder()

    def _holding(self, share: Share) -> Search:
        search = self.search.emptied()
        search.receive(share)
        return search

    def _ask_for_work(self) -> None:
        while not self.is_stopping and len(self.asked) < len(self.idle):
            if not (others := self.busy.keys() - self.asked):
                return
            self.asked.add(donor := max(others, key=lambda channel: self.busy[channel][0]))
            donor.send("share")

    def _take(self, channel: Channel, report: _Report) -> None:
        self.search.visited += report.visited
        self.search.stuck |= report.stuck
        self.search.lemmas += report.lemmas
        self.busy[channel] = report.left, report.remainder
        if report.given is None:
            return
        self.asked.discard(channel)
        if report.left and self.idle and not self.is_stopping:
            given = self._holding(report.given)
            self.busy[taker := self.idle.pop()] = len(given), given.remainder()
            taker.send(report.given)
        else:
            self.search.receive(report.given)
        if not report.left:
            del self.busy[channel]
            self.idle.append(channel)

    def _remainder(self) -> Remainder:
        parts = [remainder for _, remainder in self.busy.values()]
        return Remainder.total([self.search.remainder(), *parts])
