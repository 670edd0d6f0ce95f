"""The time, cores and memory that a piece of work may use."""

import contextvars
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from polypath.kernels import HOST, check_device, free_memory, on_device, put
from polypath.machine.capacity import available_cores, available_memory
from polypath_specs import InputError

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class OutOfTime(Exception):
    """Ends a stage that has nothing to show for part of its work."""


@dataclass(frozen=True)
class Budget:
    deadline: float = math.inf  # on the clock of time.monotonic
    cores: int = 1
    memory: int = 1 << 30  # bytes
    device: str = HOST

    def offloads(self, is_large: bool) -> bool:
        """Whether work goes to the device. Small work is done before a GPU would have begun."""
        return self.device == "torch" or (is_large and self.device != HOST)

    def put(self, array: np.ndarray) -> np.ndarray:
        return put(array, self.device)

    def room(self, like: np.ndarray) -> int:
        """The bytes to plan with, where this array is."""
        return (on_device(like) and free_memory(self.device)) or self.memory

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
        """Spread over threads, which suits items that spend their time on large arrays."""
        if self.cores == 1 or len(items) < 2:
            return [function(item) for item in items]
        from concurrent.futures import ThreadPoolExecutor

        context = contextvars.copy_context()  # carries NumPy's error settings
        pool = ThreadPoolExecutor(self.cores)
        try:
            return list(pool.map(lambda item: context.copy().run(function, item), items))
        finally:
            pool.shutdown(cancel_futures=True)


def machine_budget(cores: int | None, memory: int | None = None, device: str = HOST) -> Budget:
    check_device(device)
    if cores is not None and cores < 1:
        raise InputError("cores", f"expected 1 or more, not {cores}")
    if memory is not None and memory < 0:
        raise InputError("memory", f"expected a number of bytes, not {memory}")
    return Budget(math.inf, cores or available_cores(), memory or available_memory(), device)
