"""VNN-LIB text to a Query."""

import itertools
import sys
from collections import defaultdict
from fractions import Fraction

from polypath_specs.bound_table import TableBuilder, exact_number
from polypath_specs.declarations import constants_network, declared_networks
from polypath_specs.files import FilePath, InputError, read_text
from polypath_specs.query import (
    EQUAL,
    GREATER,
    LESS,
    RELATIONS,
    And,
    Comparison,
    Formula,
    Monomial,
    Or,
    Query,
)
from polypath_specs.scanner import Expression, Item, Scan, scan

MAX_TERMS = 100_000  # of one product, multiplied out
MAX_DEGREE = 64

_ANY = LESS | EQUAL | GREATER
_RELATIONS = RELATIONS | {"!=": LESS | GREATER}
_MIRRORED = {
    LESS: GREATER,
    GREATER: LESS,
    LESS | EQUAL: GREATER | EQUAL,
    GREATER | EQUAL: LESS | EQUAL,
}
_COMMANDS = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")
_LARGEST = Fraction(sys.float_info.max)

Terms = dict[Monomial, Fraction]  # the empty monomial holds the constant


def read_query(path: FilePath) -> Query:
    return parse_query(read_text(path), str(path))


def parse_query(text: str, source: str = "<query>") -> Query:
    scanned = scan(text, source)
    constants, declared, asserts = [], [], []
    for statement in scanned.statements:
        match statement:
            case ["assert", _]:
                asserts.append(statement)
            case ["assert", *_]:
                raise scanned.error("assert takes exactly one condition", statement)
            case ["declare-const" | "declare-fun", *_]:
                constants.append(statement)
            case ["declare-network", *_]:
                declared.append(statement)
            case ["vnnlib-version", *version]:
                if version not in (["<2.0>"], ["<1.0>"]):
                    raise scanned.error("the version must be <1.0> or <2.0>", statement)
            case [command, *_] if command in _COMMANDS:
                pass  # SMT-LIB commands that do not change what is asked
            case _:
                raise scanned.error("expected a declaration or an assert", statement)
    if declared and (constants or scanned.constants):
        raise scanned.error("declare-network cannot be mixed with declare-const", declared[0])
    if declared:
        networks, variables = declared_networks(scanned, declared)
    elif constants or scanned.constants or asserts:
        network, variables = constants_network(scanned, constants)
        networks = [network]
    else:
        raise InputError(source, "the query is empty", 1)
    reader = _Reader(scanned, variables)
    formula = And(tuple(reader.condition(item[1], item, True) for item in asserts))
    return Query(
        source, "2.0" if declared else "1.0", tuple(networks), reader.table.build(), formula
    )


