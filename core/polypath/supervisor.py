"""Keeping a command's time limit from outside.

BLAS, solvers, onnxruntime and plugins cannot be interrupted, and some hold the interpreter's lock.
So the work goes on in a child process, while its parent watches the clock.
"""

import contextlib
import os
import select
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NoReturn

from polypath.result import Result

_GRACE = 0.2  # seconds after the limit, for the child to give its own account


def leave(status: int) -> NoReturn:
    """End the process at once. Search workers follow by themselves."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


@contextlib.contextmanager
def supervised(seconds: float | None, answer: Callable[[Result], None]) -> Iterator[None]:
    """If the body takes longer, or its process dies, `answer` is called and the command ends."""
    if seconds is None or seconds > 1e8 or not hasattr(os, "fork"):
        yield
        return
    (done, say_done), (orphaned, alive) = os.pipe(), os.pipe()
    with warnings.catch_warnings():  # the only other threads are BLAS's, which it sees to itself
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child:
        os.close(say_done)
        _watch(child, done, alive, seconds, answer)
    os.close(alive)
    answered = threading.Event()

    def follow_parent() -> None:
        while os.read(orphaned, 1):
            answered.set()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        yield
    finally:  # only one of the two may print
        os.write(say_done, b".")
        answered.wait()


def _watch(
    child: int, done: int, alive: int, seconds: float, answer: Callable[[Result], None]
) -> NoReturn:
    deadline, ready, ended = time.monotonic() + seconds + _GRACE, False, False
    try:
        while not (ready or ended) and (left := deadline - time.monotonic()) > 0:
            ready = bool(select.select([done], [], [], min(left, 0.25))[0])
            # If it dies, its workers may keep the pipe open for a while.
            ended = not ready and bool(os.waitpid(child, os.WNOHANG)[0])
        if ready and os.read(done, 1):
            os.write(alive, b".")
            leave(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    if ready or ended:
        answer(Result("unknown", reason="the verifier's process died, perhaps for lack of memory"))
    else:
        os.kill(child, signal.SIGKILL)
        answer(Result("timed-out", reason="try a longer --timeout"))
    leave(0)
