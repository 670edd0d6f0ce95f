"""One search over forked processes, as small arrays would only fight over the GIL in threads.

Each worker has a stack of its own. When one runs dry, the coordinator asks another for half of its
stack. Only the coordinator replays points and closes disjuncts.
"""

import os
import signal
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self

import numpy as np

from polypath.resources import Budget, OutOfTime
from polypath.search.frontier import Search

_REPORT_SECONDS = 0.1


def _work(search: Search, budget: Budget, pipe: Connection) -> None:
    asked, reported = False, time.monotonic()
    while True:
        idle = not len(search) or budget.expired()
        if idle:
            pipe.send(("idle", search.visited, (search.waiting, search.stack, search.stuck)))
            search = replace(search, waiting=search.waiting[:0], stack=[], stuck=set(), visited=0)
        while idle or pipe.poll():
            work = pipe.recv()
            asked = work is None  # a request that comes late has been answered by going idle
            if work is not None:
                search.receive(*work)
                idle = False
        if asked and len(search) > 1:
            pipe.send(("half", 0, search.give_half()))
            asked = False
        try:
            proposals = search.step(budget)
        except OutOfTime:
            continue
        if len(proposals[0]) or time.monotonic() > reported + _REPORT_SECONDS:
            pipe.send(("news", search.visited, (len(search), proposals)))
            search.visited, reported = 0, time.monotonic()


class Team:
    def __init__(self, search: Search, budget: Budget) -> None:
        self.search, self.budget = search, budget
        self.processes: dict[Any, int] = {}  # by pipe

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pipe, process in self.processes.items():
            os.kill(process, signal.SIGKILL)
            pipe.close()
        for process in self.processes.values():
            os.waitpid(process, 0)

    def _start(self, search: Search) -> None:
        ours, theirs = Pipe()
        with warnings.catch_warnings():  # a worker takes no lock that another thread could hold
            warnings.simplefilter("ignore", DeprecationWarning)
            process = os.fork()
        if process:
            self.processes[ours] = process
            theirs.close()
            return
        try:
            for pipe in (ours, *self.processes):  # so that a worker notices the coordinator's end
                pipe.close()
            _work(search, self.budget, theirs)
        except Exception as error:
            theirs.send(("error", 0, repr(error)))
        finally:
            os._exit(1)

    def run(
        self,
        workers: int,
        propose: Callable[[np.ndarray, np.ndarray], bool],
        report: Callable[[int, int], None],
    ) -> None:
        """Afterwards the search holds what is still open, unless a proposal was confirmed."""
        search = self.search
        shares = [replace(search, stuck=set(), visited=0)]
        while len(shares) < workers:
            largest = max(shares, key=len)
            waiting, stack = largest.give_half()
            shares.append(replace(largest, waiting=waiting, stack=stack, stuck=set()))
        for share in shares:
            self._start(share)
        busy = dict(zip(self.processes, map(len, shares), strict=True))  # and how much each has
        search.waiting, search.stack = search.waiting[:0], []
        idle: list[Any] = []
        asked: set[Any] = set()
        while busy:
            while len(asked) < len(idle) and (others := busy.keys() - asked):
                asked.add(donor := max(others, key=busy.__getitem__))
                donor.send(None)
            for pipe in wait(list(busy)):
                kind, visited, content = pipe.recv()  # type: ignore[union-attr]
                search.visited += visited
                if kind == "error":
                    raise RuntimeError(f"a worker failed with {content}")
                if kind == "news":
                    busy[pipe], proposals = content
                    if len(proposals[0]) and propose(*proposals):
                        return
                    report(search.visited, sum(busy.values()))
                    continue
                asked.discard(pipe)
                if kind == "half" and idle:
                    busy[taker := idle.pop()] = busy[pipe] // 2
                    taker.send(content)
                    continue
                search.receive(*content[:2])
                if kind == "idle":
                    search.stuck |= content[2]
                    del busy[pipe]
                    if not self.budget.expired():
                        idle.append(pipe)
