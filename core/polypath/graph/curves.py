"""The curves that tensor arithmetic itself is built on."""

import functools

import numpy as np

from polypath.graph.curve import Curve

EXP = Curve("exp", np.exp, np.exp, relative=True, limits=(0, np.inf), primitive=True)
LOG = Curve("log", np.log, np.reciprocal, pole=True, positive=True, primitive=True)


@functools.cache
def power(exponent: float) -> Curve:
    whole = exponent == round(exponent)
    odd = whole and bool(exponent % 2)
    return Curve(
        f"power {exponent:g}",
        lambda z: z**exponent,
        lambda z: exponent * z ** (exponent - 1),
        knots=(0.0,) if whole else (),  # for an even power this only makes zero a sample
        relative=whole,
        limits=(-np.inf if odd else 0, np.inf),
        pole=exponent < 0,
        positive=not whole,
        primitive=True,
    )
