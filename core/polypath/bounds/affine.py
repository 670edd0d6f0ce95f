"""Affine forms with a remainder, and their steps forward through a node."""

from typing import NamedTuple

import numpy as np

from polypath import rounding
from polypath.bounds.region import Interval
from polypath.graph import Linear


class Form(NamedTuple):
    """The node lies within `radius` of affine[0] + sum of affine[k] * e_k, each e_k in [-1, 1].

    Without symbols e_k this is interval arithmetic.
    """

    affine: np.ndarray  # (1 + symbols, batch, neurons)
    radius: np.ndarray  # (batch, neurons)
    magnitude: np.ndarray  # (neurons,) bounds the sizes of all these, added up

    @property
    def spread(self) -> np.ndarray:
        return np.abs(self.affine[1:]).sum(0) + self.radius if len(self.affine) > 1 else self.radius


def interval_form(lower: np.ndarray, upper: np.ndarray) -> Form:
    centre, radius = rounding.centre_radius(lower, upper)
    return Form(centre[None], radius, (np.abs(centre) + radius).max(0))


def with_symbols(form: Form, takes_remainder: bool, symbols: int) -> Form:
    """With so many in all. The new ones are either unused, or one for each neuron's remainder."""
    new = symbols + 1 - len(form.affine)
    rows, radius = (
        np.zeros((new, *form.radius.shape), form.radius.dtype, like=form.radius),
        form.radius,
    )
    if takes_remainder:
        each = np.arange(new, like=radius)
        rows[each, :, each], radius = radius.T, np.zeros_like(radius)
    return Form(np.concatenate([form.affine, rows]), radius, form.magnitude)


def through_linear(node: Linear, forms: dict[int, Form], terms: int) -> Form:
    affines, radii, magnitudes = ({i: form[k] for i, form in forms.items()} for k in range(3))
    magnitude, error = node.size_and_error(magnitudes, terms, forward_only=True)
    affine = node.combine(affines)
    affine[0] += node.bias
    radius = node.combine(radii, absolute=True)
    radius += error
    return Form(affine, radius, magnitude)


def through_band(form: Form, slope: np.ndarray, low: np.ndarray, high: np.ndarray) -> Form:
    """The function lies from `low` to `high` above the sum of `slope` times each operand."""
    size, dtype = low.shape[-1], low.dtype
    scale = np.abs(slope)
    affine = form.affine * slope
    radius = form.radius * scale
    magnitude = form.magnitude * scale.max(0)
    if slope.shape[-1] != size:
        affine, radius, magnitude = (
            a.reshape(*a.shape[:-1], -1, size).sum(-2) for a in (affine, radius, magnitude)
        )
    magnitude += Interval(low, high).magnitude
    affine[0] += (low + high) / 2
    radius += (high - low) / 2
    radius += rounding.gamma(6, dtype) * magnitude + len(affine) * rounding.underflow(dtype)
    return Form(affine, radius, magnitude)
