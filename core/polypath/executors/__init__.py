"""Running one job on many items: in this process, in workers on this machine, or on a cluster."""

from dataclasses import replace

from polypath.executors.base import Executor, Here, Job, Lost
from polypath.executors.local import Local
from polypath.resources import Budget

__all__ = ["Executor", "Here", "Job", "Local", "Lost", "choose_executor", "divided"]


def divided(machine: Budget, workers: int) -> Local:
    cores, memory = max(1, machine.cores // workers), machine.memory // workers
    return Local(workers, replace(machine, cores=cores, memory=memory))


def choose_executor(items: int, machine: Budget) -> Executor:
    """A core for each item, as items do not get in each other's way."""
    workers = min(items, machine.cores)
    return Here(machine) if workers == 1 else divided(machine, workers)
