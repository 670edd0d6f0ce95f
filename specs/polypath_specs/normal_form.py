"""A query as a disjunction: boxes over the inputs, and rows of the kind `form <= limit`.

The normal form may admit slightly more than the query does, as numbers round outwards, but never
less.
"""

import itertools
import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from polypath_specs.files import InputError
from polypath_specs.query import (
    EQUAL,
    GREATER,
    LESS,
    And,
    BoundTable,
    Comparison,
    Formula,
    Inexact,
    Or,
    Polynomial,
    Query,
)

# How far `or`s that stand side by side multiply out: at the top, and inside another `or`.
MAX_PRODUCT, MAX_NESTED_PRODUCT = 4096, 256
MAX_CELLS = 2**27  # in the arrays of boxes, and in those of rows

# A form is a polynomial, or an `or` that was not multiplied out. The value of an `or` is its
# least violation, so that it holds where that is at most 0.
Form = Polynomial | Inexact | Or


@dataclass(frozen=True)
class Disjuncts:
    """Disjunct d holds where the input is in box `box[d]` and all its rows hold.

    Short disjuncts are padded with rows whose limit is infinite.
    """

    lower: np.ndarray  # (boxes, inputs)
    upper: np.ndarray  # (boxes, inputs)
    box: np.ndarray  # (disjuncts,)
    form: np.ndarray  # (disjuncts, rows)
    limit: np.ndarray  # (disjuncts, rows)
    strict: np.ndarray  # (disjuncts, rows)

    def __len__(self) -> int:
        return len(self.box)

    def select(self, which: np.ndarray) -> "Disjuncts":
        """These disjuncts, with only the boxes that they use."""
        used, box = np.unique(self.box[which], return_inverse=True)
        rows = (self.form[which], self.limit[which], self.strict[which])
        return Disjuncts(self.lower[used], self.upper[used], box, *rows)


def normal_form(query: Query) -> tuple[Disjuncts, list[Form]]:
    """The disjuncts whose box is not empty, and the forms that their rows refer to."""
    expansion = _Expansion(query)
    found = expansion.expand(query.formula)
    found = found.select(np.flatnonzero(np.all(found.lower <= found.upper, axis=1)[found.box]))
    if len(found) and _is_pinched(query, found):
        found = found.select(np.zeros(0, int))
    if len(found.lower) > 1:
        boxes = np.hstack([found.lower, found.upper])
        keys = boxes.view(np.dtype((np.void, boxes.itemsize * boxes.shape[1]))).ravel()
        _, first, same = np.unique(keys, return_index=True, return_inverse=True)
        found = replace(found, box=first[same][found.box]).select(np.arange(len(found)))
    return found, list(expansion.forms)


def _is_pinched(query: Query, found: Disjuncts) -> bool:
    """Whether asserts such as `x > 1` and `x <= 1` leave nothing of what looks like a point."""
    table = query.bounds
    plain: list[range | Comparison] = []
    _flatten(query.formula, plain, [])
    atoms = np.concatenate(
        [np.zeros(0, int), *(np.r_[p.start : p.stop] for p in plain if isinstance(p, range))]
    )
    thin = query.inputs[is_point(found.lower.min(0), found.upper.max(0))]
    variables = table.variable[atoms]
    atoms = atoms[
        np.isin(variables, np.intersect1d(thin, variables[table.relation[atoms] & EQUAL == 0]))
    ]
    ends: dict[
        tuple[int, int], tuple[Fraction, bool]
    ] = {}  # the tightest, and whether it is closed
    for sign, which, _ in _sides(table, atoms):
        for atom in atoms[which].tolist():
            key = (table.variable[atom], sign)
            end = (sign * table.exact(atom), bool(table.relation[atom] & EQUAL))
            ends[key] = min(end, ends.get(key, end))
    pairs = [(ends[v, 1], ends[v, -1]) for v, sign in ends if sign > 0 and (v, -1) in ends]
    return any((most + least, a and b) < (Fraction(0), True) for (most, a), (least, b) in pairs)


