"""The one way to start and end a process. A worker never outlives the process that started it."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import NoReturn

from polypath.machine.channel import Channel
from polypath.machine.news import listening

Main = Callable[[Channel], None]

HAS_WORKERS = os.name == "posix"

_PR_SET_PDEATHSIG = 1  # from Linux's prctl.h
_WATCH_SECONDS = 0.1  # between two looks at whether the parent is still there
_REAP_SECONDS = 0.05  # to wait for a killed worker; freeing gigabytes takes it longer
_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from polypath.machine.worker import boot; boot()"

_worker_pid: int | None = None  # set in a worker
_watcher: threading.Thread | None = None
_unreaped: set["Worker"] = set()


def is_worker() -> bool:
    return _worker_pid == os.getpid()


def can_fork(needs_device: bool = False) -> bool:
    """Whether a copy of this process could go on working.

    A copy has only the thread that made it, so a lock that another thread held stays locked. Nor
    can it use a GPU that PyTorch has opened. Off Linux, system libraries have threads of their own.
    """
    threads = sys._current_frames().keys() - {_watcher and _watcher.ident}
    if len(threads) > 1 or (needs_device and "torch" in sys.modules):
        return False
    return sys.platform == "linux" or is_worker()


class Worker:
    """A process that runs `main` on its end of a channel.

    A fork starts at once, with all that its parent has in memory. Otherwise it is a clean
    interpreter, which gets `main` pickled and runs nothing of the user's script.
    """

    def __init__(self, main: Main, fork: bool) -> None:
        for earlier in list(_unreaped):
            earlier._reap()
        self.status: int | None = None  # once it has ended, unless the system keeps that from us
        self._interpreter: subprocess.Popen[bytes] | None = None
        self.channel, theirs = Channel.pair()
        try:
            if fork:
                self.pid = _fork(main, theirs)
            else:
                self._interpreter = _start_interpreter(theirs)
                self.pid = self._interpreter.pid
        except BaseException:
            self.channel.close()
            raise
        finally:
            theirs.close()
        if not fork:
            try:
                self.send(main)
            except BaseException:
                self.stop()
                raise

    def send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # its end will be noticed on reading
            self.channel.send(message)

    def kill(self) -> None:
        """Its own workers follow by themselves."""
        if not self._reap():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def stop(self) -> None:
        """Kill it, and clear up after it."""
        if self.channel.closed:  # it is stopped already, or it belongs to a process we forked from
            return
        self.kill()
        self.channel.close()
        _unreaped.add(self)
        patience = time.monotonic() + _REAP_SECONDS
        while not self._reap() and time.monotonic() < patience:
            time.sleep(0.0005)

    def _reap(self) -> bool:
        """Whether it has ended."""
        if self._interpreter:
            self.status = self._interpreter.poll()
            has_ended = self.status is not None
        else:
            try:
                has_ended, status = os.waitpid(self.pid, os.WNOHANG)  # type: ignore[assignment]
                self.status = os.waitstatus_to_exitcode(status) if has_ended else None
            except ChildProcessError:  # it was reaped before, or SIGCHLD is ignored
                has_ended = True
        if has_ended:
            _unreaped.discard(self)
        return bool(has_ended)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # full, closed or missing
            stream.flush()


def leave(status: int) -> NoReturn:
    """End this process at once."""
    flush_output()
    os._exit(status)


def _fork(main: Main, channel: Channel) -> int:
    flush_output()  # or both would write what is buffered
    parent = os.getpid()
    channel.survive_fork()
    # Until the child has its own handlers, a signal would unwind it into its parent's code.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with warnings.catch_warnings(action="ignore"):  # that BLAS has threads; it sees to those
            pid = os.fork()
        if not pid:
            try:
                gc.freeze()  # the parent's garbage may have finalisers, which are not ours to run
                _drop_signal_handlers()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                _live(main, channel, parent, is_fork=True)
            finally:
                os._exit(1)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pid


def _drop_signal_handlers() -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on


def _start_interpreter(channel: Channel) -> "subprocess.Popen[bytes]":
    arguments = [channel.fileno(), os.getpid(), *sys.path]
    return subprocess.Popen(
        [sys.executable, "-c", _BOOT, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        pass_fds=[channel.fileno()],
        process_group=0,  # out of reach of Ctrl-C, from its first moment
    )


def boot() -> NoReturn:
    """Where a clean interpreter begins."""
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    os.set_inheritable(channel.fileno(), False)
    _live(lambda parent: parent.receive()(parent), channel, int(sys.argv[2]), is_fork=False)


def _live(main: Main, channel: Channel, parent: int, is_fork: bool) -> NoReturn:
    global _worker_pid
    _worker_pid = os.getpid()
    channel.close_on_fork()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _end_with(parent, is_fork)
    with contextlib.suppress(EOFError, ConnectionError), listening(lambda news: None):
        main(channel)
    leave(0)


def _end_with(parent: int, is_fork: bool) -> None:
    """Linux can see to it, but goes by the parent's thread, and only a fork's is sure to last."""
    global _watcher
    _watcher = None

    def watch() -> None:  # it takes no lock, so that this process can still fork
        while os.getppid() == parent:
            time.sleep(_WATCH_SECONDS)
        os._exit(1)

    if is_fork and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    else:
        _watcher = threading.Thread(target=watch, daemon=True)
        _watcher.start()
