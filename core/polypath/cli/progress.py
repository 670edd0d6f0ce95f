"""A line on a terminal that says how far a long run has come."""

import shutil
import sys
import time
from typing import Self

from polypath.machine.news import listening

_NOTE_SECONDS = 0.1  # between two redrawings for news from within an item


class Counter:
    """Does nothing unless stderr is a terminal. Call `clear` before printing anything else.

    It also shows any text that the work tells from within an item.
    """

    def __init__(self, unit: str) -> None:
        self.unit, self.start, self.is_shown = unit, time.monotonic(), sys.stderr.isatty()
        self._count, self._noted = f"0 {unit} done", self.start
        self._listening = listening(self._note)

    def __enter__(self) -> Self:
        self._listening.__enter__()
        self._write(self._count)
        return self

    def __exit__(self, *_: object) -> None:
        self._listening.__exit__(None, None, None)
        self.clear()

    def _note(self, news: object) -> None:
        is_due = time.monotonic() > self._noted + _NOTE_SECONDS
        if self.is_shown and isinstance(news, str) and is_due:
            self._noted = time.monotonic()
            self._write(f"{self._count}; {news}")

    def _write(self, text: str) -> None:
        if self.is_shown:
            text = text[: shutil.get_terminal_size().columns - 1]  # a wrapped line would stay
            print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        self._write("")

    def show(self, done: int, total: int) -> None:
        spent = time.monotonic() - self.start
        left = spent * (total - done) / max(done, 1)
        times = f"in {spent:.0f} s, about {left:.0f} s to go"
        self._count = f"{done:,} of {total:,} {self.unit} {times}"
        self._write(self._count)
