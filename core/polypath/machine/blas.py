"""Holding BLAS to one thread. The setting is the whole process's, so threads must share it."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

_libraries = functools.cache(ThreadpoolController)
_lock = threading.Lock()
_holders = 0
_limit: Any = None


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The first to enter sets it, and the last to leave puts back what the first found."""
    global _holders, _limit
    with _lock:
        if not _holders:
            _limit = _libraries().limit(limits=1, user_api="blas")
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.restore_original_limits()


def _renew_lock() -> None:
    """The user's program may fork while another of its threads has it."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
