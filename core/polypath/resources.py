"""The time, cores and memory that a piece of work may use."""

import contextlib
import contextvars
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from polypath.arrays import HOST, free_memory, on_device, put

_UNTOUCHED = 48 << 20  # what a thread's stack and BLAS buffer reserve, and hardly use

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class OutOfTime(Exception):
    """Ends a stage that has nothing to show for part of its work."""


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _kilobytes(path: str, key: str) -> int | None:
    """In bytes, from one of Linux's tables."""
    with contextlib.suppress(OSError), open(path) as file:
        return next((int(line.split()[1]) << 10 for line in file if line.startswith(key)), None)
    return None


def _cgroup_room() -> Iterator[int]:
    """What each cgroup around this process has left, counting the page cache as free."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, kinds, name = line.split(":", 2)
            root, limit, used = (
                ("", "memory.max", "anon")
                if not kinds
                else ("memory", "memory.limit_in_bytes", "total_rss")
            )
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents) if not kinds or "memory" in kinds else ():
                with contextlib.suppress(OSError, ValueError):
                    folder = Path("/sys/fs/cgroup", root, group)
                    most = int((folder / limit).read_text())
                    words = (folder / "memory.stat").read_text().split()
                    yield most - int(words[words.index(used) + 1])


def available_memory() -> int:
    """Most of what the machine, its cgroups and this process's own limits leave free."""
    room = [_kilobytes("/proc/meminfo", "MemAvailable") or 4 << 30, *_cgroup_room()]
    if sys.platform == "linux":
        import resource

        for kind, key in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                room.append(limit - (_kilobytes("/proc/self/status", key) or 0))
    return max(int(0.8 * min(room)), 1 << 20)


def confine(memory: int | None = None) -> int:
    """Let this process grow by so many bytes, and then get MemoryError rather than be killed.

    This is for processes that polypath has to itself. It returns the number, and works on Linux.
    """
    memory = memory or available_memory()
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = (
            (_kilobytes("/proc/self/status", "VmData") or 0)
            + memory
            + _UNTOUCHED * (available_cores() + 1)
        )
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    return memory


def end_with(lifeline: Any) -> None:
    """End this worker process as soon as a pipe or a process's sentinel is ready."""
    from multiprocessing.connection import wait

    def watch() -> None:
        wait([lifeline])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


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
