"""Every activation in the registry, and curves as a plugin's author would write them."""

import dataclasses

import numpy as np
import pytest

from polypath import rounding
from polypath.graph import Curve
from polypath.graph.curves import NONZERO, POSITIVE, power
from polypath.machine.numerics import numerics
from polypath.plugin.registry import installed_plugins
from polypath.testing import check_activation
from polypath_plugins.lowerings import activations

REGISTERED = installed_plugins().entries["activations"]
VARIANTS = [
    ("Elu", {"alpha": 100.0}),
    ("Elu", {"alpha": -2.0}),
    ("Celu", {"alpha": 100.0}),
    ("Celu", {"alpha": 2.0**-7}),
    ("Selu", {"alpha": 50.0, "gamma": 30.0}),
    ("Gelu", {"approximate": "tanh"}),
]


@pytest.mark.parametrize(
    ("operator", "attributes"), [*((name, {}) for name in REGISTERED), *VARIANTS], ids=str
)
def test_registered_activations(operator, attributes):
    check_activation(REGISTERED[operator].target(**attributes), operator, attributes)


INNER = [activations.SILU, POSITIVE, NONZERO, activations.TRUNCATE]
INNER += map(power, (2, 3, 4, -2, -3, -0.5, 1.5))


@pytest.mark.parametrize("curve", INNER, ids=lambda curve: curve.name)
def test_curves_that_lowerings_use(curve):
    check_activation(curve)


def shrink(z):
    return np.where(np.abs(z) > 0.5, z, 0)


# Each has only the four fields that it must have.
PLAIN = {
    "Sinh": Curve("sinh", np.sinh, np.cosh, (0,)),
    "Asin": Curve("asin", np.arcsin, lambda z: (1 - z * z) ** -0.5, (0,)),
    "Acosh": Curve("acosh", np.arccosh, lambda z: (z * z - 1) ** -0.5),
    "Atanh": Curve("atanh", np.arctanh, lambda z: 1 / (1 - z * z), (0,)),
    "Shrink": Curve("shrink", shrink, lambda z: 1.0 * (np.abs(z) > 0.5), (-0.5, 0.5)),
    "kinks": Curve("kinks", lambda z: np.minimum(z * z, 1), lambda z: 2 * z * (z * z < 1), (-1, 1)),
    "cusp": Curve("cusp", lambda z: np.cbrt(z - 1), lambda z: np.cbrt(z - 1) ** -2 / 3, (1,)),
    "spike": Curve("spike", lambda z: 1.0 * (z == 1), np.zeros_like, (1,)),
    "pole": Curve("pole", lambda z: 1 / (z - 1), lambda z: -((z - 1) ** -2), (1,)),
    "missed pole": Curve(
        "missed pole",
        lambda z: 1 / (z * z - 2),
        lambda z: -2 * z / (z * z - 2) ** 2,
        (-(2**0.5), 2**0.5),
    ),
    "gap": Curve("gap", lambda z: np.sqrt(z * z - 1), lambda z: z / np.sqrt(z * z - 1), (-1, 1)),
    "large": Curve("large", lambda z: 1e9 * (np.exp(z) - 1), lambda z: 1e9 * np.exp(z)),
    "Tan": Curve("tan", np.tan, lambda z: np.cos(z) ** -2, (0, np.pi / 2), period=np.pi),
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_description_is_enough(name):
    check_activation(PLAIN[name], name if name[0].isupper() else None)


@pytest.mark.parametrize(
    "curve",
    [
        Curve("no knot", np.tanh, lambda z: np.cosh(z) ** -2),
        Curve("knot far off", np.tanh, lambda z: np.cosh(z) ** -2, (0.01,)),
        Curve("no period", np.sin, np.cos, (-np.pi, 0, np.pi)),
        Curve("jump", shrink, lambda z: 1.0 * (np.abs(z) > 0.5), (0,)),
        Curve("pole", lambda z: 1 / (z - 0.3), lambda z: -((z - 0.3) ** -2)),
        Curve("gap", lambda z: np.sqrt(z * z - 1), lambda z: z / np.sqrt(z * z - 1)),
        Curve("wrong derivative", np.sinh, np.exp, (0,)),
    ],
    ids=lambda curve: curve.name,
)
def test_a_wrong_description_is_refused(curve):
    with pytest.raises(ValueError, match=f"{curve.name}' cannot be bounded"):
        curve.image(np.zeros((1, 1)), np.ones((1, 1)))


@pytest.mark.parametrize(
    ("curve", "lower", "upper", "slopes"),
    [
        (activations.SIN, -4.7, 4.7, (-1, 1)),
        (activations.COS, -1.6, 4.6, (-1, 1)),
        (activations.TRUNCATE, -0.99, 1.8, (-np.inf, np.inf)),
        (activations.TRUNCATE, -0.9, 0.9, (0, 0)),
        (NONZERO, -1e7, 1e7, (-np.inf, np.inf)),
        (activations.SIGN, -1e17, 1e17, (-np.inf, np.inf)),
        (activations.HARD_SWISH, -4, 4, (-0.5, 1.5)),
    ],
)
def test_derivative_bounds(curve, lower, upper, slopes):
    with numerics():
        found = curve.derivatives(np.array([[lower]], float), np.array([[upper]], float))
    assert np.ravel(found) == pytest.approx(slopes, abs=1e-9)


def test_only_kinks_and_jumps_count_as_sharp():
    smooth = [activations.SIN, activations.COS, activations.MISH, power(-1), PLAIN["Tan"]]
    assert not any(curve.is_sharp for curve in smooth)
    assert all(PLAIN[name].is_sharp for name in ("Shrink", "kinks", "spike"))


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-17, reason="there is no wider type")
def test_the_check_finds_a_missing_rounding_term(monkeypatch):
    monkeypatch.setattr(rounding, "down", lambda value, *_: value)
    with pytest.raises(AssertionError, match="tanh escapes"):
        check_activation(activations.TANH)


def test_the_check_finds_false_limits_and_another_function():
    with pytest.raises(AssertionError, match="image"):
        check_activation(dataclasses.replace(activations.SILU, limits=(0, np.inf)))
    with pytest.raises(AssertionError, match="onnxruntime's value"):
        check_activation(activations.TANH_GELU, "Gelu")
