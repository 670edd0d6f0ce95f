"""How work tells its caller what it has found so far, wherever that caller is."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

Listener = Callable[[Any], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def tell(news: Any) -> None:
    """Hand any value that can be pickled to whoever listens. It outlives a worker's end."""
    if listener := _listener.get():
        listener(news)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Hear what this thread's work tells. What the listener itself tells goes to the one before."""
    outer = _listener.get()

    def hear(news: Any) -> None:
        token = _listener.set(outer)
        try:
            listener(news)
        finally:
            _listener.reset(token)

    token = _listener.set(hear)
    try:
        yield
    finally:
        _listener.reset(token)
