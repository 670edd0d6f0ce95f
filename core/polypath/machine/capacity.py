"""The cores and memory that this process may use."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_UNTOUCHED = 48 << 20  # what a thread's stack and BLAS buffer reserve, and hardly use


def available_cores() -> int:
    """Those that it may run on, or as many as its cgroups' quotas pay for."""
    if hasattr(os, "sched_getaffinity"):
        return min([len(os.sched_getaffinity(0)), *_cgroup_cores()])
    return os.cpu_count() or 1


def available_memory() -> int:
    """Most of what the machine, its cgroups and this process's own limits leave free."""
    room = [_kilobytes("/proc/meminfo", "MemAvailable") or 4 << 30, *_cgroup_room()]
    if sys.platform == "linux":
        import resource

        for kind, key in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                room.append(limit - (_kilobytes("/proc/self/status", key) or 0))
    return max(int(0.8 * min(room)), 1 << 20)


@contextlib.contextmanager
def confined(memory: int, cores: int) -> Iterator[None]:
    """Let this process grow by so many bytes, and then get MemoryError rather than be killed.

    This is for processes that polypath has to itself, and works on Linux.
    """
    if sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = (_kilobytes("/proc/self/status", "VmData") or 0) + memory + _UNTOUCHED * (cores + 2)
    if limit < (sys.maxsize if soft == resource.RLIM_INFINITY else soft):
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _kilobytes(path: str, key: str) -> int | None:
    """In bytes, from one of Linux's tables."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        lines = (line for line in file if line.startswith(key.encode()))
        return next((int(line.split()[1]) << 10 for line in lines), None)
    return None


def _cgroups(controller: str) -> Iterator[tuple[int, Path]]:
    """The version and the folder of each cgroup around this process."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            version, root = (1, _CGROUPS / controller) if controllers else (2, _CGROUPS)
            innermost = Path(name.lstrip("/"))
            for group in (innermost, *innermost.parents):
                yield version, root / group


def _cgroup_cores() -> Iterator[int]:
    for version, folder in _cgroups("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # no quota is "max" in 2, and -1 in 1
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                yield math.ceil(quota / period)


def _cgroup_room() -> Iterator[int]:
    """What each cgroup has left, counting the page cache as free."""
    for version, folder in _cgroups("memory"):
        limit = "memory.max" if version == 2 else "memory.limit_in_bytes"
        used = "anon" if version == 2 else "total_rss"
        with contextlib.suppress(OSError, ValueError):
            most = int((folder / limit).read_text())
            words = (folder / "memory.stat").read_text().split()
            yield most - int(words[words.index(used) + 1])
