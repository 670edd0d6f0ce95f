"""Building the table of bounds from the scanner's runs."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

import numpy as np

from polypath_specs.query import RELATIONS, BoundTable
from polypath_specs.scanner import Scan

NUMBER = re.compile(r"[-+]?(?:\d{1,400}(?:\.\d{0,1100})?|\.\d{1,1100})(?:[eE][-+]?\d{1,3})?", re.A)
_BLOCK = 1 << 18  # characters converted at a time, which caps the memory that words take


def exact_number(scan: Scan, word: str) -> Fraction:
    if not NUMBER.fullmatch(word) or math.isinf(float(word)):
        raise scan.error(f"{word[:40]} is not a number in the range of float64", word)
    return Fraction(word)


def _words(block: str) -> list[str]:
    return block.replace("(", " ").replace(")", " ").split()


def _blocks(runs: list[str]) -> Iterator[str]:
    text, start = "".join(runs), 0
    while start < len(text):
        stop = text.find("(", start + _BLOCK)
        stop = len(text) if stop < 0 else stop
        yield text[start:stop]
        start = stop


class TableBuilder:
    def __init__(self, scan: Scan, variables: dict[str, int]) -> None:
        self._scan = scan
        self._variables = variables
        self._blocks = list(_blocks(scan.bound_runs))
        self._columns = [self._convert(block) for block in self._blocks]
        self._starts = [0, *itertools.accumulate(len(columns[0]) for columns in self._columns)]
        self._last: tuple[int, list[str]] = (-1, [])  # a block, and the numbers in it

    def _numbers(self, block: int) -> list[str]:
        if (last := self._last)[0] != block:
            last = self._last = block, _words(self._blocks[block])[2::3]
        return last[1]

    def _convert(self, block: str) -> tuple[np.ndarray, ...]:
        words = _words(block)
        count, numbers = len(words) // 3, words[2::3]
        try:
            variable = np.fromiter(map(self._variables.__getitem__, words[1::3]), np.intp, count)
        except KeyError as error:
            raise self._scan.error(f"{error.args[0]} is not declared", error.args[0]) from None
        relation = np.fromiter(map(RELATIONS.__getitem__, words[::3]), np.int8, count)
        try:
            value = np.fromiter(map(float, numbers), float, count)
        except ValueError:
            value = np.full(count, np.inf)
        for atom in np.flatnonzero(np.isinf(value)):
            exact_number(self._scan, numbers[atom])  # raises at the first one that is at fault
        # Only short binary fractions are worth testing for exactness. The rest round outwards.
        is_exact = np.fmod(value, 2.0**-12) == 0
        for word in set(itertools.compress(numbers, is_exact.tolist())):
            if not NUMBER.fullmatch(word) or Decimal(word) != Decimal(float(word)):
                exact_number(self._scan, word)
                is_exact &= value != float(word)
        return variable, relation, value, is_exact

    def exact(self, atom: int) -> Fraction:
        block = bisect.bisect_right(self._starts, atom) - 1
        return exact_number(self._scan, self._numbers(block)[atom - self._starts[block]])

    def describe(self, atom: int) -> tuple[int, int, Fraction]:
        """The variable, relation and number of a bound from the scanner."""
        block = bisect.bisect_right(self._starts, atom) - 1
        variable, relation, *_ = (c[atom - self._starts[block]] for c in self._columns[block])
        return int(variable), int(relation), self.exact(atom)

    def build(self) -> BoundTable:
        none = [np.zeros(0, dtype) for dtype in (np.intp, np.int8, float, bool)]
        variable, relation, value, is_exact = map(
            np.concatenate, zip(*self._columns, none, strict=True)
        )
        return BoundTable(variable, relation, value, is_exact, self.exact)
