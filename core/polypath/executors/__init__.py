"""Running one job on many items: in this process, in workers on this machine, or on a cluster."""

from polypath.executors.base import Executor, Here, Job, Lost
from polypath.executors.cluster import Cluster
from polypath.executors.local import Local

__all__ = ["Cluster", "Executor", "Here", "Job", "Local", "Lost"]