class _Reader:
    """Reads conditions and terms. `within` is the enclosing expression, for error messages."""

    def __init__(self, scanned: Scan, variables: dict[str, int]) -> None:
        self.scan = scanned
        self.variables = variables
        self.table = TableBuilder(scanned, variables)

    def condition(self, item: Item, within: Expression, positive: bool) -> Formula:
        """The condition, or its negation unless `positive`."""
        both, either = (And, Or) if positive else (Or, And)
        match item:
            case range() if positive:
                return item
            case range():
                bounds = map(self.table.describe, item)
                return Or(tuple(self.bound(v, _ANY ^ rel, number) for v, rel, number in bounds))
            case "true" | "false":
                return both(()) if item == "true" else either(())
            case Expression(["and" | "or" as word, *parts]):
                junction = both if word == "and" else either
                return junction(tuple([self.condition(part, item, positive) for part in parts]))
            case Expression(["not", part]):
                return self.condition(part, item, not positive)
            case Expression([str(word), _, _, *_]) if word in _RELATIONS:
                relation = _RELATIONS[word] if positive else _ANY ^ _RELATIONS[word]
                sides = itertools.pairwise([self.term(side, item) for side in item[1:]])
                links = [self.compare(_sum([a, _times(b, -1)]), relation, item) for a, b in sides]
                return links[0] if len(links) == 1 else both(tuple(links))
        where = item if isinstance(item, Expression) else within
        raise self.scan.error("expected and, or, or a comparison of two terms", where)

    def bound(self, variable: int, relation: int, number: Fraction) -> Formula:
        if relation == LESS | GREATER:
            return Or(tuple(self.table.add(variable, side, number) for side in (LESS, GREATER)))
        return self.table.add(variable, relation, number)

    def compare(self, terms: Terms, relation: int, within: Expression) -> Formula:
        """`terms` in that relation to zero."""
        limit = -terms.pop((), Fraction(0))
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not terms:
            sign = EQUAL if limit == 0 else LESS if limit > 0 else GREATER
            return And(()) if relation & sign else Or(())
        (monomial, factor), *others = terms.items()
        if not others and len(monomial) == 1:
            self.check_range([limit / factor], within)
            mirrored = _MIRRORED.get(relation, relation)
            return self.bound(monomial[0], relation if factor > 0 else mirrored, limit / factor)
        self.check_range(
            [limit, *terms.values(), *(4 / factor for factor in terms.values())], within
        )

        def below(sign: int, strict: bool) -> Comparison:
            return Comparison(tuple(sorted(_times(terms, sign).items())), sign * limit, strict)

        if relation == EQUAL:
            return And((below(1, False), below(-1, False)))
        if relation == LESS | GREATER:
            return Or((below(1, True), below(-1, True)))
        return below(1 if relation & LESS else -1, not relation & EQUAL)

    def check_range(self, numbers: list[Fraction], within: Expression) -> None:
        for number in numbers:
            if abs(number) > _LARGEST or number.denominator.bit_length() > 20_000:
                raise self.scan.error("a number here is outside the range of float64", within)

    def term(self, item: Item, within: Expression) -> Terms:
        match item:
            case str() if item[0] in "+-.0123456789":
                return {(): exact_number(self.scan, item)}
            case str():
                if (name := "".join(item.split())) not in self.variables:
                    raise self.scan.error(f"{item[:40]} is not declared", within)
                return {(self.variables[name],): Fraction(1)}
            case Expression(["+" | "-" | "*" | "/" as word, _, *_]):
                first, *rest = (self.term(part, item) for part in item[1:])
                if word == "+":
                    return _sum([first, *rest])
                if word == "-":
                    return _sum([first, _times(_sum(rest), -1)]) if rest else _times(first, -1)
                for other in rest:
                    if word == "/":
                        if other.keys() != {()} or not other[()]:
                            raise self.scan.error("can only divide by a non-zero number", item)
                        other = {(): 1 / other[()]}
                    first = self.product(first, other, item)
                return first
            case Expression([str() as only]):  # such as (-0.5)
                return self.term(only, item)
        where = item if isinstance(item, Expression) else within
        raise self.scan.error("expected a number, a variable, or a sum or product", where)

    def product(self, left: Terms, right: Terms, within: Expression) -> Terms:
        degree = sum(max(map(len, side)) for side in (left, right))
        if len(left) * len(right) > MAX_TERMS or degree > MAX_DEGREE:
            limits = f"{MAX_TERMS:,} terms and degree {MAX_DEGREE}"
            raise self.scan.error(f"this product exceeds the limits of {limits}", within)
        pairs = itertools.product(left.items(), right.items())
        terms = _sum([{tuple(sorted(a + b)): x * y} for (a, x), (b, y) in pairs])
        self.check_range(list(terms.values()), within)
        return terms


def _sum(parts: list[Terms]) -> Terms:
    total: Terms = defaultdict(Fraction)
    for part in parts:
        for monomial, factor in part.items():
            total[monomial] += factor
    return total


def _times(terms: Terms, sign: int) -> Terms:
    return {monomial: sign * factor for monomial, factor in terms.items()}
