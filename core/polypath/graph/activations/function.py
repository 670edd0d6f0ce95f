"""What the engine needs to know about a non-linear function."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np

# How a path chooses a ReLU's lower line: "area" takes the one that is tightest on average,
# "parallel" the one parallel to the upper line, and a number from 0 to 1 is a fixed slope.
Path = str | float


class Lines(NamedTuple):
    """lower_slope * z + lower_offset <= f(z) <= upper_slope * z + upper_offset, exactly."""

    lower_slope: np.ndarray
    lower_offset: np.ndarray
    upper_slope: np.ndarray
    upper_offset: np.ndarray


def row_dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(..., rows, n) with (rows or 1, n), summed over n."""
    return a @ b[0] if b.shape[:-1] == (1,) else np.einsum("...n,...n->...", a, b)


@dataclass(frozen=True)
class Relaxation(ABC):
    """The lines that bound a function on given intervals. Every field is (..., batch, neurons).

    Each neuron has a family of lines, and an *alpha* from 0 to 1 picks one. For a ReLU the alpha is
    the lower slope. It must lie from `least` to `most`, which meet where a ReLU is stable.
    """

    least: np.ndarray
    most: np.ndarray

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return type(self)(*(function(getattr(self, field.name)) for field in fields(self)))

    @property
    @abstractmethod
    def steepest(self) -> np.ndarray:
        """About the largest slope of the function by each operand, without its sign."""

    @abstractmethod
    def alpha(self, path: Path) -> np.ndarray: ...

    @abstractmethod
    def lines(self, alpha: np.ndarray) -> Lines: ...

    @abstractmethod
    def band(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, ...]:
        """A slope, and the least and greatest value of f(z) - slope * z on the intervals."""

    @abstractmethod
    def backward(self, a: np.ndarray, alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Coefficients c and a constant d with a.f(z) >= c.z + d, up to |a|.rounding_error."""

    @abstractmethod
    def forward(
        self, a: np.ndarray, alpha: np.ndarray, z: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The value at z of the lines that `backward` chose, and a.value's derivative by alpha."""

    @abstractmethod
    def loss(self, a: np.ndarray) -> np.ndarray:
        """For each neuron, about how much the relaxation can cost a bound on a.f(z)."""

    @abstractmethod
    def rounding_error(self, magnitude: np.ndarray, source: np.ndarray, nodes: int) -> np.ndarray:
        """(neurons,) the rounding error of `backward` for each unit of |a|, given |z| <= magnitude.

        It includes accumulating the results over a graph of so many nodes, and the error `source`
        that each unit of the new coefficients will pick up.
        """


class Function(ABC):
    """An elementwise function. With several operands, z holds them one after the other."""

    name: str
    arity = 1
    # It is off (zero) up to zero and on (the identity) from there. So a stable neuron is linear,
    # and one split, or one binary variable, leaves nothing to relax.
    has_phases = False
    # A neuron gains nothing from a lower bound on it, or on its negation, above this.
    stable_above = np.inf

    @property
    def is_exact(self) -> bool:
        """Whether floating point computes it without error."""
        return False

    @property
    def is_step(self) -> bool:
        """Whether it is constant between its jumps."""
        return self.is_exact and not self.has_phases

    @property
    def is_sharp(self) -> bool:
        """Whether it has a kink or a jump."""
        return self.is_exact

    @abstractmethod
    def value(self, z: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def gradient(self, z: np.ndarray, a: np.ndarray) -> np.ndarray:
        """The gradient of a.f(z) by z. It only steers attacks, so it may be smoothed."""

    def chained(self, z: np.ndarray, a: np.ndarray) -> np.ndarray:
        """The same, but never smoothed where there is a true gradient to go by."""
        return self.gradient(z, a)

    @abstractmethod
    def image(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on f over the intervals, rounded outwards."""

    @abstractmethod
    def relax(self, lower: np.ndarray, upper: np.ndarray) -> Relaxation: ...

    def derivatives(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on the derivative by each operand over the intervals. A jump has none."""
        return np.full_like(lower, -np.inf), np.full_like(lower, np.inf)

    def unstable(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Where tighter bounds on z would give a tighter relaxation."""
        return upper - lower > 1e-9 * np.minimum(np.abs(lower), np.abs(upper)) + 1e-12

    def split_point(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return lower / 2 + upper / 2