def is_point(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """A decimal that float64 cannot hold has been rounded outwards both ways."""
    return upper <= np.nextafter(np.nextafter(lower, np.inf), np.inf)


def round_up(number: Fraction) -> float:
    nearest = float(number)
    return nearest if nearest >= number else math.nextafter(nearest, math.inf)


def written_limits(query: Query) -> dict[tuple[Form, float], Fraction]:
    """For each form and limit as the normal form rounds it, the loosest number that was meant."""
    table = query.bounds
    found: dict[tuple[Form, float], Fraction] = {}

    def note(form: Form, rounded: float, limit: Fraction) -> None:
        found[form, rounded] = max(limit, found.get((form, rounded), limit))

    def visit(formula: Formula) -> None:
        if isinstance(formula, Comparison):
            note(formula.side, round_up(formula.limit), formula.limit)
        elif not isinstance(formula, range):
            for part in formula.parts:
                visit(part)

    visit(query.formula)
    for sign, atoms, limits in _sides(table, np.arange(len(table.value))):
        for atom, rounded in zip(atoms.tolist(), limits.tolist(), strict=True):
            note(signed(int(table.variable[atom]), sign), rounded, sign * table.exact(atom))
    return found


def signed(variable: int, sign: int) -> Polynomial:
    return (((variable,), Fraction(sign)),)


def _sides(table: BoundTable, atoms: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """For each sign, which of the atoms say `sign * variable <= limit`, and their limits."""
    result = []
    for sign, excluded in ((1, GREATER), (-1, LESS)):
        which = np.flatnonzero(table.relation[atoms] & excluded == 0)
        limit = sign * table.value[atoms[which]]
        result.append(
            (
                sign,
                which,
                np.where(table.is_exact[atoms[which]], limit, np.nextafter(limit, np.inf)),
            )
        )
    return result


def _flatten(formula: Formula, plain: list[range | Comparison], choices: list[Or]) -> None:
    """Sort the conjuncts of a formula into comparisons and real choices."""
    if isinstance(formula, range | Comparison):
        plain.append(formula)
    elif isinstance(formula, Or) and len(formula.parts) != 1:
        choices.append(formula)
    else:
        for part in formula.parts:
            _flatten(part, plain, choices)


def _count(formula: Formula) -> int:
    """How many disjuncts multiplying out would give."""
    if isinstance(formula, range | Comparison):
        return 1
    counts = map(_count, formula.parts)
    return math.prod(counts) if isinstance(formula, And) else sum(counts)


class _Expansion:
    def __init__(self, query: Query) -> None:
        self.query = query
        self.forms: dict[Form, int] = {}
        self.column = np.full(query.size, -1)  # of each input variable in a box
        self.column[query.inputs] = np.arange(len(query.inputs))

    def number(self, form: Form) -> int:
        return self.forms.setdefault(form, len(self.forms))

    def check_size(self, cells: int) -> None:
        if cells > MAX_CELLS:
            message = f"its disjuncts take more than the limit of {MAX_CELLS:,} numbers"
            raise InputError(self.query.source, message)

    def expand(self, formula: Formula, nested: bool = False) -> Disjuncts:
        plain: list[range | Comparison] = []
        choices: list[Or] = []
        _flatten(formula, plain, choices)
        choices.sort(key=_count, reverse=True)
        kept: list[range | Comparison | Or] = list(plain)
        factors = [self.alternatives(choice) for choice in choices[:1]]
        count = sum(map(len, factors))
        most = MAX_NESTED_PRODUCT if nested else max(MAX_PRODUCT, 16 * count)
        for choice in choices[1:]:
            if count * _count(choice) > most:
                kept.append(choice)
            else:
                factors.append(self.alternatives(choice))
                count *= len(factors[-1])
        result = self.conjunctions([kept])
        for factor in factors:
            result = self.product(result, factor)
        return result

    def alternatives(self, choice: Or) -> Disjuncts:
        flat: list[list] = []
        nested: list[Disjuncts] = []
        for part in choice.parts:
            plain: list[range | Comparison] = []
            choices: list[Or] = []
            _flatten(part, plain, choices)
            if choices:
                nested.append(self.expand(part, nested=True))
            else:
                flat.append(plain)
        return self.union([self.conjunctions(flat), *nested])

    def conjunctions(self, conjunctions: list[list]) -> Disjuncts:
        """One disjunct for each list of conjuncts."""
        runs, rows = [], []
        for owner, conjuncts in enumerate(conjunctions):
            for part in conjuncts:
                if isinstance(part, range):
                    runs.append((owner, part.start, len(part)))
                elif isinstance(part, Or):
                    rows.append((owner, self.number(part), 0.0, False))
                else:
                    form = self.number(part.side)
                    rows.append((owner, form, round_up(part.limit), part.strict))
        owners, starts, lengths = np.array(runs, np.intp).reshape(-1, 3).T
        atoms = np.arange(lengths.sum()) + np.repeat(starts - lengths.cumsum() + lengths, lengths)
        owners = np.repeat(owners, lengths)
        is_input = self.column[self.query.bounds.variable[atoms]] >= 0
        count = len(conjunctions)
        lower, upper = self.boxes(count, owners[is_input], atoms[is_input])
        box = np.arange(count) if is_input.any() else np.zeros(count, np.intp)
        table = np.vstack(
            [np.reshape(rows, (-1, 4)), *self.rows(owners[~is_input], atoms[~is_input])]
        )
        return Disjuncts(lower, upper, box, *self.padded(count, table))

    def boxes(self, count: int, owners: np.ndarray, atoms: np.ndarray) -> list[np.ndarray]:
        shape = (count if len(atoms) else 1, len(self.query.inputs))
        self.check_size(math.prod(shape))
        cells = owners * shape[1] + self.column[self.query.bounds.variable[atoms]]
        ends = []
        for sign, which, limit in _sides(self.query.bounds, atoms):
            end = np.full(math.prod(shape), np.inf)
            np.minimum.at(end, cells[which], limit)
            ends.append(sign * end.reshape(shape) + 0.0)
        return ends[::-1]

    def rows(self, owners: np.ndarray, atoms: np.ndarray) -> list[np.ndarray]:
        """Bounds on outputs, as arrays of (owner, form, limit, strict)."""
        table = self.query.bounds
        result = []
        for sign, which, limit in _sides(self.query.bounds, atoms):
            variables, same = np.unique(table.variable[atoms[which]], return_inverse=True)
            forms = np.array([self.number(signed(v, sign)) for v in variables.tolist()])
            strict = table.relation[atoms[which]] & EQUAL == 0
            result.append(np.column_stack([owners[which], forms[same], limit, strict]))
        return result

    def padded(self, count: int, table: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        table = table[np.argsort(table[:, 0], kind="stable")]
        owners = table[:, 0].astype(np.intp)
        places = np.arange(len(owners)) - np.searchsorted(owners, owners)
        form, limit, strict = self.blank(count, places.max(initial=-1) + 1)
        for column, target in enumerate((form, limit, strict), 1):
            target[owners, places] = table[:, column]
        return form, limit, strict

    def blank(self, count: int, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self.check_size(count * rows)
        shape = (count, rows)
        return np.zeros(shape, np.intp), np.full(shape, np.inf), np.zeros(shape, bool)

    def union(self, parts: list[Disjuncts]) -> Disjuncts:
        self.check_size(sum(part.lower.size for part in parts))
        form, limit, strict = self.blank(sum(map(len, parts)), max(p.form.shape[1] for p in parts))
        for part, stop in zip(parts, itertools.accumulate(map(len, parts)), strict=True):
            place = np.s_[stop - len(part) : stop, : part.form.shape[1]]
            form[place], limit[place], strict[place] = part.form, part.limit, part.strict
        offsets = itertools.accumulate((len(part.lower) for part in parts), initial=0)
        box = np.concatenate([part.box + at for part, at in zip(parts, offsets, strict=False)])
        lower, upper = np.vstack([p.lower for p in parts]), np.vstack([p.upper for p in parts])
        return Disjuncts(lower, upper, box, form, limit, strict)

    def product(self, a: Disjuncts, b: Disjuncts) -> Disjuncts:
        inputs = a.lower.shape[1]
        self.check_size(len(a.lower) * b.lower.size)
        self.check_size(len(a) * len(b) * (a.form.shape[1] + b.form.shape[1] + 1))
        i, j = np.indices((len(a), len(b))).reshape(2, -1)
        return Disjuncts(
            np.maximum(a.lower[:, None], b.lower).reshape(-1, inputs),
            np.minimum(a.upper[:, None], b.upper).reshape(-1, inputs),
            a.box[i] * len(b.lower) + b.box[j],
            np.hstack([a.form[i], b.form[j]]),
            np.hstack([a.limit[i], b.limit[j]]),
            np.hstack([a.strict[i], b.strict[j]]),
        )
