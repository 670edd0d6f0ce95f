"""Whether given values satisfy a query as it was written."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from polypath_specs.query import (
    EQUAL,
    GREATER,
    LESS,
    And,
    Comparison,
    Operation,
    Or,
    Query,
    Relation,
    Term,
)

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def passes_checker(query: Query, tensors: Sequence[np.ndarray]) -> bool:
    """Whether VNN-COMP's checker takes these for a counterexample, reading it in floating point.

    There is a tensor for each declaration, in the model's own type.
    """
    types = [
        np.dtype(float) if query.version == "1.0" and declaration.role != "input" else tensor.dtype
        for declaration, tensor in zip(query.declarations, tensors, strict=True)
    ]
    return holds_in_floats(query, _flat(tensors), types)


def is_witness(query: Query, tensors: Sequence[np.ndarray]) -> bool:
    """They must pass the checker, and a query over the reals must hold in exact arithmetic too."""
    types = [
        tensor.dtype if declaration.role == "input" else None
        for declaration, tensor in zip(query.declarations, tensors, strict=True)
    ]
    return passes_checker(query, tensors) and (
        query.is_typed or holds(query, _flat(tensors), types)
    )


def _flat(tensors: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([tensor.ravel() for tensor in tensors], dtype=float)


def holds(query: Query, values: np.ndarray, types: Sequence[np.dtype | None]) -> bool:
    """Evaluate the query on `values` (variables,), in exact arithmetic.

    `types` has an entry for each declaration. Where it is a float type, a bound on that tensor is
    first rounded to it: that is how a float32 input can equal 0.1.
    """

    def compare(comparison: Comparison) -> bool:
        assert isinstance(comparison.side, tuple), "only a query over the reals has an exact truth"
        total = sum(
            factor * math.prod(Fraction(values[variable]) for variable in monomial)
            for monomial, factor in comparison.side
        )
        return total < comparison.limit if comparison.strict else total <= comparison.limit

    return _evaluate(query, query.formula, values, types, compare)


def holds_in_floats(query: Query, values: np.ndarray, types: Sequence[np.dtype]) -> bool:
    """The same with each operation rounded to its variables' type, as NumPy computes it."""
    type_of = dict(zip(query.declarations, types, strict=True))

    def compute(term: Term) -> Any:
        if isinstance(term, Fraction):
            return float(term)  # Python's floats take on the type of what they meet
        if not isinstance(term, Operation):
            dtype = type_of[query.declaration_of(term)]
            return dtype.type(values[term]) if dtype.kind == "f" else float(values[term])
        first, *rest = map(compute, term.operands)
        if term.operator == "-" and not rest:
            return -first
        return functools.reduce(_OPERATORS[term.operator], rest, first)

    def compare(written: Relation) -> bool:
        try:
            left, right = compute(written.left), compute(written.right)
        except ZeroDivisionError:
            return False
        sign = LESS * (left < right) + EQUAL * (left == right) + GREATER * (left > right)
        return bool(sign & written.relation)

    with np.errstate(all="ignore"):
        return _evaluate(query, query.written, values, types, compare)


def _evaluate(
    query: Query,
    formula: Any,
    values: np.ndarray,
    types: Sequence[np.dtype | None],
    compare: Callable[[Any], bool],
) -> bool:
    if not np.isfinite(values).all():
        return False
    table = query.bounds
    limit, settled = table.value.copy(), table.is_exact.copy()
    for declaration, dtype in zip(query.declarations, types, strict=True):
        if dtype is not None and dtype.kind == "f":
            atoms = table.of(declaration)
            with np.errstate(over="ignore"):
                limit[atoms] = limit[atoms].astype(dtype)
            settled |= atoms
    value = values[table.variable]
    sign = np.where(value < limit, LESS, np.where(value > limit, GREATER, EQUAL))
    for atom in np.flatnonzero((sign == EQUAL) & ~settled).tolist():
        gap = Fraction(value[atom]) - table.exact(atom)
        sign[atom] = LESS if gap < 0 else GREATER if gap > 0 else EQUAL
    failures = np.concatenate([[0], np.cumsum(sign & table.relation == 0)])

    def true(part: Any) -> bool:
        if isinstance(part, range):
            return bool(failures[part.stop] == failures[part.start])
        if isinstance(part, And | Or):
            return (all if isinstance(part, And) else any)(map(true, part.parts))
        return compare(part)

    return true(formula)
