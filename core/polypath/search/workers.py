"""One search over forked processes, as small arrays would only fight over the GIL in threads.

Each worker has a stack of its own. When one runs dry, the coordinator asks another for half of its
stack. Only the coordinator replays points and closes disjuncts.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np

from polypath.machine.budget import Budget, OutOfTime
from polypath.machine.capacity import confined
from polypath.machine.channel import Channel, readable
from polypath.machine.worker import Worker
from polypath.search.frontier import Search

_REPORT_SECONDS = 0.03


def _work(search: Search, budget: Budget, pipe: Channel) -> None:
    """Orders are "share", "stop", or sub-problems to work on."""
    order, reported = None, time.monotonic()
    while True:
        if not len(search) or order == "stop" or budget.expired():
            pipe.send(("idle", search.visited, (search.waiting, search.stack, search.stuck)))
            search = replace(search, waiting=search.waiting[:0], stack=[], stuck=set(), visited=0)
            while isinstance(order := pipe.receive(), str):
                pass  # going idle has answered it
            search.receive(*order)
            continue
        if order == "share" and len(search) > 1:
            pipe.send(("half", 0, search.give_half()))
            order = None
        with contextlib.suppress(OutOfTime):
            proposals = search.step(budget)
            if len(proposals[0]) or time.monotonic() > reported + _REPORT_SECONDS:
                pipe.send(("news", search.visited, (len(search), proposals)))
                search.visited, reported = 0, time.monotonic()
        while order != "stop" and pipe.has_message():
            order = pipe.receive()


def _main(search: Search, budget: Budget, pipe: Channel) -> None:
    try:
        with confined(budget.memory, budget.cores):
            _work(search, budget, pipe)
    except Exception as error:
        pipe.send(("error", 0, None if isinstance(error, MemoryError) else repr(error)))


class Team:
    def __init__(self, search: Search, budget: Budget) -> None:
        self.search, self.budget = search, budget
        self.workers: list[Worker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:  # all at once, as each takes a moment to go
            worker.kill()
        for worker in self.workers:
            worker.stop()

    def run(
        self,
        workers: int,
        propose: Callable[[np.ndarray, np.ndarray], bool],
        going_on: Callable[[int], bool],
        overall: Budget,
    ) -> None:
        """Afterwards the search holds what is still open.

        Once a proposal is confirmed or the `overall` time is up nobody will ask for that, and all
        its disjuncts count as unfinished instead.
        """
        search, stuck = self.search, set(self.search.stuck)
        shares = [replace(search, stuck=set(), visited=0)]
        search.stuck = set(search.unfinished().tolist())
        while len(shares) < workers:
            largest = max(shares, key=len)
            waiting, stack = largest.give_half()
            shares.append(replace(largest, waiting=waiting, stack=stack, stuck=set()))
        for share in shares:
            self.workers.append(Worker(functools.partial(_main, share, self.budget), fork=True))
        search.waiting, search.stack = search.waiting[:0], []
        # Each worker that has sub-problems, and how many.
        busy = {w.channel: len(share) for w, share in zip(self.workers, shares, strict=True)}
        idle: list[Channel] = []
        asked: set[Channel] = set()
        stopping = False
        while busy:
            while not stopping and len(asked) < len(idle) and (others := busy.keys() - asked):
                asked.add(donor := max(others, key=busy.__getitem__))
                donor.send("share")
            ready = readable(busy, overall.deadline)
            overall.check()
            for pipe in ready:
                kind, visited, content = pipe.receive()
                search.visited += visited
                if kind == "error":
                    raise (
                        RuntimeError(f"a worker failed with {content}") if content else MemoryError
                    )
                if kind == "news":
                    busy[pipe], proposals = content
                    if len(proposals[0]) and propose(*proposals):
                        return
                elif kind == "half" and idle and not stopping:
                    busy[taker := idle.pop()] = busy[pipe] // 2
                    taker.send(content)
                else:
                    search.receive(*content[:2])
                if kind != "news":
                    asked.discard(pipe)
                if kind == "idle":
                    stuck |= content[2]
                    del busy[pipe]
                    idle.append(pipe)
            if not stopping and (stopping := not going_on(sum(busy.values()) + len(search))):
                for pipe in busy:
                    pipe.send("stop")
        search.stuck = stuck
