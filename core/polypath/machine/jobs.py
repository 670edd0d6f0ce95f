"""A worker that runs one job on item after item. One that crashes or hangs costs only its item."""

import functools
import gc
import math
import pickle
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from polypath.machine.channel import Channel, readable
from polypath.machine.news import listening, tell
from polypath.machine.worker import Worker, flush_output
from polypath_specs import InputError

GRACE = 0.25  # seconds past a deadline, in which work may still end by itself
_START_SECONDS = 600.0  # after which a worker that is not ready counts as hung


@dataclass(frozen=True)
class Lost:
    """Stands in for the outcome of an item whose worker hung or died."""

    hung: bool
    seconds: float
    cause: str
    latest: Any = None  # the last news of the item


class JobWorker:
    """Runs `warm_up` once, and then `job` on each item that it is given.

    What they raise is raised here, and what they tell is told here. The worker leaves when it has
    had no item for `idle_seconds`.
    """

    def __init__(
        self,
        job: Callable[[Any], Any],
        warm_up: Callable[[], Any],
        fork: bool,
        idle_seconds: float = math.inf,
    ) -> None:
        self._worker = Worker(functools.partial(_serve, job, warm_up, idle_seconds), fork)
        self.channel, self.stop = self._worker.channel, self._worker.stop
        self.is_ready = False
        self.has_begun = False  # on its present item
        self.is_idle = True
        self._is_killed = False
        self.item: Any = None
        self._at_the_latest = math.inf
        self._seconds, self._since, self._latest = math.inf, time.monotonic(), None

    @property
    def deadline(self) -> float:
        """When it counts as hung."""
        seconds = self._seconds if self.is_ready else _START_SECONDS
        return min(self._since + seconds, self._at_the_latest)

    def give(self, item: Any, seconds: float, deadline: float = math.inf) -> None:
        """The item may take so many seconds from when the worker is ready, up to the deadline."""
        self.item, self._seconds, self._latest, self.has_begun = item, seconds, None, False
        self._since, self._at_the_latest, self.is_idle = time.monotonic(), deadline, False
        if self.is_ready:
            self._worker.send(item)

    def advance(self) -> list[Any]:
        """Deal with one message, or with the deadline. Gives the outcome once there is one."""
        if not self.channel.has_message():
            return [self.lose(hung=True)] if time.monotonic() >= self.deadline else []
        try:
            kind, content = self.channel.receive()
        except EOFError:
            return [self.lose(hung=False)]
        self.is_idle = self.is_ready and kind in ("outcome", "error")
        if kind == "error":
            raise content
        if kind == "ready":
            self.is_ready = True
            self.give(self.item, self._seconds, self._at_the_latest)
        elif kind == "begun":
            self.has_begun = True
        elif kind == "news":
            self._latest = content
            if time.monotonic() >= self.deadline:  # what it has sent already can still be read
                self._worker.kill()
                self._is_killed = True
            tell(content)
        elif self._is_killed:
            self.stop()
        return [content] if kind == "outcome" else []

    def outcome(self) -> Any:
        """Wait for it."""
        while True:
            readable([self.channel], self.deadline)
            for outcome in self.advance():
                return outcome

    def lose(self, hung: bool) -> Lost:
        now = time.monotonic()
        hung = hung or now >= self.deadline
        self.stop()
        status = self._worker.status
        ending = "ended" if status is None else f"ended with status {status}"
        cause = "its worker hung and was replaced" if hung else f"its worker {ending}"
        return Lost(hung, now - self._since, cause, self._latest)


def _serve(
    job: Callable[[Any], Any], warm_up: Callable[[], Any], idle_seconds: float, channel: Channel
) -> None:
    try:
        warm_up()
    except Exception as error:
        channel.send(("error", _portable(error)))
        return
    channel.send(("ready", None))
    while readable([channel], time.monotonic() + idle_seconds):
        item = channel.receive()
        channel.send(("begun", None))
        try:
            with listening(lambda news: channel.send(("news", news))):
                outcome = job(item)
            flush_output()
            channel.send(("outcome", outcome))
        except Exception as error:
            flush_output()
            channel.send(("error", _portable(error)))
        item = outcome = None
        gc.collect(1)  # a few cycles hold on to the item's arrays


def _portable(error: Exception) -> Exception:
    """An error that can be raised in another process, and still shows where it came from."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    if not isinstance(error, InputError):  # that one's text says it all
        error.add_note(f"In a worker process:\n{trace}")
    return error
