"""Long-lived workers. One that crashes or hangs is replaced, and costs only its item."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import Any

from polypath.arrays import HOST, open_device
from polypath.executors.base import Job, Lost
from polypath.resources import Budget, confine, end_with

_GRACE = 2.0  # seconds past an item's limit, after which its worker counts as hung


def _serve(pipe: Any, job: Job, budget: Budget) -> None:
    if hasattr(os, "setpgid"):  # so that one signal ends a search's own workers too
        os.setpgid(0, 0)
    if parent := multiprocessing.parent_process():
        end_with(parent.sentinel)
    with contextlib.suppress(EOFError, ConnectionError):
        importlib.import_module("onnxruntime")  # so that the first item is not charged for it
        pipe.send(_attempt(open_device, budget.device))
        confine(budget.memory)
        while True:
            pipe.send(_attempt(job, pipe.recv(), budget))
            gc.collect(1)  # a few cycles hold on to the item's arrays


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return error


class Worker:
    def __init__(self, job: Job, budget: Budget, fork: bool = True) -> None:
        # A fork starts at once, with the job's graph already compiled. It cannot inherit a GPU.
        fork &= sys.platform == "linux" and budget.device == HOST
        context: Any = multiprocessing.get_context("fork" if fork else "spawn")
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
        """Waits for it. The first one only says that the worker is ready."""
        hung = not self.pipe.poll(min(max(self.patience, 0), 1e6))
        seconds, outcome = time.monotonic() - self.started, Lost
        with contextlib.suppress(EOFError, ConnectionError):
            outcome = Lost if hung else self.pipe.recv()
        if isinstance(outcome, Exception):
            raise outcome
        if outcome is not Lost:
            return outcome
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

    @classmethod
    def dividing(cls, machine: Budget, workers: int) -> "Local":
        cores, memory = max(1, machine.cores // workers), machine.memory // workers
        return cls(workers, replace(machine, cores=cores, memory=memory))

    def map(self, job: Job, items: Iterable[tuple[Any, float]]) -> Iterator[tuple[Any, Any]]:
        items = iter(items)
        upcoming = next(items, None)
        team: list[Worker] = []
        try:
            while upcoming or team:
                while upcoming and len(team) < self.workers:
                    team.append(Worker(job, self.budget))
                patience = min(60, *(worker.patience for worker in team))
                ready = wait([worker.pipe for worker in team], max(0, patience))
                for worker in [w for w in team if w.pipe in ready or w.patience <= 0]:
                    item, outcome = worker.item, worker.outcome()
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
