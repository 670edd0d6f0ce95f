"""Running on Dask. No file system is shared: jobs and items carry all that they need.

Each of Dask's threads keeps one of our own workers, so that a crash or a hang costs only its item.
"""

import contextlib
import functools
import itertools
import logging
import pickle
import threading
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Any

from polypath.extras import require_extra
from polypath.machine.budget import Budget
from polypath.machine.capacity import available_memory
from polypath.machine.executors.base import Job
from polypath.machine.executors.local import PATIENCE, start_worker
from polypath.machine.jobs import JobWorker, Lost
from polypath.version import __version__
from polypath_specs import InputError

_CONNECT_SECONDS = 10

_workers: dict[tuple[str, int], JobWorker] = {}  # on a Dask worker: by run and by thread


@dataclass(frozen=True)
class _Packed:
    """A job and its items as bytes, which only the process that runs them has to understand."""

    data: bytes

    @functools.cached_property
    def _job(self) -> Job:
        return pickle.loads(self.data)

    def __call__(self, item: bytes, budget: Budget) -> Any:
        return self._job(pickle.loads(item), budget)


def _run(version: str, run: str, job: bytes, budget: Budget, item: bytes, seconds: float) -> Any:
    from distributed import get_worker

    if version != __version__:
        raise InputError("cluster", f"a worker has polypath {__version__}, and this is {version}")
    key, host = (run, threading.get_ident()), get_worker()
    if key not in _workers or _workers[key].channel.closed:
        _release(lambda other: other[1] == key[1])
        memory = min(available_memory(), host.memory_manager.memory_limit or 1 << 62)
        share = replace(budget, memory=memory // host.state.nthreads)
        _workers[key] = start_worker(_Packed(job), share)
    _workers[key].give(item, seconds + PATIENCE)
    return _workers[key].outcome()


def _release(is_done: Callable[[tuple[str, int]], bool]) -> None:
    for key in [key for key in list(_workers) if is_done(key)]:
        _workers.pop(key).stop()


def _finish(run: str) -> None:
    _release(lambda key: key[0] == run)


@dataclass(frozen=True)
class Cluster:
    address: str
    budget: Budget  # of each item; the memory is the Dask worker's

    def map(self, job: Job, items: Iterable[tuple[Any, float]]) -> Iterator[tuple[Any, Any]]:
        require_extra("cluster", "distributed")
        import cloudpickle
        import distributed

        for name in ("distributed", "distributed.client"):  # we say it in one line
            logging.getLogger(name).setLevel(logging.CRITICAL)
        try:
            # A client that is given a malformed address takes 20 s to fall apart.
            distributed.comm.get_address_host(self.address)
            client = distributed.Client(
                self.address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise InputError(self.address, f"cannot reach a Dask scheduler: {error}") from None
        run, items = uuid.uuid4().hex, iter(items)
        flying: dict[Any, Any] = {}  # the item of each future
        ended = distributed.as_completed(loop=client.loop)

        def submit(function: Any, *arguments: Any) -> Any:
            with warnings.catch_warnings(action="ignore"):  # that a model is a large argument
                return client.submit(function, *arguments, pure=False)

        def fill() -> None:
            """Workers may come and go. Each gets one item to go on with."""
            room = 2 * max(1, sum(client.nthreads().values())) - len(flying)
            for item, seconds in itertools.islice(items, max(room, 0)):
                arguments = (packed, self.budget, pickle.dumps(item), seconds)
                future = submit(_run, __version__, run, *arguments)
                flying[future] = item
                ended.add(future)

        with client:
            packed = submit(bytes, cloudpickle.dumps(job))  # unlike scattered data, never lost
            try:
                fill()
                for future in ended:
                    yield flying.pop(future), self._outcome(future)
                    fill()
            except OSError as error:
                raise InputError(self.address, f"the cluster failed: {error}") from None
            finally:
                if client.status == "running":
                    with contextlib.suppress(OSError):
                        client.run(_finish, run, on_error="ignore")

    def _outcome(self, future: Any) -> Any:
        from distributed import KilledWorker

        try:
            return future.result()
        except KilledWorker:
            return Lost(False, 0.0, "several Dask workers died while they had it")
        except CancelledError:
            raise InputError(self.address, "the scheduler is gone, or cancelled the run") from None
        except InputError:
            raise
        except Exception as error:
            raise InputError(self.address, f"the cluster failed: {error!r}") from None
