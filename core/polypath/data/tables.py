"""Text files with a row of numbers for each input, perhaps below a header."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from polypath.data.classes import ClassNames
from polypath_specs import InputError, read_text
from polypath_specs.files import FilePath

LABEL_COLUMNS = ("label", "labels")
LAST_LABEL_COLUMNS = ("target", "targets", "class")  # elsewhere, these may well be features
ID_COLUMNS = ("id", "index", "unnamed: 0", "file", "filename")
NAMES_ADVICE = "labels that are names need --classes FILE"

_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_MISSING = re.compile(r"NA|N/A|NULL|null|None|\?|-|#N/A|#[A-Z/0]+[!?]")  # where a number should be
_SUMMARY = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)  # in place of an id


class Row(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at its end
    length: int  # with those


class NoNumbers(InputError):
    """The table has words at most."""


def is_table(path: FilePath) -> bool:
    return os.fspath(path).lower().removesuffix(".gz").endswith((".csv", ".tsv", ".txt"))


class Table:
    """`header` says whether the first row with a number in it only names the columns.

    If it is None, a row that could be either is refused. `words` are the class names in a table of
    labels, whose rows need have no number.
    """

    def __init__(
        self, path: FilePath, header: bool | None = None, words: ClassNames | None = None
    ) -> None:
        self.path = path
        self._lines = io.StringIO(read_text(path), newline="").readlines()
        self._separator = _separator(self._lines, words)
        above: list[Row] = []
        rows = self._rows()
        for first in rows:
            if _is_data(first.cells) or (words and _is_named_label(first, above, words)):
                break
            above.append(first)
        else:
            raise NoNumbers(path, "it holds no row of numbers")
        comments = [row for row in above if _is_comment(row.cells)]
        # The columns' names, which are empty if there is no header.
        self.names = self._names([row for row in above if row not in comments], first)
        second = next((row for row in rows if not _is_comment(row.cells)), None)
        if not self.names and self._is_header(first, second, header):
            if second is None:
                raise InputError(path, "it holds no row of numbers below its header")
            self.names, first = first.cells, second
        self.names = self.names or self._names(comments, first)  # as NumPy writes a header
        self.first = first
        self.width = len(self.names or first.cells)

    def _rows(self) -> Iterator[Row]:
        reader = csv.reader(self._lines, delimiter=self._separator, skipinitialspace=True)
        try:
            for row in reader:
                cells = list(map(str.strip, row))
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield Row(reader.line_num, cells, len(row))
        except csv.Error as error:
            raise InputError(self.path, str(error), reader.line_num) from None

    def _names(self, above: list[Row], first: Row) -> list[str]:
        """The header, from among the titles and units above the first row of numbers."""
        fitting = []
        for row in above:
            names = [row.cells[0].lstrip("# "), *row.cells[1:]]
            if self._separator == " " and not names[0]:
                del names[0]
            if len(first.cells) <= len(names) <= first.length:
                fitting.append(names)
        if fitting:
            return next(filter(_has_known_name, fitting), fitting[-1])
        for row in above:
            is_title = len(row.cells) == 1 or (self._separator == " " and row is not above[-1])
            if not is_title and not _is_comment(row.cells):
                counts = f"{len(row.cells)} names, but line {first.line} has {len(first.cells)}"
                raise InputError(self.path, f"the header has {counts} values", row.line)
        return []

    def _is_header(self, first: Row, second: Row | None, header: bool | None) -> bool:
        """Of a row with numbers in it. pandas numbers the columns that have no name."""
        if not _is_data(first.cells):  # it has a class's name instead
            return False
        if _has_known_name(first.cells):
            return True
        if second and second.cells[0] and not first.cells[0] and _counts(first.cells[1:], 0):
            return True  # above pandas' index
        if header is None and _may_be_header(first.cells, second and second.cells):
            cause = f"the row {', '.join(first.cells[:3])}... may be a header or an input"
            fix = "say --header or --no-header (in Python, header=)"
            raise InputError(self.path, f"{cause}; {fix}", first.line)
        return bool(header)

    def columns_named(self, names: Sequence[str]) -> list[int]:
        return [k for k, name in enumerate(self.names) if name.lower() in names]

    @property
    def id_columns(self) -> list[int]:
        """Those that name the rows."""
        unnamed_first = [0] if self.names[:1] == [""] else []
        return unnamed_first + self.columns_named(ID_COLUMNS)

    def column(self, name: str) -> int:
        if self.names.count(name) != 1:
            listed = ", ".join(self.names if self.width < 9 else [*self.names[:8], "..."])
            cause = f"expected one column called {name}, but its header is {listed or 'missing'}"
            raise InputError(self.path, cause)
        return self.names.index(name)

    def read(
        self,
        numeric: Sequence[int],
        text: Sequence[int] = (),
        label: int | None = None,
        classes: ClassNames | None = None,
    ) -> tuple[np.ndarray, dict[str, list[str]]]:
        """Some columns as (rows, columns) numbers, and some as text, by their names.

        `label` is the numeric column in which the names of `classes` stand for their numbers.
        """
        texts: dict[int, list[str]] = {column: [] for column in text}
        rows = []
        for row in itertools.dropwhile(lambda row: row.line < self.first.line, self._rows()):
            if _is_comment(row.cells):
                continue
            if not len(row.cells) <= self.width <= row.length:
                cause = f"{len(row.cells)} values, but earlier rows have {self.width}"
                raise InputError(self.path, cause, row.line)
            cells = row.cells + [""] * (self.width - len(row.cells))
            if classes and label is not None:
                cells[label] = self._class_number(cells[label], classes, row.line)
            rows.append(self._numbers(cells, numeric, row.line, label))
            for column, ids in texts.items():
                if _SUMMARY.fullmatch(cells[column]):
                    cause = (
                        f"the row {cells[column]} seems to sum up the others; remove or rename it"
                    )
                    raise InputError(self.path, cause, row.line)
                ids.append(re.sub(r"^(\d+)\.0$", r"\1", cells[column]))  # as pandas may write an id
        numbers = np.array(rows)
        named = {self.names[k].lower() if self.names else "": ids for k, ids in texts.items()}
        return numbers, {name: ids for name, ids in named.items() if any(ids)}

    def _class_number(self, cell: str, classes: ClassNames, line: int) -> str:
        label = re.sub(r"^(\d+)\.0+$", r"\1", cell)
        if not label or (is_float(label) and label not in classes):
            return label
        try:
            return str(classes.number_of(label))
        except ValueError as error:
            raise InputError(self.path, str(error), line) from None

    def _numbers(
        self, cells: list[str], columns: Sequence[int], line: int, label: int | None
    ) -> np.ndarray:
        try:
            numbers = np.array([cells[k] for k in columns], float)
        except ValueError:
            bad = next(k for k in columns if not is_float(cells[k]))
            name = self.names[bad] if self.names and self.names[bad] else bad + 1
            found = repr(cells[bad][:40]) if cells[bad] else "nothing"
            cause = f"column {name} holds {found}; expected numbers such as 0.5"
            if line == self.first.line and not self.names:
                cause += ", or --header if this row is one"
            if bad == label and not _is_value(cells[bad] or "-"):
                cause += f"; {NAMES_ADVICE}"
            raise InputError(self.path, cause, line) from None
        if not np.isfinite(numbers).all():
            raise InputError(self.path, "a value is NaN or infinite", line)
        return numbers


def _separator(lines: list[str], words: ClassNames | None) -> str:
    """That of the last row with a value. A comma beside a semicolon or tab is no separator."""
    if words and any(" " in name and name in words for name in map(str.strip, lines)):
        return "\t"  # a single column, whose spaces and commas belong to the names
    value = re.compile(r"\w" if words else r"\d")
    rows = (line for line in reversed(lines) if not line.lstrip().startswith("#"))
    last = re.sub(r'"[^"]*"', "x", next((row for row in rows if value.search(row)), "")).strip()
    if ";" in last:
        return ";"
    if re.search(r"[^,\s] *\t\s*[^,\s]", last):
        return "\t"
    return " " if " " in last and "," not in last else ","


def is_float(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _MISSING.fullmatch(cell))


def _is_comment(cells: list[str]) -> bool:
    """A spreadsheet's error starts with # too, and so may the id before a row's numbers."""
    if not cells[0].startswith("#") or _MISSING.fullmatch(cells[0]):
        return False
    return len(cells) == 1 or not all(map(_is_value, cells[1:]))


def _is_data(cells: list[str]) -> bool:
    """Whether to leave it out might lose an input."""
    filled = [cell for cell in cells if cell]
    has_number = any(_NUMBER.fullmatch(cell) or is_float(cell) for cell in filled)
    return not _is_comment(cells) and (has_number or all(map(_is_value, filled)))


def _is_named_label(row: Row, above: list[Row], classes: ClassNames) -> bool:
    """Whether a row without numbers is the first below any header."""
    if _is_comment(row.cells) or _has_label_column(row.cells):
        return False
    if above and _has_label_column(above[-1].cells) and len(above[-1].cells) == len(row.cells):
        return True
    # Several names would be the header of one-hot columns.
    return row.cells[-1] in classes and not any(cell in classes for cell in row.cells[:-1])


def _has_label_column(cells: list[str]) -> bool:
    return any(cell.lower() in (*LABEL_COLUMNS, *LAST_LABEL_COLUMNS) for cell in cells)


def _has_known_name(cells: list[str]) -> bool:
    known = (*LABEL_COLUMNS, *LAST_LABEL_COLUMNS, *ID_COLUMNS)
    return any(cell.lower() in known for cell in cells)


def _counts(cells: list[str], start: int) -> bool:
    return cells == [str(start + k) for k in range(len(cells))]


def _may_be_header(first: list[str], second: list[str] | None) -> bool:
    """Whether a row looks like numbers for the columns, apart from one column at either end."""
    if second is None:
        return len(first) > 2 and _counts(first, 0)
    for cells in (first, first[1:], first[:-1]):
        if cells is not first and len(cells) < 3:  # too few to look like anything
            break
        if _counts(cells, 0) or (len(cells) > 3 and _counts(cells, 1)):
            return True
    if len(first) < 2 or not all(cell.isdecimal() for cell in first):
        return False
    # Such as years or wavelengths, above measurements.
    is_rising = all(float(a) < float(b) for a, b in itertools.pairwise(first))
    return is_rising and not any(cell.lstrip("-").isdecimal() for cell in second)
