"""Whether given values satisfy a query as it was written."""

import math
from fractions import Fraction

import numpy as np

from polypath_specs.query import EQUAL, GREATER, LESS, And, Comparison, Formula, Query


def holds(query: Query, values: np.ndarray, types: list[np.dtype | None]) -> bool:
    """Evaluate the query on `values` (variables,), in exact arithmetic.

    `types` has an entry for each declaration. Where it is a float type, a bound on that tensor is
    first rounded to it: that is how a float32 input can equal 0.1.
    """
    if not np.isfinite(values).all():
        return False
    table = query.bounds
    limit, settled = table.value.copy(), table.is_exact.copy()
    for declaration, dtype in zip(query.declarations, types, strict=True):
        if dtype is not None and dtype.kind == "f":
            span = declaration.variables
            own = (table.variable >= span.start) & (table.variable < span.stop)
            with np.errstate(over="ignore"):
                limit[own] = limit[own].astype(dtype)
            settled |= own
    value = values[table.variable]
    sign = np.where(value < limit, LESS, np.where(value > limit, GREATER, EQUAL))
    for atom in np.flatnonzero((sign == EQUAL) & ~settled).tolist():
        gap = Fraction(value[atom]) - table.exact(atom)
        sign[atom] = LESS if gap < 0 else GREATER if gap > 0 else EQUAL
    failures = np.concatenate([[0], np.cumsum(sign & table.relation == 0)])

    def true(formula: Formula) -> bool:
        if isinstance(formula, range):
            return bool(failures[formula.stop] == failures[formula.start])
        if isinstance(formula, Comparison):
            total = sum(
                factor * math.prod(Fraction(values[variable]) for variable in monomial)
                for monomial, factor in formula.polynomial
            )
            return total < formula.limit if formula.strict else total <= formula.limit
        return (all if isinstance(formula, And) else any)(map(true, formula.parts))

    return true(query.formula)
