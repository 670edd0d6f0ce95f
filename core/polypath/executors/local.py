"""Long-lived workers. One that crashes or hangs is replaced, and costs only its item."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from polypath.executors.base import Job, Lost
from polypath.resources import Budget, confine, end_with

_GRACE = 2.0  # seconds past an item's limit, after which its worker counts as hung


def _serve(pipe: Any, job: Job, budget: Budget) -> None:
    if hasattr(os, "setpgid"):  # so that one signal ends a search's own workers too
        os.setpgid(0, 0)
    if parent := multiprocessing.parent_process():
        end_with(parent.sentinel)
    with contextlib.suppress(EOFError, ConnectionError):
        confine(budget.memory)
        pipe.send(None)
        while True:
            item = pipe.recv()
            try:
                outcome = job(item, budget)
            except Exception as error:
                outcome = error
            pipe.send(outcome)


class _Worker:
    def __init__(self, job: Job, budget: Budget) -> None:
        # A fork starts at once, with the job's graph already compiled.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, job, budget), daemon=True)
        with warnings.catch_warnings():  # a worker takes no lock that another thread could hold
            warnings.simplefilter("ignore", DeprecationWarning)
            self.process.start()
        theirs.close()
        self.item, self.started, self.seconds = None, time.monotonic(), 600.0  # while it starts

    @property
    def patience(self) -> float:
        """Seconds until it counts as hung."""
        return self.started + self.seconds + _GRACE - time.monotonic()

    def give(self, item: Any, seconds: float) -> None:
        self.item, self.started, self.seconds = item, time.monotonic(), seconds
        with contextlib.suppress(ConnectionError):  # its end will be noticed on reading
            self.pipe.send(item)

    def outcome(self) -> Any:
        seconds, hung = time.monotonic() - self.started, not self.pipe.poll()
        if not hung:
            with contextlib.suppress(EOFError, ConnectionError):
                return self.pipe.recv()
        self.stop()
        ending = "hung and was replaced" if hung else f"ended with status {self.process.exitcode}"
        if self.item is None:
            raise RuntimeError(f"at its start, a worker {ending}")
        return Lost(hung, seconds, f"its worker {ending}")

    def stop(self) -> None:
        if hasattr(os, "killpg") and self.process.pid and not self.pipe.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.pipe.close()


@dataclass(frozen=True)
class Local:
    workers: int
    budget: Budget  # of each

    def map(self, job: Job, items: Iterable[tuple[Any, float]]) -> Iterator[tuple[Any, Any]]:
        items = iter(items)
        upcoming = next(items, None)
        team: list[_Worker] = []
        try:
            while upcoming or team:
                while upcoming and len(team) < self.workers:
                    team.append(_Worker(job, self.budget))
                patience = min(60, *(worker.patience for worker in team))
                ready = wait([worker.pipe for worker in team], max(0, patience))
                for worker in [w for w in team if w.pipe in ready or w.patience <= 0]:
                    item, outcome = worker.item, worker.outcome()
                    if isinstance(outcome, Exception):
                        raise outcome
                    if upcoming and not worker.pipe.closed:
                        worker.give(*upcoming)
                        upcoming = next(items, None)
                    else:
                        worker.stop()
                        team.remove(worker)
                    if item is not None:
                        yield item, outcome
        finally:
            for worker in team:
                worker.stop()
