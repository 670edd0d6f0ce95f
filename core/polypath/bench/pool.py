"""Long-lived workers. One that crashes or hangs is replaced, and costs only its instance."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from polypath.api import verify
from polypath.bench.instances import Instance
from polypath.bench.results import Run
from polypath.resources import available_cores, available_memory, confine, end_with
from polypath_specs import InputError

_MOMENT = 2.0  # seconds, and at most a fifteenth of an instance's limit
_GRACE = 2.0  # seconds past an instance's limit, after which its worker counts as hung


def _serve(pipe: Any, options: Mapping[str, Any]) -> None:
    if hasattr(os, "setpgid"):  # so that one signal ends the search's own workers too
        os.setpgid(0, 0)
    if parent := multiprocessing.parent_process():
        end_with(parent.sentinel)
    with contextlib.suppress(EOFError, ConnectionError):
        confine(options["memory"])
        pipe.send(None)
        while True:
            number, instance = pipe.recv()
            pipe.send(_run(number, instance, options))


def _run(number: int, instance: Instance, options: Mapping[str, Any]) -> Run:
    start = time.monotonic()
    try:
        query = instance.locate(instance.vnnlib)
        result = verify(query, instance.networks, timeout=instance.timeout, **options)
    except Exception as error:
        note = str(error) if isinstance(error, InputError) else repr(error)
        return Run(number, instance, "error", time.monotonic() - start, note)
    return Run.of(number, instance, result)


class _Worker:
    def __init__(self, options: Mapping[str, Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, options), daemon=True)
        self.process.start()
        theirs.close()
        self.job: tuple[int, Instance] | None = None  # None while it starts
        self.started = 0.0

    @property
    def patience(self) -> float:
        """Seconds until it counts as hung."""
        return self.started + self.job[1].timeout + _GRACE - time.monotonic() if self.job else 60

    def give(self, job: tuple[int, Instance]) -> None:
        self.job, self.started = job, time.monotonic()
        with contextlib.suppress(ConnectionError):  # its end will be noticed on reading
            self.pipe.send(job)

    def lost(self, hung: bool) -> Run:
        seconds = time.monotonic() - self.started
        self.stop()
        if not self.job:
            raise RuntimeError(f"a worker ended at its start with status {self.process.exitcode}")
        if hung:
            return Run(*self.job, "timeout", seconds, "its worker hung and was replaced")
        return Run(
            *self.job, "error", seconds, f"its worker ended with status {self.process.exitcode}"
        )

    def stop(self) -> None:
        if hasattr(os, "killpg") and self.process.pid and not self.pipe.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run_instances(
    instances: Sequence[Instance], options: Mapping[str, Any], jobs: int | None = None
) -> Iterator[Run]:
    """Each instance's run, as it ends. `options` go to `polypath.verify`.

    Without `jobs`, every instance first gets a moment on one core, side by side with others, as an
    easy one cannot use more. Those that this leaves open start again, alone and with all cores.
    """
    pending = dict(enumerate(instances))
    if jobs is None and 1 < (cores := available_cores()) < len(instances):
        brief = {n: replace(i, timeout=min(_MOMENT, i.timeout / 15)) for n, i in pending.items()}
        for run in _run_all(brief, options, cores):
            if run.verdict in ("sat", "unsat"):
                yield replace(run, instance=pending.pop(run.number))
    yield from _run_all(pending, options, jobs or 1)


def _run_all(
    instances: Mapping[int, Instance], options: Mapping[str, Any], jobs: int
) -> Iterator[Run]:
    share = {"cores": max(1, available_cores() // jobs), "memory": available_memory() // jobs}
    options, waiting = {**share, **options}, list(instances.items())[::-1]
    workers: list[_Worker] = []
    try:
        while waiting or workers:
            while len(workers) < min(jobs, len(waiting) + sum(bool(w.job) for w in workers)):
                workers.append(_Worker(options))
            patience = min(60, *(worker.patience for worker in workers))
            ready = wait([worker.pipe for worker in workers], max(0, patience))
            for worker in [w for w in workers if w.pipe in ready or w.patience <= 0]:
                try:
                    run = worker.pipe.recv() if worker.pipe in ready else worker.lost(hung=True)
                except (EOFError, ConnectionError):
                    run = worker.lost(hung=False)
                if waiting and not worker.pipe.closed:
                    worker.give(waiting.pop())
                else:
                    worker.stop()
                    workers.remove(worker)
                if run:
                    yield run
    finally:
        for worker in workers:
            worker.stop()
