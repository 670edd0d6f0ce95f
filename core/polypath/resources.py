"""The time, cores and memory that a piece of work may use."""

import contextvars
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class OutOfTime(Exception):
    """Ends a stage that has nothing to show for part of its work."""


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@dataclass(frozen=True)
class Budget:
    deadline: float = math.inf  # on the clock of time.monotonic
    cores: int = 1
    memory: int = 1 << 30  # bytes

    def remaining(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def expired(self) -> bool:
        return time.monotonic() >= self.deadline

    def check(self) -> None:
        if self.expired():
            raise OutOfTime

    def within(self, seconds: float) -> "Budget":
        return replace(self, deadline=min(self.deadline, time.monotonic() + seconds))

    def map(self, function: Callable[[Item], Outcome], items: Sequence[Item]) -> list[Outcome]:
        """Spread over threads, which suits items that spend their time in large array operations."""
        if self.cores == 1 or len(items) < 2:
            return [function(item) for item in items]
        from concurrent.futures import ThreadPoolExecutor

        context = contextvars.copy_context()  # carries NumPy's error settings
        pool = ThreadPoolExecutor(self.cores)
        try:
            return list(pool.map(lambda item: context.copy().run(function, item), items))
        finally:
            pool.shutdown(cancel_futures=True)
