"""Where to ask onnxruntime about a region, before a proof over the real numbers is reported.

Such a proof says nothing of the model's own rounding, and (x + 1e8) - 1e8 is 8 at x = 5. These few
points are a test, not a proof that covers rounding.
"""

from dataclasses import dataclass

import numpy as np

from polypath.bounds import Box
from polypath.graph import Graph

CONTRADICTED = "the model's own rounding breaks a proof over the reals"

_MOST_GRADIENTS = 32  # enough for both ends of every output of a usual classifier
_MOST_WORK = 1 << 28  # multiply-adds for the gradients, some tens of milliseconds
# Adding up in another order costs up to some hundreds of float32 roundings in a deep network.
_ORDINARY_NOISE = 1e-4


def likeliest_points(graph: Graph, region: Box, most: int = _MOST_GRADIENTS) -> np.ndarray:
    """(points, inputs) the centre, the extreme corners, and where the least outputs go down to.

    The last are the corners down the gradients of up to `most` outputs.
    """
    count = min(most, max(2, _MOST_WORK // (1 + sum(graph.costs))))
    values = graph.evaluate(region.middle)
    least = np.argsort(values[-1][0])[:count]
    rows = np.zeros((len(least), 1, graph.outputs))
    rows[np.arange(len(least)), 0, least] = 1
    gradients = np.nan_to_num(graph.gradient(values, rows))[:, 0]
    # Numbers are coarsest at the corner that is farthest from zero.
    farthest = np.where(np.abs(region.lower) > np.abs(region.upper), region.lower, region.upper)
    extremes = region.nearest(np.vstack([region.lower, region.upper, farthest]))
    points = np.vstack([region.middle, region.corner(gradients), extremes])
    return points[np.isfinite(points).all(1)]


@dataclass(frozen=True)
class Observed:
    """What onnxruntime gave at some points of a region."""

    values: np.ndarray  # (points, outputs)

    def below(self, lower: np.ndarray) -> np.ndarray:
        """(outputs,) the least value seen where it is under `lower` by more than noise, else inf.

        An output near zero has cancelled out of larger numbers, so the others' size counts too.
        """
        values = np.where(np.isnan(self.values), np.inf, self.values)
        sizes = np.where(np.isfinite(values), np.abs(values), 0).max(0, initial=0)
        noise = _ORDINARY_NOISE * (sizes + min(1, sizes.max()))
        least = values.min(0, initial=np.inf)
        return np.where(least < lower - noise, least, np.inf)
