"""VNN-LIB text to a Query."""

import itertools
import re
from fractions import Fraction

from polypath_specs.algebra import RealReading, TermError
from polypath_specs.bound_table import TableBuilder, exact_number
from polypath_specs.declarations import constants_network, declared_networks
from polypath_specs.files import FilePath, InputError, read_text
from polypath_specs.query import (
    EQUAL,
    GREATER,
    LESS,
    RELATIONS,
    And,
    Operation,
    Or,
    Query,
    Relation,
    Term,
    Written,
)
from polypath_specs.scanner import Expression, Item, Scan, scan

_ANY = LESS | EQUAL | GREATER
_RELATIONS = RELATIONS | {"!=": LESS | GREATER}
_COMMANDS = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")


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
            case ["vnnlib-version", *stated]:
                if not re.fullmatch(r"<0*[12]\.0+>", "".join(map(str, stated))):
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
    version = "2.0" if declared else "1.0"
    reader = _Reader(scanned, variables, takes_chains=version == "1.0")
    written = And(tuple(reader.condition(item[1], item, True) for item in asserts))
    reading = RealReading(reader.table.build())
    try:
        formula = reading.formula(written)
    except TermError as error:
        raise scanned.error(str(error), error.position) from None
    return Query(source, version, tuple(networks), reading.table(), written, formula)


class _Reader:
    """Reads conditions and terms. `within` is the enclosing expression, for error messages."""

    def __init__(self, scanned: Scan, variables: dict[str, int], takes_chains: bool) -> None:
        self.scan = scanned
        self.variables = variables
        # 2.0 needs no spaces between terms, so it would read (< a b-1.0) as the chain a < b < -1.
        self.takes_chains = takes_chains
        self.table = TableBuilder(scanned, variables)

    def condition(self, item: Item, within: Expression, positive: bool) -> Written:
        """The condition, or its negation unless `positive`."""
        both, either = (And, Or) if positive else (Or, And)
        match item:
            case range() if positive:
                return item
            case range():
                bounds = map(self.table.describe, item)
                return Or(tuple(Relation(v, _ANY ^ rel, number) for v, rel, number in bounds))
            case "true" | "false":
                return both(()) if item == "true" else either(())
            case Expression(["and" | "or" as word, *parts]):
                junction = both if word == "and" else either
                return junction(tuple([self.condition(part, item, positive) for part in parts]))
            case Expression(["not", part]):
                return self.condition(part, item, not positive)
            case Expression([str(word), _, _, *more]) if word in _RELATIONS and (
                self.takes_chains or not more
            ):
                relation = _RELATIONS[word] if positive else _ANY ^ _RELATIONS[word]
                sides = itertools.pairwise([self.term(side, item) for side in item[1:]])
                links = [Relation(a, relation, b, item.position) for a, b in sides]
                return links[0] if len(links) == 1 else both(tuple(links))
        where = item if isinstance(item, Expression) else within
        raise self.scan.error("expected and, or, or a comparison of two terms", where)

    def term(self, item: Item, within: Expression) -> Term:
        match item:
            case str() if item[0] in "+-.0123456789":
                return exact_number(self.scan, item)
            case str():
                try:
                    return self.variables["".join(item.split())]
                except KeyError:
                    raise self.scan.error(f"{item[:40]} is not declared", within) from None
            case Expression(["+" | "-" | "*" | "/" as word, _, *_]):
                operands = tuple(self.term(part, item) for part in item[1:])
                if word == "-" and len(operands) == 1 and isinstance(operands[0], Fraction):
                    return -operands[0]
                return Operation(word, operands)
            case Expression([str() as only]):  # such as (-0.5)
                return self.term(only, item)
        where = item if isinstance(item, Expression) else within
        raise self.scan.error("expected a number, a variable, or a sum or product", where)
