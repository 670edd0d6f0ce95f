"""What every executor does."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from polypath.kernels import open_device
from polypath.machine.budget import Budget

# Gets an item, and the cores and memory that it may use. A worker receives it once, and keeps it.
Job = Callable[[Any, Budget], Any]


class Executor(Protocol):
    def map(self, job: Job, items: Iterable[tuple[Any, float]]) -> Iterator[tuple[Any, Any]]:
        """Each item with its outcome, as they end. What a job raises is raised here.

        An item comes with the seconds that it may take. Only a few are drawn ahead of their turn.
        """


@dataclass(frozen=True)
class Here:
    """One item after the other, in this process."""

    budget: Budget

    def map(self, job: Job, items: Iterable[tuple[Any, float]]) -> Iterator[tuple[Any, Any]]:
        open_device(self.budget.device)
        return ((item, job(item, self.budget)) for item, _ in items)
