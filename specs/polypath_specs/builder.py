"""Writing a query in Python."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from polypath_specs.files import InputError

_OPPOSITES = {"<=": ">", "<": ">=", "=": "!=", "and": "or"}
_OPPOSITES |= {opposite: operator for operator, opposite in _OPPOSITES.items()}


@dataclass(frozen=True)
class Condition:
    """Combine with `&`, `|` and `~`. A comparison of arrays holds if it does for all elements."""

    operator: str
    parts: tuple[Any, ...]  # two terms as text, or any number of conditions

    def __and__(self, other: "Condition") -> "Condition":
        return Condition("and", (*self._among("and"), *_checked(other)._among("and")))

    def __or__(self, other: "Condition") -> "Condition":
        return Condition("or", (*self._among("or"), *_checked(other)._among("or")))

    def __invert__(self) -> "Condition":
        parts = (part if isinstance(part, str) else ~part for part in self.parts)
        return Condition(_OPPOSITES[self.operator], tuple(parts))

    def any(self) -> "Condition":
        """Of a comparison of arrays: that it holds for at least one element."""
        return Condition("or", self._among("and"))

    def _among(self, operator: str) -> tuple["Condition", ...]:
        return self.parts if self.operator == operator else (self,)

    def __bool__(self) -> bool:
        raise TypeError("combine conditions with &, | and ~; write a <= x <= b as two of them")

    def __str__(self) -> str:
        parts = self.parts
        if self.operator == "or":  # other tools expect each alternative to be an `and`
            parts = tuple(Condition("and", part._among("and")) for part in parts)
        return f"({self.operator} {' '.join(map(str, parts))})"


def _checked(condition: Any) -> Condition:
    if not isinstance(condition, Condition):
        found = type(condition).__name__
        raise InputError("property", f"expected a condition such as x[0] <= 1, not a {found}")
    return condition


def _texts(value: Any) -> np.ndarray:
    if isinstance(value, Terms):
        return value.texts
    try:
        numbers = np.asarray(value, float)
    except (TypeError, ValueError):
        raise InputError("property", f"expected terms or numbers, not {value!r:.40}") from None
    if not np.isfinite(numbers).all():
        raise InputError("property", "its numbers must be finite")
    texts = [np.format_float_positional(number, trim="0") for number in numbers.ravel()]
    return np.array(texts, object).reshape(numbers.shape)


def _pairs(left: Any, right: Any) -> np.broadcast:
    """An array that has the other's size, but not its shape, is read in row-major order."""
    a, b = _texts(left), _texts(right)
    try:
        return np.broadcast(a, b.reshape(a.shape) if a.size == b.size else b)
    except ValueError:
        raise InputError("property", f"the shapes {a.shape} and {b.shape} do not fit") from None


class Terms:
    """An array of expressions, which is indexed and computed with as NumPy's are."""

    __array_ufunc__ = None  # so that `array <= terms` comes here

    def __init__(self, texts: Any) -> None:
        self.texts = np.asarray(texts, object)

    def __getitem__(self, key: Any) -> "Terms":
        return Terms(self.texts[key])

    def sum(self) -> "Terms":
        return Terms(f"(+ 0.0 {' '.join(self.texts.flat)})")

    @staticmethod
    def _apply(operator: str, left: Any, right: Any) -> "Terms":
        pairs = _pairs(left, right)
        texts = np.array([f"({operator} {a} {b})" for a, b in pairs], object)
        return Terms(texts.reshape(pairs.shape))

    def _compare(self, operator: str, other: Any) -> Condition:
        atoms = tuple(Condition(operator, pair) for pair in _pairs(self, other))
        return atoms[0] if len(atoms) == 1 else Condition("and", atoms)

    def __add__(self, other: Any) -> "Terms":
        return self._apply("+", self, other)

    def __sub__(self, other: Any) -> "Terms":
        return self._apply("-", self, other)

    def __rsub__(self, other: Any) -> "Terms":
        return self._apply("-", other, self)

    def __mul__(self, other: Any) -> "Terms":
        return self._apply("*", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Terms":
        return self * -1

    def __le__(self, other: Any) -> Condition:
        return self._compare("<=", other)

    def __lt__(self, other: Any) -> Condition:
        return self._compare("<", other)

    def __ge__(self, other: Any) -> Condition:
        return self._compare(">=", other)

    def __gt__(self, other: Any) -> Condition:
        return self._compare(">", other)

    def __eq__(self, other: Any) -> Condition:  # type: ignore[override]
        return self._compare("=", other)

    def __ne__(self, other: Any) -> Condition:  # type: ignore[override]
        return self._compare("!=", other)


class Property:
    """A query over a model's input `x` and output `y`. Its `str` is VNN-LIB 1.0.

    `inputs` and `outputs` are sizes or shapes, without the batch axis.
    """

    def __init__(self, inputs: int | tuple[int, ...], outputs: int | tuple[int, ...]) -> None:
        self.x, self.y = _variables("X", inputs), _variables("Y", outputs)
        self._assumed: list[Condition] = []
        self._bad: list[Condition] = []

    def assume(self, *conditions: Condition) -> "Property":
        """Only where these hold does the rest matter."""
        self._assumed += [
            part for condition in conditions for part in _checked(condition)._among("and")
        ]
        return self

    def forbid(self, *conditions: Condition) -> "Property":
        """Each of these is a counterexample."""
        self._bad += [part for condition in conditions for part in _checked(condition)._among("or")]
        return self

    def prove(self, *conditions: Condition) -> "Property":
        """All of these must hold."""
        return self.forbid(*(~_checked(condition) for condition in conditions))

    def __str__(self) -> str:
        names = (*self.x.texts.flat, *self.y.texts.flat)
        conditions = [*self._assumed, *([Condition("or", tuple(self._bad))] if self._bad else [])]
        lines = [f"(declare-const {name} Real)\n" for name in names]
        return "".join(lines + [f"(assert {condition})\n" for condition in conditions])


def _variables(name: str, shape: int | tuple[int, ...]) -> Terms:
    count = math.prod(np.atleast_1d(shape))
    return Terms(np.array([f"{name}_{i}" for i in range(count)], object).reshape(shape))
