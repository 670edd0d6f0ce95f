"""A parsed query. Both versions of VNN-LIB share this model.

Every scalar of every declared tensor is one *variable*, numbered in order of declaration and
row-major within a tensor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Literal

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


@dataclass(frozen=True)
class Comparison:
    """`polynomial < limit` if strict, else `polynomial <= limit`."""

    polynomial: Polynomial
    limit: Fraction
    strict: bool


@dataclass(frozen=True)
class And:
    parts: tuple["Formula", ...]


@dataclass(frozen=True)
class Or:
    parts: tuple["Formula", ...]


# A range is the conjunction of those atoms of the bound table.
Formula = range | Comparison | And | Or


@dataclass(frozen=True)
class Query:
    source: str
    version: str
    networks: tuple[Network, ...]
    bounds: BoundTable
    formula: Formula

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

    def typed(self) -> "Query":
        """With each bound on a float16, float32 or float64 tensor read as a number of that type."""
        table = self.bounds
        value, typed = table.value.copy(), np.zeros(len(table.value), bool)
        for declaration in self.declarations:
            if declaration.element_type.startswith("float"):
                span, largest = declaration.variables, np.finfo(declaration.element_type).max
                own = (
                    (table.variable >= span.start)
                    & (table.variable < span.stop)
                    & (abs(value) <= largest)
                )
                value[own], typed[own] = value[own].astype(declaration.element_type), True

        def exact(atom: int) -> Fraction:
            return Fraction(value[atom]) if typed[atom] else table.exact(atom)

        return replace(
            self, bounds=replace(table, value=value, is_exact=table.is_exact | typed, exact=exact)
        )

    def name_of(self, variable: int) -> str:
        declaration = next(d for d in self.declarations if variable < d.variables.stop)
        offset = variable - declaration.start
        if self.version == "1.0":
            return f"{declaration.name}_{offset}"
        index = ",".join(map(str, np.unravel_index(offset, declaration.shape)))
        return f"{declaration.name}[{index}]" if index else declaration.name
