"""Running one job on many items: in this process, in workers on this machine, or on a cluster."""

from polypath.kernels import HOST
from polypath.machine.budget import Budget
from polypath.machine.executors.base import Executor, Here, Job
from polypath.machine.executors.cluster import Cluster
from polypath.machine.executors.local import Local
from polypath.machine.jobs import Lost

__all__ = ["Cluster", "Executor", "Here", "Job", "Local", "Lost", "one_core_each"]


def one_core_each(items: int, machine: Budget) -> Executor:
    """For items that gain more from running side by side than from having several cores."""
    workers = min(items, machine.cores) if machine.device == HOST else 1
    return Here(machine) if workers == 1 else Local.dividing(machine, workers)
