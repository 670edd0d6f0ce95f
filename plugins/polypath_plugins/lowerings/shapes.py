"""Operators that only move elements about."""

import math
from typing import Any

import numpy as np

from polypath.lowering import Lowering, OnnxNode, Tensor, Value, check_size
from polypath_plugins.lowerings.common import fixed, integers


def reshape(node: OnnxNode, x: Tensor, shape: Any = None) -> Tensor:
    sizes = integers(node, "shape", shape)
    if not node.get("allowzero"):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


def flatten(node: OnnxNode, x: Tensor) -> Tensor:
    axis = node.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(node: OnnxNode, x: Tensor, axes: Any = None) -> Tensor:
    axes = integers(node, "axes", axes)
    return x.rearrange(lambda index: index.squeeze(tuple(axes) if axes else None))


def unsqueeze(node: OnnxNode, x: Tensor, axes: Any = None) -> Tensor:
    return x.rearrange(lambda index: np.expand_dims(index, integers(node, "axes", axes)))


def concat(node: OnnxNode, *values: Any) -> Value:
    return np.concatenate(values, node.attributes["axis"])


def slice_(
    node: OnnxNode,
    x: Tensor,
    starts: Any = None,
    ends: Any = None,
    axes: Any = None,
    steps: Any = None,
) -> Tensor:
    starts, ends = integers(node, "starts", starts), integers(node, "ends", ends)
    axes = integers(node, "axes", axes, range(len(starts)))
    steps = integers(node, "steps", steps, [1] * len(starts))
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


def split(node: OnnxNode, x: Tensor, sizes: Any = None) -> list[Tensor]:
    axis = node.get("axis", 0)
    even = [-(-x.shape[axis] // node.outputs)] * node.outputs
    edges = np.cumsum(integers(node, "split", sizes) or even)[:-1]
    return [Tensor(x.builder, x.expression, part) for part in np.split(x.index, edges, axis)]


def gather(node: OnnxNode, x: Tensor, indices: Any) -> Tensor:
    indices = fixed(indices, "the indices")
    check_size([indices.size, x.size // x.shape[node.get("axis", 0)]])
    return x.rearrange(lambda index: index.take(indices, node.get("axis", 0)))


def gather_elements(node: OnnxNode, x: Tensor, indices: Any) -> Tensor:
    key: list[Any] = list(np.indices(fixed(indices, "the indices").shape, sparse=True))
    key[node.get("axis", 0)] = indices
    return x[tuple(key)]


def expand(node: OnnxNode, x: Tensor, shape: Any) -> Tensor:
    full = np.broadcast_shapes(x.shape, tuple(integers(node, "shape", shape)))
    return x.rearrange(lambda index: np.broadcast_to(index, full))


def tile(node: OnnxNode, x: Tensor, repeats: Any) -> Tensor:
    counts = integers(node, "repeats", repeats)
    check_size([x.size, *counts])
    return x.rearrange(lambda index: np.tile(index, counts))


def pad(node: OnnxNode, x: Tensor, pads: Any = None, value: Any = None, axes: Any = None) -> Tensor:
    amounts = np.zeros((x.ndim, 2), int)
    listed = integers(node, "pads", pads, node.get("paddings"))
    amounts[integers(node, "axes", axes, slice(None))] = np.reshape(listed, (2, -1)).T
    mode, margins = node.get("mode", "constant"), np.maximum(amounts, 0)
    check_size(margins.sum(1) + x.shape)

    def cropped(index: np.ndarray) -> np.ndarray:
        cuts = zip(np.maximum(-amounts, 0), index.shape, strict=True)
        return index[tuple(slice(a, size - b) for (a, b), size in cuts)]

    if mode != "constant" or not margins.any():
        return x.rearrange(lambda index: np.pad(cropped(index), margins, mode))
    filler = np.array([node.get("value", 0.0)]) if value is None else value.reshape(1)
    places = np.pad(np.arange(x.size).reshape(x.shape), margins, constant_values=x.size)
    return np.concatenate([x.reshape(-1), filler], 0)[cropped(places)]


def dropout(node: OnnxNode, x: Tensor, ratio: Any = None, training: Any = None) -> list[Any]:
    if training is not None and fixed(training, "training_mode") and (ratio is None or ratio):
        raise ValueError("it is in training mode; export the model for inference")
    return [x, np.ones(x.shape, bool)]


def depth_to_space(node: OnnxNode, x: Tensor) -> Tensor:
    (n, c, h, w), k = x.shape, node.attributes["blocksize"]
    if node.get("mode", "DCR") == "DCR":
        cells, order = x.reshape(n, k, k, -1, h, w), (0, 3, 4, 1, 5, 2)
    else:
        cells, order = x.reshape(n, -1, k, k, h, w), (0, 1, 4, 2, 5, 3)
    cells = cells.rearrange(lambda index: index.transpose(order))
    return cells.reshape(n, c // k**2, h * k, w * k)


RULES: dict[str, Lowering] = {
    "Concat": concat,
    "DepthToSpace": depth_to_space,
    "Dropout": dropout,
    "Expand": expand,
    "Flatten": flatten,
    "Gather": gather,
    "GatherElements": gather_elements,
    "Identity": lambda node, x: x,
    "Pad": pad,
    "Reshape": reshape,
    "Shape": lambda node, x: np.array(x.shape[node.get("start") : node.get("end")], np.int64),
    "Size": lambda node, x: np.array(x.size, np.int64),
    "Slice": slice_,
    "Split": split,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": lambda node, x: x.rearrange(lambda index: index.transpose(node.get("perm"))),
    "Unsqueeze": unsqueeze,
}
