"""A query read in its declared float types, as VNN-LIB 2.0 defines it.

There, each number is the nearest one of its type, and each sum or product is rounded. The formula
made here holds wherever the query does in that arithmetic, and in hardly any more places.
"""

import functools
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from polypath_specs.algebra import (
    RealReading,
    TermError,
    Terms,
    add,
    as_polynomial,
    divisor,
    mirrored,
    multiply,
    scale,
)
from polypath_specs.files import InputError
from polypath_specs.query import (
    EQUAL,
    GREATER,
    LESS,
    And,
    BoundTable,
    Formula,
    Inexact,
    Operation,
    Or,
    Query,
    Relation,
    Term,
    Written,
    variables_of,
)


def in_declared_types(query: Query) -> Query:
    table = query.bounds
    value, is_rounded = table.value.copy(), np.zeros(len(table.value), bool)
    for declaration in query.declarations:
        if declaration.is_float:
            atoms = table.of(declaration) & (abs(value) <= np.finfo(declaration.element_type).max)
            value[atoms], is_rounded[atoms] = value[atoms].astype(declaration.element_type), True

    def exact(atom: int) -> Fraction:
        return Fraction(value[atom]) if is_rounded[atom] else table.exact(atom)

    rounded = replace(table, value=value, is_exact=table.is_exact | is_rounded, exact=exact)
    reading = _FloatReading(query, rounded)
    try:
        formula = reading.formula(query.written)
    except TermError as error:
        raise InputError(query.source, str(error)) from None
    return replace(query, bounds=reading.table(), formula=formula, is_typed=True)


@dataclass(frozen=True)
class _Computed:
    """A term as floating point computes it: within `error` of the polynomial `value`.

    `size` and `error` are polynomials too, in the absolute values of the variables.
    """

    value: Terms
    size: Terms  # bounds both `value` and what is computed
    error: Terms


class _Arithmetic:
    """The rounding errors of one float type."""

    def __init__(self, name: str, is_mixed: bool) -> None:
        """If several types meet in a comparison, this is the coarsest, and may not be used."""
        self.type, self.is_mixed, self.limits = np.dtype(name).type, is_mixed, np.finfo(name)
        self.unit = Fraction(float(self.limits.eps)) / 2
        self.tiniest = Fraction(float(self.limits.smallest_subnormal))

    def term(self, term: Term, rounds_last: bool = True) -> _Computed:
        """Unless `rounds_last`, the result of the outermost operation is left unrounded."""
        if isinstance(term, Fraction):
            return self._number(term)
        if not isinstance(term, Operation):
            return _Computed({(term,): Fraction(1)}, {(term,): Fraction(1)}, {})
        if len(term.operands) == 1:
            only = self.term(term.operands[0], rounds_last)
            return _negated(only) if term.operator == "-" else only
        parts = [self.term(operand) for operand in term.operands]
        if term.operator in "+-":
            parts[1:] = map(_negated, parts[1:]) if term.operator == "-" else parts[1:]
            result = self._sum(parts, rounds_last)
        else:
            result = parts[0]
            for number, part in enumerate(parts[1:], 2):
                result = _product(result, _inverse(part) if term.operator == "/" else part)
                if rounds_last or number < len(parts):
                    result = self._rounded(result, 1, self.tiniest)
        # A checker may combine leading numbers in float64, and round only their result.
        if not any(variables_of(operand) for operand in term.operands[:2]):
            result = self._rounded(result, 2 * len(parts), self.tiniest)
        return result

    def _number(self, number: Fraction) -> _Computed:
        if abs(number) > Fraction(float(self.limits.max)):
            raise TermError(f"{float(number):g} is outside the range of {self.limits.dtype}")
        nearest = Fraction(float(self.type(float(number))))
        error: Terms = (
            {(): 2 * abs(nearest - number)} if self.is_mixed and nearest != number else {}
        )
        return _Computed({(): nearest}, add([{(): abs(nearest)}, error]), error)

    def _sum(self, parts: list[_Computed], rounds_last: bool) -> _Computed:
        """In any order."""
        total = _Computed(
            add(part.value for part in parts),
            add(part.size for part in parts),
            add(part.error for part in parts),
        )
        additions = sum(any(part.size.values()) for part in parts) - 1
        return self._rounded(total, additions - (not rounds_last), Fraction(0))

    def _rounded(self, term: _Computed, roundings: int, underflow: Fraction) -> _Computed:
        if roundings <= 0:
            return term
        factor = Fraction(1.001 * float(np.expm1(min(roundings * float(self.unit), 100))))
        lost = add([scale(term.size, factor), {(): underflow}])
        return _Computed(term.value, _shortened([term.size, lost]), _shortened([term.error, lost]))

    def halfway(self, number: Fraction, direction: int) -> Fraction:
        """Up to here, results are rounded to this number of the type."""
        with np.errstate(over="ignore"):
            beside = np.nextafter(self.type(float(number)), self.type(direction * np.inf))
        return (number + Fraction(float(beside))) / 2 if np.isfinite(beside) else number


def _shortened(parts: list[Terms]) -> Terms:
    """Their sum, rounded up so that the fractions do not grow with each operation."""
    return {
        monomial: Fraction(float(min(factor, Fraction(10**300))) * (1 + 2.0**-50))
        for monomial, factor in add(parts).items()
    }


