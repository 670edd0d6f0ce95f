"""Algebra on affine expressions that are not yet nodes. Each step is exact or carries its error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polypath import rounding
from polypath.graph import Dense, Linear, Operator, Sparse

_LEAST_FACTOR = 1e-150  # the product of two larger numbers does not underflow in float64


def exactly(terms: Sequence[tuple[int, Operator]], size: int, **fields: Any) -> Linear:
    return Linear(tuple(terms), np.zeros(size), np.zeros(size), **fields)


def _inflate(error: np.ndarray) -> np.ndarray:
    return error * (1 + rounding.gamma(0))


def _weights(*operators: Operator) -> np.ndarray:
    """The sizes of all their non-zero weights."""
    found = [np.zeros(0)]

    def note(weights: np.ndarray) -> np.ndarray:
        found.append(np.abs(weights[weights != 0]))
        return weights

    for operator in operators:
        operator.map(note)
    return np.concatenate(found)


def _is_moderate(*sizes: np.ndarray) -> bool:
    """Whether products of these are safe from underflow, so that their errors are relative."""
    return all(np.abs(size).min(initial=1, where=size != 0) > _LEAST_FACTOR for size in sizes)


def varying(x: Linear) -> np.ndarray:
    """Which neurons have a weight that is not zero."""
    found = np.zeros(x.size, bool)
    for _, operator in x.terms:
        found |= operator.absolute(np.ones(operator.shape[1])) != 0
    return found


def add(x: Linear, y: Linear) -> Linear:
    bias, error = rounding.sum_with_error(x.bias, y.bias)
    terms = list(x.terms)
    for source, new in y.terms:
        for position, (earlier, old) in enumerate(terms):
            if earlier == source and (both := _merged(old, new, exact=not x.drift + y.drift)):
                terms[position] = (source, both)
                break
        else:
            terms.append((source, new))
    places = y.places if x.places is None else x.places
    return Linear(
        tuple(terms), bias, _inflate(x.error + y.error + error), max(x.drift, y.drift), places
    )


def _merged(a: Operator, b: Operator, exact: bool) -> Sparse | None:
    """The sum of two sparse operators. Weights are added only if they and their sum are exact."""
    if not (isinstance(a, Sparse) and isinstance(b, Sparse)):
        return None
    parts = ((a.row, b.row), (a.column, b.column), (a.weight, b.weight))
    rows, columns, weights = map(np.concatenate, parts)
    cells = rows * a.shape[1] + columns
    order = np.argsort(cells, kind="stable")
    twin = np.flatnonzero(np.diff(cells[order]) == 0)
    first, second = order[twin], order[twin + 1]
    weights[first], error = rounding.sum_with_error(weights[first], weights[second])
    weights[second] = 0
    if error.any() or (len(twin) and not exact):
        return None
    kept = weights != 0
    return Sparse((rows[kept], columns[kept], weights[kept]), a.shape)


def scale(x: Linear, factor: np.ndarray, roundings: int) -> Linear | None:
    """None if the factor cannot be folded into the expression's operators."""
    exact = not roundings and bool(np.isin(factor, (-1, 0, 1)).all())
    if not (exact or roundings):  # float64 holds the product of two float32 numbers
        numbers = np.concatenate([_weights(*(op for _, op in x.terms)), x.bias, factor])
        exact = bool((numbers.astype(np.float32) == numbers).all())
    terms = []
    for source, operator in x.terms:
        scaled = operator.scaled(factor)
        if scaled is None:
            return None
        terms.append((source, scaled))
    if not exact:
        sizes = _weights(*(op for _, op in x.terms))
        if not _is_moderate(sizes, factor) and (sizes != 1).any():
            return None
    drift, bias = 0.0 if exact else rounding.gamma(roundings), x.bias * factor
    error = _inflate(x.error * np.abs(factor)) + drift * np.abs(bias)
    if not exact:
        error += rounding.underflow() * ((x.bias != 0) | (x.error != 0))
    return Linear(tuple(terms), bias, error, x.drift + drift, x.places)


def rows_of(x: Linear, rows: np.ndarray) -> Linear:
    terms = [(s, op.of_rows(rows)) for s, op in x.terms]
    places = None if x.places is None else x.places[rows]
    return Linear(tuple(terms), x.bias[rows], x.error[rows], x.drift, places)


