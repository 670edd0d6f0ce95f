"""One function call in a worker, which is killed if it runs past its deadline.

A worker is kept for a while after its call, as the next would otherwise pay again for imports.
"""

import atexit
import contextlib
import importlib
import io
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import PurePath
from types import FunctionType
from typing import Any, TypeVar

from polypath.kernels import HOST, open_device
from polypath.machine.budget import Budget
from polypath.machine.capacity import confined
from polypath.machine.channel import readable
from polypath.machine.jobs import GRACE, JobWorker, Lost
from polypath.machine.worker import HAS_WORKERS, can_fork, is_worker
from polypath_specs import InputError

Outcome = TypeVar("Outcome")

_FORK_IDLE_SECONDS = 3.0  # a fork is soon made again, and holds on to memory that its parent frees
_INTERPRETER_IDLE_SECONDS = 120.0
_MOST_PICKLED = 16 << 20  # bytes; larger arguments reach a new fork sooner, and without a copy
# These name a process's open files, as with <(command) in a shell. Only a new fork has the same.
_PRIVATE_PATHS = ("/dev/fd/", "/dev/stdin", "/proc/self/")
_WARM_MODULES = ("onnxruntime", "polypath.api")  # a clean interpreter needs them for any call

_stays_here: ContextVar[bool] = ContextVar("stays_here", default=False)
# By device. Threads share these without a lock, as `pop` and `append` are atomic.
_kept: dict[str, list[JobWorker]] = {}


@contextlib.contextmanager
def in_this_process() -> Iterator[None]:
    """Calls within it use no worker, so that a debugger or a profiler sees their work.

    Their time limit is then checked only between pieces of work, and their memory is not limited.
    """
    token = _stays_here.set(True)
    try:
        yield
    finally:
        _stays_here.reset(token)


def calls_stay_here() -> bool:
    return _stays_here.get() or is_worker() or not HAS_WORKERS


def call(function: Callable[[], Outcome], budget: Budget, here: bool = False) -> Outcome | Lost:
    """What the function returns, or else how its worker was lost.

    What it raises is raised here, and what it tells is told here. It runs in this process if `here`
    says so, if this is a worker already, or if no worker can be had.
    """
    if here or calls_stay_here():
        return _call_here(function, budget)
    may_fork = can_fork(budget.device != HOST)
    pickled = _pickled(function, _MOST_PICKLED if may_fork else sys.maxsize)
    if pickled is None and not may_fork:
        return _call_here(function, budget)
    deadline, is_second_try = budget.deadline + GRACE, False
    while True:
        kept = _take_kept(budget.device) if pickled else None
        try:
            worker = kept or _start(None if pickled else function, may_fork)
        except OSError:  # the system allows no more processes
            return _call_here(function, budget)
        request = _Request(pickled, budget, _folder(), dict(os.environ), list(sys.path))
        outcome = _await(worker, request, deadline)
        if not isinstance(outcome, Lost) or outcome.hung or worker.has_begun or is_second_try:
            return outcome
        is_second_try = not kept  # a kept worker may just have left, and a new one been killed


def can_fork_beside_torch(budget: Budget) -> bool:
    return can_fork(budget.device != HOST or sys.modules["torch"].cuda.is_initialized())


def call_beside_torch(function: Callable[[], Outcome], budget: Budget) -> Outcome | Lost:
    """As `call`, for work on the user's PyTorch modules.

    They are live code, which only a new fork has as it is now. Without one, the work is done here.
    """
    torch = sys.modules["torch"]
    if calls_stay_here() or not can_fork_beside_torch(budget):
        return _call_here(function, budget)

    def in_fork() -> Outcome:  # it cannot be pickled, so no kept worker gets it
        torch.set_num_threads(1)  # a fork would wait for OpenMP threads that it does not have
        return function()

    return call(in_fork, budget)


def _call_here(function: Callable[[], Outcome], budget: Budget) -> Outcome:
    open_device(budget.device)
    return function()


