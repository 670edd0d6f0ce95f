"""Multiplying a query's terms out, so that each comparison is a polynomial against a number."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from polypath_specs.query import (
    EQUAL,
    GREATER,
    LESS,
    And,
    BoundTable,
    Comparison,
    Formula,
    Inexact,
    Monomial,
    Operation,
    Or,
    Polynomial,
    Relation,
    Term,
    Written,
)

MAX_TERMS = 100_000  # of one product, multiplied out
MAX_DEGREE = 64

_LARGEST = Fraction(sys.float_info.max)

Terms = dict[Monomial, Fraction]  # the empty monomial holds the constant


class TermError(ValueError):
    """A term that cannot be multiplied out. `position` is that of its comparison in the text."""

    position = 0


def mirrored(relation: int) -> int:
    """The relation with its two sides swapped."""
    less = LESS if relation & GREATER else 0
    greater = GREATER if relation & LESS else 0
    return less | (relation & EQUAL) | greater


def add(parts: Iterable[Terms]) -> Terms:
    total: Terms = defaultdict(Fraction)
    for part in parts:
        for monomial, factor in part.items():
            total[monomial] += factor
    return total


def scale(terms: Terms, number: Fraction | int) -> Terms:
    return {monomial: number * factor for monomial, factor in terms.items()}


def multiply(left: Terms, right: Terms) -> Terms:
    degree = sum(max(map(len, side), default=0) for side in (left, right))
    if len(left) * len(right) > MAX_TERMS or degree > MAX_DEGREE:
        limits = f"{MAX_TERMS:,} terms and degree {MAX_DEGREE}"
        raise TermError(f"this product exceeds the limits of {limits}")
    pairs = itertools.product(left.items(), right.items())
    terms = add({tuple(sorted(a + b)): x * y} for (a, x), (b, y) in pairs)
    _check_range(terms.values())
    return terms


def divisor(terms: Terms) -> Fraction:
    if terms.keys() != {()} or not terms[()]:
        raise TermError("can only divide by a non-zero number")
    return terms[()]


def expand(term: Term) -> Terms:
    """The term's value over the real numbers."""
    if not isinstance(term, Operation):
        return {(): term} if isinstance(term, Fraction) else {(term,): Fraction(1)}
    first, *rest = map(expand, term.operands)
    if term.operator == "+":
        return add([first, *rest])
    if term.operator == "-":
        return add([first, scale(add(rest), -1)]) if rest else scale(first, -1)
    for other in rest:
        first = multiply(first, {(): 1 / divisor(other)} if term.operator == "/" else other)
    return first


def as_polynomial(terms: Terms) -> Polynomial:
    """Without the constant."""
    return tuple(sorted(pair for pair in terms.items() if all(pair)))


def _check_range(numbers: Iterable[Fraction]) -> None:
    for number in numbers:
        if abs(number) > _LARGEST or number.denominator.bit_length() > 20_000:
            raise TermError("a number here is outside the range of float64")


class RealReading:
    """Turns a query as written into a formula over the real numbers.

    A comparison that comes down to one variable against a number joins the table of bounds.
    """

    def __init__(self, table: BoundTable) -> None:
        self._table = table
        self._added: list[tuple[int, int, Fraction]] = []  # variable, relation, number

    def formula(self, written: Written) -> Formula:
        if isinstance(written, range):
            return written
        if isinstance(written, And | Or):
            return type(written)(tuple([self.formula(part) for part in written.parts]))
        try:
            return self.relation(written)
        except TermError as error:
            error.position = written.position
            raise

    def relation(self, written: Relation) -> Formula:
        difference = add([expand(written.left), scale(expand(written.right), -1)])
        return self.against_zero(difference, written.relation)

    def against_zero(self, terms: Terms, relation: int) -> Formula:
        if relation == LESS | GREATER:
            return Or((self.against_zero(terms, LESS), self.against_zero(terms, GREATER)))
        limit, polynomial = -terms.get((), Fraction(0)), as_polynomial(terms)
        if not polynomial:
            sign = EQUAL if limit == 0 else LESS if limit > 0 else GREATER
            return And(()) if relation & sign else Or(())
        (monomial, factor), *others = polynomial
        if not others and len(monomial) == 1:
            _check_range([limit / factor])
            solved = relation if factor > 0 else mirrored(relation)
            self._added.append((monomial[0], solved, limit / factor))
            stop = len(self._table.value) + len(self._added)
            return range(stop - 1, stop)
        if relation == EQUAL:
            sides = (LESS | EQUAL, GREATER | EQUAL)
            return And(tuple(self.against_zero(terms, side) for side in sides))
        if relation & GREATER:
            return self.against_zero(scale(terms, -1), mirrored(relation))
        return self.comparison(polynomial, limit, strict=not relation & EQUAL)

    @staticmethod
    def comparison(side: Polynomial | Inexact, limit: Fraction, strict: bool) -> Comparison:
        factors = [factor for _, factor in (side.polynomial if isinstance(side, Inexact) else side)]
        _check_range([limit, *factors, *(4 / factor for factor in factors)])
        return Comparison(side, limit, strict)

    def table(self) -> BoundTable:
        """With the bounds that `formula` has added."""
        old, numbers = self._table, [number for _, _, number in self._added]
        return BoundTable(
            np.append(old.variable, np.array([bound[0] for bound in self._added], np.intp)),
            np.append(old.relation, np.array([bound[1] for bound in self._added], np.int8)),
            np.append(old.value, np.array([float(number) for number in numbers], float)),
            np.append(old.is_exact, np.array([float(n) == n for n in numbers], bool)),
            self._exact,
        )

    def _exact(self, atom: int) -> Fraction:
        earlier = len(self._table.value)
        return self._table.exact(atom) if atom < earlier else self._added[atom - earlier][2]
