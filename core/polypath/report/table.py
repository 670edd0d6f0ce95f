"""A table of text, which a terminal and a page both show."""

import decimal
from collections.abc import Sequence
from dataclasses import dataclass

NOTHING = "-"


def number(value: float | None, direction: int = 0, digits: int = 4) -> str:
    """A bound is rounded in its safe `direction`: -1 for down, and 1 for up."""
    if value is None:
        return NOTHING
    mode = (decimal.ROUND_HALF_EVEN, decimal.ROUND_CEILING, decimal.ROUND_FLOOR)[direction]
    rounded = decimal.Context(digits, mode).create_decimal(repr(float(value)))
    return f"{float(rounded):.{digits}g}"


def percent(share: float) -> str:
    return f"{share:.1%}"


def printable(text: object) -> str:
    """A name may hold anything, even codes that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def aligned(cells: Sequence[object], widths: Sequence[int], is_text: Sequence[bool]) -> str:
    columns = zip(map(printable, cells), widths, is_text, strict=True)
    return "  ".join(c.ljust(w) if left else c.rjust(w) for c, w, left in columns).rstrip()


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    @property
    def is_text(self) -> list[bool]:
        """By column: whether it holds words, which go to the left."""
        return [
            any(str(row[k]).strip("0123456789.,%+-e inf()") for row in self.rows)
            for k in range(len(self.header))
        ]

    def __str__(self) -> str:
        rows, is_text = [self.header, *self.rows], self.is_text
        widths = [max(len(printable(row[k])) for row in rows) for k in range(len(self.header))]
        lines = [aligned(row, widths, is_text) for row in rows]
        return "\n".join([printable(self.title), *lines] if self.title else lines)