def stack(parts: Sequence[Linear]) -> Linear:
    """Expressions that only gather, one below the other."""
    entries: dict[int, list] = {}
    sizes = {source: operator.shape[1] for part in parts for source, operator in part.terms}
    start = 0
    for part in parts:
        for source, operator in part.terms:
            rows, columns, weights = operator.entries(np.arange(part.size))
            entries.setdefault(source, []).append((rows + start, columns, weights))
        start += part.size
    terms = []
    for source, pieces in entries.items():
        rows, columns, weights = map(np.concatenate, zip(*pieces, strict=True))
        terms.append((source, Sparse((rows, columns, weights), (start, sizes[source]))))
    places = [np.zeros(part.size, int) if part.places is None else part.places for part in parts]
    return Linear(
        tuple(terms),
        np.concatenate([part.bias for part in parts]),
        np.concatenate([part.error for part in parts]),
        max(part.drift for part in parts),
        np.concatenate(places) if any(part.places is not None for part in parts) else None,
    )


def compose(outer: Dense | Sparse, inner: Linear) -> Linear | None:
    """`outer` after `inner` as one expression, if `inner` only moves, scales and adds neurons."""
    terms, drift = [], inner.drift
    for source, operator in inner.terms:
        if not isinstance(operator, Sparse) or operator.shape[1] > 4 * inner.size:
            return None
        if operator.counts.max() > 2:
            return None
        is_signs = bool(np.isin(operator.weight, (-1, 1)).all())
        if operator.T.counts.max(initial=0) > 1:  # weights of `outer` get added up
            if inner.drift or not is_signs or not _sums_exactly(_weights(outer), operator.fan):
                return None
        elif not operator.is_gather and inner.drift:
            return None
        elif not is_signs:
            if not _is_moderate(operator.weight, _weights(outer)):
                return None
            drift = inner.drift + rounding.gamma(0)
        terms.append((source, _product(outer, operator)))
    places = np.arange(outer.shape[0]) if isinstance(outer, Sparse) else None
    if not (inner.bias.any() or inner.error.any()):
        return exactly(terms, outer.shape[0], drift=drift, places=places)
    factor = rounding.gamma(inner.size)
    error = outer.absolute(inner.error * (1 + factor) + factor * np.abs(inner.bias))
    error += inner.size * rounding.underflow()
    return Linear(tuple(terms), outer(inner.bias), error, drift, places)


def _sums_exactly(sizes: np.ndarray, count: int) -> bool:
    """Whether float64 holds every sum of so many of these numbers."""
    is_float32 = bool((sizes.astype(np.float32) == sizes).all())
    return is_float32 and count * sizes.max(initial=0) < 2**28 * sizes.min(initial=np.inf)


def _product(outer: Dense | Sparse, inner: Sparse) -> Operator:
    if inner.is_identity:
        return outer
    if isinstance(outer, Dense):
        return Dense(np.ascontiguousarray(inner.T(outer.matrix)))
    product = (outer.compressed @ inner.compressed).tocoo()
    product.eliminate_zeros()
    return Sparse(
        (product.row.astype(np.intp), product.col.astype(np.intp), product.data), product.shape
    )


def twins(x: Linear) -> tuple[np.ndarray, np.ndarray] | None:
    """For each neuron the first that is exactly equal or opposite to it, and the sign between them.

    None if no neuron has a twin.
    """
    if x.drift or x.error.any() or not all(isinstance(op, Dense | Sparse) for _, op in x.terms):
        return None
    # Twins have equal or opposite values at any point. Those that do at one scattered point are
    # suspects, whose weights are then compared exactly.
    mark = x.bias + sum(
        op(np.cos(source + np.arange(op.shape[1]) ** 2.0)) for source, op in x.terms
    )
    _, first, same = np.unique(
        np.abs(mark).astype(np.float32), return_index=True, return_inverse=True
    )
    first = first[same]
    suspects = np.flatnonzero(first != np.arange(x.size))
    if not len(suspects):
        return None
    sign = np.where(mark * mark[first] < 0, -1.0, 1.0)
    differs = x.bias[suspects] != (sign * x.bias[first])[suspects]
    for _, operator in x.terms:
        a, b = (
            Sparse(operator.entries(rows), (len(rows), operator.shape[1]))
            for rows in (suspects, first[suspects])
        )
        if (difference := _merged(a, b.scaled(-sign[suspects]), exact=True)) is None:
            return None
        differs |= difference.counts > 0
    first[suspects[differs]], sign[suspects[differs]] = suspects[differs], 1
    return None if differs.all() else (first, sign)
