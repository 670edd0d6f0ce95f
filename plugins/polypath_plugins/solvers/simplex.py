"""The simplex method in rational arithmetic, for tiny programs."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np


def maximise(matrix: Sequence[Sequence[Any]], limits: Sequence[Any]) -> list[Fraction] | None:
    """The x >= 0 with matrix @ x <= limits whose last entry is largest, or None if there is none.

    The last row must bound that entry alone, which gives the dual method its feasible start. The
    lowest-numbered variable is always the one to move, so it cannot cycle (Bland's rule).
    """
    rows, count = len(matrix), len(matrix[0])
    # Row i reads: basic[i] + table[i, :-1] @ free = table[i, -1]. The objective comes last.
    cells = [[*row, limit] for row, limit in zip(matrix, limits, strict=True)]
    table = np.array(
        [[Fraction(cell) for cell in row] for row in [*cells, [0] * (count - 1) + [-1, 0]]]
    )
    free, basic = list(range(count)), list(range(count, count + rows))
    row, column = rows - 1, count - 1
    while True:
        pivot, factors = table[row, column], table[:, column].copy()
        table[:, column], table[row, column], factors[row] = Fraction(0), Fraction(1), 0
        table[row] /= pivot
        table -= np.outer(factors, table[row])
        basic[row], free[column] = free[column], basic[row]
        if not (negative := [i for i in range(rows) if table[i, -1] < 0]):
            values = dict(zip(basic, table[:-1, -1], strict=True))
            return [values.get(variable, Fraction(0)) for variable in range(count)]
        row = min(negative, key=basic.__getitem__)
        if not (entering := [j for j in range(count) if table[row, j] < 0]):
            return None
        column = min(entering, key=lambda j: (table[-1, j] / -table[row, j], free[j]))
