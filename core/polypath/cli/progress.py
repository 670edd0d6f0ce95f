"""A line on a terminal that says how far a long run has come."""

import sys
import time
from typing import Self


class Counter:
    """Does nothing unless stderr is a terminal. Call `clear` before printing anything else."""

    def __init__(self, unit: str) -> None:
        self.unit, self.start, self.is_shown = unit, time.monotonic(), sys.stderr.isatty()

    def __enter__(self) -> Self:
        self._write(f"0 {self.unit} done")
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def _write(self, text: str) -> None:
        if self.is_shown:
            print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        self._write("")

    def show(self, done: int, total: int) -> None:
        spent = time.monotonic() - self.start
        left = spent * (total - done) / max(done, 1)
        self._write(f"{done:,} of {total:,} {self.unit} in {spent:.0f} s, about {left:.0f} s to go")
