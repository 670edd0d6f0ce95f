"""Resize and Upsample."""

from typing import Any

import numpy as np

from polypath.graph import Sparse
from polypath.lowering import Lowering, OnnxNode, Tensor, check_size
from polypath_plugins.lowerings.common import fixed

_SINGLE_EPSILON = float(np.finfo(np.float32).eps)


def resize(node: OnnxNode, x: Tensor, *settings: Any) -> Tensor:
    """The settings are (scales) up to opset 10, and (region, scales, sizes) since."""
    mode = node.get(
        "coordinate_transformation_mode", "half_pixel" if node.opset > 10 else "asymmetric"
    )
    if node.get("antialias") or mode == "tf_crop_and_resize":
        raise ValueError("antialiasing and cropping are unsupported")
    given = [None if value is None else fixed(value, "its scales") for value in settings]
    listed = [
        v for v in (node.get("scales"), *given[node.opset > 10 :]) if v is not None and len(v)
    ]
    by_sizes, axes = np.asarray(listed[0]).dtype.kind == "i", node.get("axes", list(range(x.ndim)))
    check_size([x.size, *np.ceil(np.divide(listed[0], np.take(x.shape, axes) if by_sizes else 1))])
    if node.get("mode", "nearest") == "nearest":  # the runtime knows best how it breaks ties
        coordinates = [node.run(axis.astype(np.float32), *given)[0] for axis in np.indices(x.shape)]
        return x[tuple(axis.astype(int) for axis in coordinates)]
    if node.dtype.kind != "f":
        raise ValueError("it interpolates integers")
    probe = np.random.default_rng(0).random(x.shape).astype(node.dtype)
    (resized,) = node.run(probe, *given)
    if np.array_equal(resized, probe):  # a scale that changes no size may be taken for 1
        return x
    shape = resized.shape
    scales = np.divide(shape, x.shape)
    if not by_sizes:
        scales[axes] = listed[0]
    elif node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        choose = np.min if node.get("keep_aspect_ratio_policy") == "not_larger" else np.max
        scales[axes] = choose(listed[0] / np.take(x.shape, axes))
    for axis in np.flatnonzero(scales != 1).tolist():
        places = _source(mode, x.shape[axis], shape[axis], scales[axis])
        x = _along(node, x, axis, places)
    return x


def _source(mode: str, old: int, new: int, scale: float) -> np.ndarray:
    """Where each new element lies among the old ones."""
    places = np.arange(new)
    centred = (places + 0.5) / scale - 0.5
    return {
        "asymmetric": places / scale,
        "align_corners": places * (old - 1) / max(1, new - 1),
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (scale * old)),
        "pytorch_half_pixel": centred * (new > 1),
        "tf_half_pixel_for_nn": centred + 0.5,
    }[mode]


def _weights(node: OnnxNode, places: np.ndarray, size: int) -> np.ndarray:
    """(new, old). Like a model's stored weights, they are taken as they come out."""
    taps = np.floor(places).astype(int)[:, None] + np.arange(-1, 3)
    d, a = np.abs(taps - places[:, None]), node.get("cubic_coeff_a", -0.75)
    weights = np.maximum(1 - d, 0)
    if node.get("mode") == "cubic":
        weights = np.where(
            d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        )
    if node.get("exclude_outside"):
        weights *= (taps >= 0) & (taps < size)
        weights /= weights.sum(1, keepdims=True)
    matrix = np.zeros((len(places), size))
    np.add.at(matrix, (np.arange(len(places))[:, None], np.clip(taps, 0, size - 1)), weights)
    return matrix


def _weight_error(node: OnnxNode, size: int) -> float:
    """How far off a runtime's weights can be: it finds places and weights in float32, in any model.

    A place is off by a few roundings of a number up to `size`, and so is a weight.
    """
    place = 3 * _SINGLE_EPSILON * (size + 1)
    if node.get("mode") != "cubic":
        return place
    error = (1 + abs(node.get("cubic_coeff_a", -0.75))) * (place + 16 * _SINGLE_EPSILON)
    return 4 * error if node.get("exclude_outside") else error  # they are divided by their sum


def _reach(node: OnnxNode, places: np.ndarray, size: int) -> np.ndarray:
    """(new, old) 1 for each element that a runtime may give some weight."""
    radius = (2 if node.get("mode") == "cubic" else 1) + _weight_error(node, size)
    return (np.abs(np.clip(places, 0, size - 1)[:, None] - np.arange(size)) <= radius) * 1.0


def _for_each_line(matrix: np.ndarray, count: int) -> Sparse:
    """The matrix, applied to each of `count` vectors that lie one after the other."""
    (new, old), lines = matrix.shape, np.arange(count)[:, None]
    rows, columns = np.nonzero(matrix)
    entries = (
        (lines * new + rows).ravel(),
        (lines * old + columns).ravel(),
        np.tile(matrix[rows, columns], count),
    )
    return Sparse(entries, (count * new, count * old))


def _along(node: OnnxNode, x: Tensor, axis: int, places: np.ndarray) -> Tensor:
    moved, size = x.rearrange(lambda index: np.moveaxis(index, axis, -1)), x.shape[axis]
    result = moved.mix(_for_each_line(_weights(node, places, size), x.size // size))
    if x.builder.rounding:
        reach = _for_each_line(_reach(node, places, size), x.size // size)
        result = result.within(moved, _weight_error(node, size), reach)
    result = result.reshape(*moved.shape[:-1], len(places))
    return result.rearrange(lambda index: np.moveaxis(index, -1, axis))


RULES: dict[str, Lowering] = {"Resize": resize, "Upsample": resize}