def _negated(term: _Computed) -> _Computed:
    return replace(term, value=scale(term.value, -1))


def _product(a: _Computed, b: _Computed) -> _Computed:
    error = add([multiply(a.error, b.size), multiply(a.size, b.error)])
    return _Computed(multiply(a.value, b.value), multiply(a.size, b.size), error)


def _inverse(term: _Computed) -> _Computed:
    number = divisor(term.value)
    least = divisor({(): max(abs(number) - term.error.get((), Fraction(0)), Fraction(0))})
    return _Computed({(): 1 / number}, {(): 1 / least}, {(): 1 / least - 1 / abs(number)})


class _FloatReading(RealReading):
    def __init__(self, query: Query, table: BoundTable) -> None:
        super().__init__(table)
        self.query = query

    def relation(self, written: Relation) -> Formula:
        variables = variables_of(written.left) | variables_of(written.right)
        types = {self.query.declaration_of(variable).element_type for variable in variables}
        if not (floats := [name for name in types if name.startswith("float")]):
            return super().relation(written)
        if written.relation in (EQUAL, LESS | GREATER):
            junction, tie = (And, EQUAL) if written.relation == EQUAL else (Or, 0)
            sides = [replace(written, relation=side | tie) for side in (LESS, GREATER)]
            return junction(tuple(map(self.relation, sides)))
        if written.relation & GREATER:
            return self.relation(Relation(written.right, mirrored(written.relation), written.left))
        arithmetic = _Arithmetic(min(floats), is_mixed=len(types) > 1)
        return self._below(written.left, written.right, written.relation == LESS, arithmetic)

    def _below(self, left: Term, right: Term, strict: bool, arithmetic: _Arithmetic) -> Formula:
        """Rounding keeps order, so the last operation on each side often costs no error term.

        If round(a) < round(b) then a < b. And against a number, round(a) <= c says that a is at
        most halfway from c to the next number of the type.
        """
        pairs = ((left, right, 1), (right, left, -1))
        against = [p for p in pairs if isinstance(p[1], Fraction) and _rounds(p[0])]
        rounds_last = arithmetic.is_mixed or not (strict or against)
        a, b = arithmetic.term(left, rounds_last), arithmetic.term(right, rounds_last)
        difference = add([a.value, scale(b.value, -1)])
        if against and not rounds_last:
            ((operation, _, sign),) = against
            number = (b if sign > 0 else a).value[()]
            if number or not _is_sum(operation):  # a sum is rounded to zero only if it is zero
                halfway = arithmetic.halfway(number, -sign if strict else sign)
                difference[()] += sign * (number - halfway)
                strict &= halfway == number
                if halfway == number and not strict:  # everything beyond overflows anyway
                    return And(())
        return self._within(difference, add([a.error, b.error]), strict, arithmetic)

    def _within(
        self, difference: Terms, error: Terms, strict: bool, arithmetic: _Arithmetic
    ) -> Formula:
        """`difference`, which may be off by `error`, is below zero."""
        # The error is at least a unit of every result, so it reaches this before any overflows.
        ceiling = arithmetic.unit * Fraction(float(arithmetic.limits.max)) / 2
        fixed, varying = Fraction(0), {}
        for monomial, factor in error.items():
            sizes = [self._sizes[variable] for variable in monomial]
            if np.isfinite(sizes).all():
                fixed += functools.reduce(lambda x, size: x * Fraction(size), sizes, factor)
            elif factor:
                varying[monomial] = factor
        if fixed >= ceiling:
            return And(())
        difference = add([difference, {(): -fixed}])
        if not varying:
            return self.against_zero(difference, LESS if strict else LESS | EQUAL)
        side = Inexact(as_polynomial(difference), as_polynomial(varying), float(ceiling - fixed))
        return self.comparison(side, -difference[()], strict)

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        """(variables,) a bound on the size of each input that the query always bounds."""
        table, ends = self._table, np.full((2, self.query.size), np.inf)
        atoms = np.concatenate([np.zeros(0, int), *_asserted(self.query.written)])
        for end, sign, excluded in zip(ends, (1, -1), (GREATER, LESS), strict=True):
            limiting = atoms[table.relation[atoms] & excluded == 0]
            np.minimum.at(end, table.variable[limiting], sign * table.value[limiting])
        sizes = np.full(self.query.size, np.inf)
        sizes[self.query.inputs] = np.abs(ends).max(0)[self.query.inputs] * (1 + 2.0**-50)
        return sizes


def _asserted(written: Written) -> list[np.ndarray]:
    """The atoms of the bound table that hold whenever the whole query does."""
    if isinstance(written, And):
        return [atoms for part in written.parts for atoms in _asserted(part)]
    return [np.arange(written.start, written.stop)] if isinstance(written, range) else []


def _outermost(term: Term) -> Term:
    """Without a minus sign in front, which is exact."""
    while isinstance(term, Operation) and len(term.operands) == 1:
        term = term.operands[0]
    return term


def _rounds(term: Term) -> bool:
    return isinstance(_outermost(term), Operation)


def _is_sum(term: Term) -> bool:
    outermost = _outermost(term)
    return isinstance(outermost, Operation) and outermost.operator in "+-"
