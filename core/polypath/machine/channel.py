"""Messages between a process and a worker that it started. Nobody else can reach either end."""

import math
import os
import pickle
import select
import socket
import time
from collections.abc import Iterable
from typing import Any

_HEADER = 8  # bytes, which hold a message's length
_LONGEST_WAIT = 3600.0  # seconds; the system takes no infinite ones
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # the program around us may not ignore SIGPIPE

_open: set["Channel"] = set()


class Channel:
    """Once the other end is gone, `send` raises ConnectionError and `receive` EOFError."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        _open.add(self)

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    @property
    def closed(self) -> bool:
        return self.fileno() < 0

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        _open.discard(self)
        self._socket.close()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._socket.sendall(len(data).to_bytes(_HEADER) + data, _NO_SIGNAL)

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(_HEADER))))

    def has_message(self) -> bool:
        return bool(readable([self], 0))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            try:
                count = self._socket.recv_into(rest)
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError("the other process has ended")
            rest = rest[count:]
        return data

    def survive_fork(self) -> None:
        """The next forked process is to have this end."""
        _open.discard(self)

    def close_on_fork(self) -> None:
        _open.add(self)


def readable(channels: Iterable[Channel], deadline: float = math.inf) -> list[Channel]:
    """Those that have a message or have ended. It is empty only once the deadline has passed."""
    by_number, poll = {channel.fileno(): channel for channel in channels}, select.poll()
    for number in by_number:
        poll.register(number, select.POLLIN)
    while True:
        seconds = min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT)
        if (events := poll.poll(1000 * seconds)) or not seconds:
            return [by_number[number] for number, _ in events]


def _close_inherited() -> None:
    """A copy of an end, in anyone's fork, would hide that the process which owns it has ended."""
    for channel in list(_open):
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