@dataclass(frozen=True)
class _Request:
    """A call, with what may have changed in the caller since its worker started."""

    pickled: bytes | None  # the function, unless the worker was forked with it
    budget: Budget
    folder: str | None
    environment: dict[str, str]
    path: list[str]


class _Server:
    """A worker's side of the calls."""

    def __init__(self, function: Callable[[], Any] | None, is_fork: bool) -> None:
        self.function, self.is_fork = function, is_fork
        self.inherited = _open_files() if is_fork else []

    def warm_up(self) -> None:
        self.inherited = list(set(self.inherited) & set(_open_files()))  # less our channels
        if not self.is_fork:
            for name in _WARM_MODULES:
                importlib.import_module(name)

    def __call__(self, request: _Request) -> Any:
        if request.folder:
            with contextlib.suppress(OSError):
                os.chdir(request.folder)
        if request.environment != os.environ:
            os.environ.clear()
            os.environ.update(request.environment)
        sys.path[:] = request.path
        try:
            function = self.function or pickle.loads(request.pickled or b"")
            open_device(request.budget.device)  # before memory is limited, as it reserves much
            with confined(request.budget.memory, request.budget.cores):
                return function()
        finally:
            self._release_files()

    def _release_files(self) -> None:
        """A kept fork must not keep its parent's pipes open, or its files locked."""
        while self.inherited:
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), self.inherited.pop(), inheritable=False)


def _open_files() -> list[int]:
    """Other than the standard streams."""
    with contextlib.suppress(OSError):
        listed = os.listdir("/proc/self/fd")  # with the listing's own, which is closed again
        return [int(n) for n in listed if int(n) > 2 and os.path.lexists(f"/proc/self/fd/{n}")]
    return []


def _start(function: Callable[[], Any] | None, fork: bool) -> JobWorker:
    server = _Server(function, fork)
    idle_seconds = _FORK_IDLE_SECONDS if fork else _INTERPRETER_IDLE_SECONDS
    return JobWorker(server, server.warm_up, fork, idle_seconds)


def _await(worker: JobWorker, request: _Request, deadline: float) -> Any:
    """Afterwards the worker is either kept or stopped."""
    keep = False
    try:
        if not worker.is_ready and not readable([worker.channel], deadline):
            keep = True  # or calls that are shorter than a start would never get a worker
            return Lost(True, 0.0, "its worker was still starting")
        worker.give(request, math.inf, deadline)
        outcome = worker.outcome()
        keep = not worker.channel.closed
        return outcome
    except InputError:
        keep = worker.is_idle
        raise
    finally:
        if keep and request.pickled:
            worker.item = None  # it holds a copy of the arguments
            _kept.setdefault(request.budget.device, []).append(worker)
        else:
            worker.stop()


def _take_kept(device: str) -> JobWorker | None:
    with contextlib.suppress(KeyError, IndexError):
        while (worker := _kept[device].pop()).channel.closed:
            pass  # it belongs to the process that this one was forked from
        return worker
    return None


@atexit.register
def stop_kept_workers() -> None:
    for device in list(_kept):
        while worker := _take_kept(device):
            worker.stop()


def _folder() -> str | None:
    with contextlib.suppress(OSError):
        return os.getcwd()
    return None


class _LimitedFile(io.BytesIO):
    def __init__(self, limit: int) -> None:
        self.limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise OverflowError
        return super().write(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            raise pickle.PicklingError("a worker does not have the user's script")
        if isinstance(value, PurePath) and str(value).startswith(_PRIVATE_PATHS):
            raise pickle.PicklingError("a worker does not have this process's open files")
        return NotImplemented


def _pickled(function: Callable[[], Any], limit: int) -> bytes | None:
    """None if that cannot be done, or not within so many bytes, or if it names an open file."""
    file = _LimitedFile(limit)
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(function)
    except (pickle.PicklingError, AttributeError, TypeError, OverflowError, RecursionError):
        return None
    data = file.getvalue()  # a pickler has no hook for strings, but writes them as they are
    return None if any(path.encode() in data for path in _PRIVATE_PATHS) else data
