"""From the query's inputs to the graph's.

A pinned input becomes a constant. An input that the query ties to another, as in `a <= b` or
`a == b`, becomes that other plus a difference, so that bounds keep the relation between them.
"""

from dataclasses import dataclass, replace

import numpy as np

from polypath import rounding
from polypath.graph import Linear, Sparse
from polypath.model.tensor import Builder, Tensor
from polypath_specs import Disjuncts
from polypath_specs.normal_form import Form, is_point, signed


@dataclass(frozen=True)
class Inputs:
    """The query's inputs, as an affine function of the graph's."""

    expression: Linear
    free: np.ndarray  # for each input of the graph, the query's input that it stands for
    anchor: np.ndarray  # for each input of the query, the one that it is a difference from, or -1
    dtypes: np.ndarray  # and the code of its type in the model

    def tensor(self, rounding: bool) -> Tensor:
        builder, (_, operator) = Builder(len(self.free), rounding), self.expression.terms[0]
        if isinstance(operator, Sparse) and operator.is_identity:
            return builder.tensor(0)
        return Tensor(builder, self.expression, np.arange(self.expression.size))

    def restore(self, point: np.ndarray) -> np.ndarray:
        return self.expression.combine([point]) + self.expression.bias

    def project(self, values: np.ndarray) -> np.ndarray:
        """The opposite of `restore`."""
        return (values - np.where(self.anchor < 0, 0, values[..., self.anchor]))[..., self.free]


def reduce_inputs(
    disjuncts: Disjuncts, forms: list[Form], variables: np.ndarray, dtypes: np.ndarray
) -> tuple[Inputs, Disjuncts]:
    """The disjuncts over the graph's inputs. `forms` may grow.

    `variables` and `dtypes` have each input's number in the query, and its type's code.
    """
    pinned = is_point(disjuncts.lower.min(0), disjuncts.upper.max(0))
    lower, upper = _widen(disjuncts.lower, disjuncts.upper, dtypes)
    disjuncts, anchor = replace(disjuncts, lower=lower, upper=upper), np.full(len(pinned), -1)
    related = _differences(disjuncts, forms, variables)
    for (first, second), (least, most, pair_rows) in related.items():
        if (anchor[[first, second]] >= 0).any() or second in anchor:
            continue
        if pinned[first] != pinned[second]:
            ends = (first, second, least, most) if pinned[first] else (second, first, -most, -least)
            if first not in anchor and _follow(disjuncts, *ends):
                pinned[[first, second]] = True
        if pinned[[first, second]].any():
            continue
        anchor[second] = first
        disjuncts = _tie(disjuncts, forms, variables, first, second, least, most, pair_rows)
        pinned[second] = is_point(np.array(least), np.array(most))
    free, column = np.flatnonzero(~pinned), np.cumsum(~pinned) - 1
    tied = np.flatnonzero(anchor >= 0)
    rows = np.concatenate([free, tied])
    columns = np.concatenate([column[free], column[anchor[tied]]])
    free = free if len(free) else np.zeros(1, int)  # a graph has some input, if only an unused one
    operator = Sparse((rows, columns, np.ones(len(rows))), (len(pinned), len(free)))
    ball = rounding.centre_radius(disjuncts.lower.min(0), disjuncts.upper.max(0))
    expression = Linear(((0, operator),), *np.where(pinned, ball, 0))
    boxes = {"lower": disjuncts.lower[:, free], "upper": disjuncts.upper[:, free]}
    return Inputs(expression, free, anchor, dtypes), replace(disjuncts, **boxes)


def _widen(
    lower: np.ndarray, upper: np.ndarray, dtypes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take in each bound's nearest number of the input's type, since a witness may lie there."""
    lower, upper = lower.copy(), upper.copy()
    for code in np.unique(dtypes):
        of_type, dtype = dtypes == code, np.dtype(code)
        if dtype.kind == "f":
            lower[:, of_type] = np.minimum(lower[:, of_type], lower[:, of_type].astype(dtype))
            upper[:, of_type] = np.maximum(upper[:, of_type], upper[:, of_type].astype(dtype))
    return lower, upper


def _differences(
    disjuncts: Disjuncts, forms: list[Form], variables: np.ndarray
) -> dict[tuple[int, int], tuple[float, float, list[int]]]:
    """For pairs of inputs, the range of second - first that all disjuncts ask, and its forms."""
    found: dict[tuple[int, int], tuple[float, float, list[int]]] = {}
    for number, form in enumerate(forms):
        match form:
            case (((a,), x), ((b,), y)) if (
                x == -y and abs(x) == 1 and np.isin([a, b], variables).all()
            ):
                limit = np.where(disjuncts.form == number, disjuncts.limit, np.inf).min(1).max()
                if limit < np.inf:
                    first, second = np.searchsorted(variables, [a, b]).tolist()
                    least, most, rows = found.get((first, second), (-np.inf, np.inf, []))
                    least, most = (least, limit) if y > 0 else (-limit, most)
                    found[first, second] = least, most, [*rows, number]
    return found


def _follow(disjuncts: Disjuncts, pinned: int, other: int, least: float, most: float) -> bool:
    """Narrow an input that lies from `least` to `most` above a pinned one. Is it now pinned too?"""
    low, high = disjuncts.lower[:, pinned], disjuncts.upper[:, pinned]
    lower, upper = disjuncts.lower[:, other], disjuncts.upper[:, other]
    np.maximum(lower, rounding.down(low + least) if least else low, out=lower)
    np.minimum(upper, rounding.up(high + most) if most else high, out=upper)
    return least == most == 0 and bool((lower <= upper).all())


def _tie(
    disjuncts: Disjuncts,
    forms: list[Form],
    variables: np.ndarray,
    first: int,
    second: int,
    least: float,
    most: float,
    rows: list[int],
) -> Disjuncts:
    """Column `second` of the boxes comes to stand for second - first."""
    lower, upper, count = disjuncts.lower, disjuncts.upper, len(disjuncts)
    low, high = lower[:, second].copy(), upper[:, second].copy()
    # The new box says all that the rows did, unless they were strict or some disjunct asks more.
    implied = (
        np.isin(disjuncts.form, rows) & ~disjuncts.strict & np.isin(disjuncts.limit, (most, -least))
    )
    implied &= (most == -least) | (len(rows) == 1)
    limit = np.where(implied, np.inf, disjuncts.limit)
    lower[:, first] = np.maximum(lower[:, first], low if most == 0 else rounding.down(low - most))
    upper[:, first] = np.minimum(upper[:, first], high if least == 0 else rounding.up(high - least))
    lower[:, second] = np.maximum(least, rounding.down(low - upper[:, first]))
    upper[:, second] = np.minimum(most, rounding.up(high - lower[:, first]))
    if least == most == 0:
        return replace(disjuncts, limit=limit)
    numbers = [len(forms), len(forms) + 1]  # its own bounds become rows
    forms += [signed(int(variables[second]), sign) for sign in (-1, 1)]
    return replace(
        disjuncts,
        form=np.hstack([disjuncts.form, np.tile(numbers, (count, 1))]),
        limit=np.hstack([limit, np.column_stack([-low, high])[disjuncts.box]]),
        strict=np.hstack([disjuncts.strict, np.zeros((count, 2), bool)]),
    )
