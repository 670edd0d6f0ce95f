"""The left-hand sides of a query's rows, as the last nodes of the graph."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polypath import rounding
from polypath.graph import Graph, Linear, Sparse
from polypath.model.tensor import Builder, Tensor, concatenate
from polypath_specs import Disjuncts, Query
from polypath_specs.normal_form import Form, round_up, signed
from polypath_specs.query import (
    GREATER,
    LESS,
    And,
    Comparison,
    Formula,
    Inexact,
    Monomial,
    Or,
    Polynomial,
)


def lower_forms(
    query: Query, forms: Sequence[Form], disjuncts: Disjuncts, tensors: Sequence[Tensor]
) -> Tensor:
    """`tensors` has the flat value of each declaration."""
    written = _Forms(query, tensors)
    orders = [tensor.builder.orders.get(tensor.expression) for tensor in tensors]
    logits = _Forms(
        query,
        [t if o is None else o.reshape(-1)[t.index] for t, o in zip(tensors, orders, strict=True)],
    )
    against_zero = ~np.isin(
        np.arange(len(forms)), disjuncts.form[(disjuncts.limit != 0) & np.isfinite(disjuncts.limit)]
    )

    def is_on_logits(number: int) -> bool:
        """Whether it merely compares two outputs of one softmax."""
        match forms[number]:
            case (((a,), x), ((b,), y)) if x == -y and against_zero[number]:
                owner, other = written.owners(np.array([a, b]))
                if owner == other and (order := orders[owner]) is not None:
                    places = tensors[owner].index[np.array([a, b]) - written.starts[owner]]
                    return len(set(places // order.shape[-1])) == 1
        return False

    groups: dict[_Forms, dict[int, Polynomial | Inexact]] = {written: {}, logits: {}}
    choices = {number: form for number, form in enumerate(forms) if isinstance(form, Or)}
    for number, form in enumerate(forms):
        if not isinstance(form, Or):
            groups[logits if is_on_logits(number) else written][number] = form
    parts = [source.sides(list(group.values())) for source, group in groups.items() if group]
    parts += map(written.violation, choices.values())
    return concatenate(parts, 0)[np.argsort([*groups[written], *groups[logits], *choices])]


def forms_graph(query: Query, forms: Sequence[Form], disjuncts: Disjuncts) -> Graph:
    """From the values of all the query's variables to those of its forms."""
    values = Builder(query.size).tensor(0)
    tensors = [values[declaration.variables] for declaration in query.declarations]
    return values.builder.graph(lower_forms(query, forms, disjuncts, tensors))


class _Forms:
    def __init__(self, query: Query, tensors: Sequence[Tensor]) -> None:
        self.query, self.tensors = query, tensors
        self.starts = np.array([declaration.start for declaration in query.declarations])

    def owners(self, numbers: np.ndarray) -> np.ndarray:
        """The declaration of each variable."""
        return np.searchsorted(self.starts, numbers, "right") - 1

    def variables(self, numbers: np.ndarray) -> Tensor:
        owners = self.owners(numbers)
        parts = [self.tensors[k][numbers[owners == k] - self.starts[k]] for k in np.unique(owners)]
        return concatenate(parts, 0)[np.argsort(np.argsort(owners, kind="stable"))]

    def sides(self, sides: Sequence[Polynomial | Inexact]) -> Tensor:
        exact = self.polynomials([s.polynomial if isinstance(s, Inexact) else s for s in sides])
        if not (ceilings := [side.ceiling for side in sides if isinstance(side, Inexact)]):
            return exact
        values, matrix = self.matrix([s.error if isinstance(s, Inexact) else () for s in sides])
        # A node's drift is relative to the sizes of its products. These two cancel, and leave that.
        source, zeros = values.node(), np.zeros(len(sides))
        terms = ((source, matrix), (source, matrix.map(np.negative)))
        error = Linear(terms, zeros, zeros, drift=0.5 + rounding.gamma(0), ceiling=min(ceilings))
        return exact + values.builder.tensor(values.builder.add(error))

    def matrix(self, polynomials: Sequence[Polynomial]) -> tuple[Tensor, Sparse]:
        """The values of all their monomials, and the factors that each polynomial gives them."""
        monomials: list[Monomial] = sorted(
            {monomial for terms in polynomials for monomial, _ in terms}, key=lambda m: (len(m), m)
        )
        parts = []
        for degree in sorted(set(map(len, monomials))):
            operands = np.array([monomial for monomial in monomials if len(monomial) == degree]).T
            parts.append(functools.reduce(operator.mul, map(self.variables, operands)))
        values, column = concatenate(parts, 0), {m: i for i, m in enumerate(monomials)}
        terms = [(i, column[m], c) for i, terms in enumerate(polynomials) for m, c in terms]
        rows, columns, factors = zip(*terms, strict=True)
        entries = (np.array(rows), np.array(columns), np.array(factors, float))
        return values, Sparse(entries, (len(polynomials), values.size))

    def polynomials(self, polynomials: Sequence[Polynomial]) -> Tensor:
        if not any(polynomials):
            return self.tensors[0].builder.constant(np.zeros(len(polynomials)))
        values, matrix = self.matrix(polynomials)
        result = values.mix(matrix)
        if any(float(factor) != factor for terms in polynomials for _, factor in terms):
            expression = result.flat()
            expression = replace(expression, drift=expression.drift + rounding.gamma(0))
            return Tensor(result.builder, expression, result.index)
        return result

    def violation(self, formula: Formula) -> Tensor:
        """(1,) a value that is at most zero wherever the formula holds."""
        if isinstance(formula, Comparison):
            return self.sides([formula.side]) - round_up(formula.limit)
        if isinstance(formula, range):
            table, sides = self.query.bounds, []
            for atom in formula:
                for sign, excluded in ((1, GREATER), (-1, LESS)):
                    if not table.relation[atom] & excluded:
                        polynomial = signed(int(table.variable[atom]), sign)
                        sides.append(Comparison(polynomial, sign * table.exact(atom), False))
            return self.violation(And(tuple(sides)))
        sign = 1 if isinstance(formula, And) else -1
        if not formula.parts:
            return self.tensors[0].builder.constant([-sign])
        values = concatenate([self.violation(part) * sign for part in formula.parts], 0)
        return values.max(0).reshape(1) * sign
