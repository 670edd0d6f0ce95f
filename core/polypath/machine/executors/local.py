"""Long-lived workers. One that crashes or hangs is replaced, and costs only its item."""

import functools
import importlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from polypath.kernels import HOST, open_device
from polypath.machine.budget import Budget
from polypath.machine.capacity import confined
from polypath.machine.channel import readable
from polypath.machine.executors.base import Here, Job
from polypath.machine.jobs import JobWorker, Lost
from polypath.machine.worker import HAS_WORKERS, can_fork

PATIENCE = 2.0  # seconds past an item's limit, after which its worker counts as hung


def start_worker(job: Job, budget: Budget) -> JobWorker:
    """A fork where that is safe, as it starts at once and with the job's graph compiled."""
    run, warm_up = functools.partial(_run, job, budget), functools.partial(_warm_up, budget.device)
    return JobWorker(run, warm_up, can_fork(budget.device != HOST))


def _warm_up(device: str) -> None:
    importlib.import_module("onnxruntime")  # so that the first item is not charged for it
    open_device(device)


def _run(job: Job, budget: Budget, item: Any) -> Any:
    with confined(budget.memory, budget.cores):
        return job(item, budget)


@dataclass(frozen=True)
class Local:
    workers: int
    budget: Budget  # of each
    patience: float = PATIENCE

    @classmethod
    def dividing(cls, machine: Budget, workers: int, patience: float = PATIENCE) -> "Local":
        cores, memory = max(1, machine.cores // workers), machine.memory // workers
        return cls(workers, replace(machine, cores=cores, memory=memory), patience)

    def map(self, job: Job, items: Iterable[tuple[Any, float]]) -> Iterator[tuple[Any, Any]]:
        if not HAS_WORKERS:
            yield from Here(self.budget).map(job, items)
            return
        items = iter(items)
        team: list[JobWorker] = []
        ended: list[tuple[Any, Any]] = []
        try:
            while True:
                ended += self._hand_out(job, items, team)  # first, so that no worker waits for us
                yield from ended
                if not team:
                    return
                readable([worker.channel for worker in team], min(w.deadline for w in team))
                ended = [(worker.item, outcome) for worker in team for outcome in worker.advance()]
                team = [worker for worker in team if not worker.channel.closed]
        finally:
            for worker in team:
                worker.stop()

    def _hand_out(
        self, job: Job, items: Iterator[tuple[Any, float]], team: list[JobWorker]
    ) -> list[tuple[Any, Lost]]:
        """Keep the whole team busy, and stop those for whom nothing is left.

        It returns the items for which no worker could be started.
        """
        idle, lost = [worker for worker in team if worker.is_idle], []
        while (idle or len(team) < self.workers) and (upcoming := next(items, None)):
            item, seconds = upcoming
            try:
                if not idle:
                    team.append(start_worker(job, self.budget))
            except OSError as error:
                lost.append((item, Lost(False, 0.0, f"no worker could be started: {error}")))
                continue
            (idle.pop() if idle else team[-1]).give(item, seconds + self.patience)
        for worker in idle:
            worker.stop()
            team.remove(worker)
        return lost
