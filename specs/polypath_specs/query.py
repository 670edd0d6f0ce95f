"""A parsed query. Both versions of VNN-LIB share this model.

Every scalar of every declared tensor is one *variable*, numbered in order of declaration and
row-major within a tensor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

import numpy as np

# A relation is the set of signs of (left - right) that satisfy it.
LESS, EQUAL, GREATER = 1, 2, 4
RELATIONS = {
    "<": LESS,
    "<=": LESS | EQUAL,
    "=": EQUAL,
    "==": EQUAL,
    ">=": GREATER | EQUAL,
    ">": GREATER,
}

Role = Literal["input", "hidden", "output"]
Monomial = tuple[int, ...]  # the variables multiplied, sorted
Polynomial = tuple[tuple[Monomial, Fraction], ...]  # sorted, without a constant term


@dataclass(frozen=True)
class Declaration:
    name: str
    role: Role
    element_type: str  # "real", or ONNX's name for a type
    shape: tuple[int, ...]
    start: int  # its first variable
    tensor: str | None = None  # the ONNX tensor that a hidden declaration names

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.element_type.startswith("float")

    @property
    def variables(self) -> slice:
        return slice(self.start, self.start + self.size)


@dataclass(frozen=True)
class Network:
    name: str
    declarations: tuple[Declaration, ...]
    equal_to: str | None = None
    isomorphic_to: str | None = None

    def declared(self, role: Role) -> list[Declaration]:
        return [declaration for declaration in self.declarations if declaration.role == role]


@dataclass(frozen=True)
class BoundTable:
    """Every comparison of one variable with a number. Large queries are nearly all of this kind."""

    variable: np.ndarray  # (atoms,)
    relation: np.ndarray  # (atoms,)
    value: np.ndarray  # (atoms,) the float64 nearest to the number
    is_exact: np.ndarray  # (atoms,) true only where `value` is known to be the number itself
    exact: Callable[[int], Fraction]  # an atom's number as written

    def of(self, declaration: Declaration) -> np.ndarray:
        """(atoms,) which are bounds on this tensor."""
        span = declaration.variables
        return (self.variable >= span.start) & (self.variable < span.stop)


@dataclass(frozen=True)
class Operation:
    operator: str  # +, -, * or /, from left to right
    operands: tuple["Term", ...]


Term = int | Fraction | Operation  # an int is a variable


def variables_of(term: Term) -> set[int]:
    if isinstance(term, Operation):
        return set().union(*map(variables_of, term.operands))
    return set() if isinstance(term, Fraction) else {term}


@dataclass(frozen=True)
class Relation:
    """A comparison as it was written."""

    left: Term
    relation: int
    right: Term
    position: int = 0  # in the text


@dataclass(frozen=True)
class Inexact:
    """A polynomial as floating point computes it: off by up to `error`.

    That is a polynomial in the variables' absolute values. Where it exceeds `ceiling`, the
    computation may overflow, and nothing is known of it.
    """

    polynomial: Polynomial
    error: Polynomial
    ceiling: float


@dataclass(frozen=True)
class Comparison:
    """`side < limit` if strict, else `side <= limit`."""

    side: Polynomial | Inexact
    limit: Fraction
    strict: bool


@dataclass(frozen=True)
class And:
    parts: tuple[Any, ...]  # all of `Written`, or all of `Formula`


@dataclass(frozen=True)
class Or:
    parts: tuple[Any, ...]


# A range is the conjunction of those atoms of the bound table.
Written = range | Relation | And | Or
Formula = range | Comparison | And | Or


@dataclass(frozen=True)
class Query:
    source: str
    version: str
    networks: tuple[Network, ...]
    bounds: BoundTable
    written: Written  # without `not`, but with its arithmetic as it stands
    formula: Formula  # the same, multiplied out
    is_typed: bool = False  # whether `formula` is read in the declared types, or over the reals

    @cached_property
    def declarations(self) -> list[Declaration]:
        return [declaration for network in self.networks for declaration in network.declarations]

    @property
    def size(self) -> int:
        return sum(declaration.size for declaration in self.declarations)

    @cached_property
    def inputs(self) -> np.ndarray:
        """The variables that are inputs."""
        is_input = np.zeros(self.size, bool)
        for declaration in self.declarations:
            is_input[declaration.variables] = declaration.role == "input"
        return np.flatnonzero(is_input)

    def declaration_of(self, variable: int) -> Declaration:
        return next(
            declared for declared in self.declarations if variable < declared.start + declared.size
        )

    def name_of(self, variable: int) -> str:
        declaration = self.declaration_of(variable)
        offset = variable - declaration.start
        if self.version == "1.0":
            return f"{declaration.name}_{offset}"
        index = ",".join(map(str, np.unravel_index(offset, declaration.shape)))
        return f"{declaration.name}[{index}]" if index else declaration.name
