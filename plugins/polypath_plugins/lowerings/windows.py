"""Convolution and pooling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from polypath.graph import RELU, Convolution, Operator, Sparse
from polypath.lowering import Lowering, OnnxNode, Tensor, check_size, drops_zeros_before
from polypath_plugins.lowerings.common import by_channel, fixed


@dataclass(frozen=True)
class _Windows:
    """Where the windows lie. Every array has an entry for each spatial axis."""

    span: np.ndarray  # of one window, dilation included
    strides: np.ndarray
    dilations: np.ndarray
    before: np.ndarray
    after: np.ndarray

    @classmethod
    def of(cls, node: OnnxNode, image: Sequence[int], kernel: Sequence[int]) -> "_Windows":
        ones = [1] * len(image)
        strides, dilations = (np.array(node.get(name) or ones) for name in ("strides", "dilations"))
        if (
            not len(kernel) == len(strides) == len(dilations) == len(image)
            or min(*strides, *dilations, *kernel) < 1
        ):
            raise ValueError("its kernel, strides and dilations do not fit its input")
        span = (np.array(kernel) - 1) * dilations + 1
        before, after = np.reshape(node.get("pads") or [0] * 2 * len(image), (2, -1))
        windows = cls(span, strides, dilations, before, after)
        if node.get("auto_pad", "").startswith("SAME"):
            total = (-(-np.array(image) // strides) - 1) * strides + span - image
            return windows.padded(node, np.maximum(total, 0))
        return windows

    def padded(self, node: OnnxNode, total: np.ndarray) -> "_Windows":
        before = total // 2 if node.get("auto_pad") == "SAME_UPPER" else total - total // 2
        return _Windows(self.span, self.strides, self.dilations, before, total - before)

    def counts(self, image: Sequence[int], ceil: bool = False) -> np.ndarray:
        room = image + self.before + self.after - self.span
        counts = (-(-room // self.strides) if ceil else room // self.strides) + 1
        if ceil:  # no window starts in the padding at the end
            counts -= (counts - 1) * self.strides >= image + self.before
        if (counts < 1).any():
            raise ValueError(f"its window is larger than its input {list(image)}")
        return counts

    def pad(self, index: np.ndarray) -> np.ndarray:
        """Pad (batch, channels, *image) with -1."""
        margins = np.array([(0, 0), (0, 0), *zip(self.before, self.after, strict=True)])
        check_size(margins.sum(1) + index.shape)
        index = np.pad(index, np.maximum(margins, 0), constant_values=-1)
        cuts = zip(np.maximum(-margins, 0), index.shape, strict=True)
        return index[tuple(slice(a, size - b) for (a, b), size in cuts)]


def _numbered(shape: Sequence[int]) -> np.ndarray:
    check_size(shape)
    return np.arange(math.prod(shape)).reshape(shape)


def _places(shape: Sequence[int]) -> np.ndarray:
    """Number the positions of (batch, channels, *image) along a Z curve, so that runs are tiles."""
    coordinates = np.indices(shape[2:], sparse=True)
    rank = len(coordinates)
    bits = range(max(shape[2:]).bit_length())
    code = sum(
        ((c >> bit) & 1) << (bit * rank + k) for k, c in enumerate(coordinates) for bit in bits
    )
    return np.broadcast_to(
        np.asarray(code, np.int32 if len(bits) * rank < 32 else int), shape
    ).ravel()


def _convolution(
    node: OnnxNode,
    weight: np.ndarray,
    windows: _Windows,
    inputs: np.ndarray,
    outputs: np.ndarray,
    size: int,
) -> Operator:
    """Between images of indices (batch, channels, *image), the first with `size` columns."""
    groups, (count, per_group) = node.get("group", 1), weight.shape[:2]
    if inputs.shape[1] != groups * per_group or count % groups or outputs.shape[1] != count:
        raise ValueError(f"weights {list(weight.shape)} do not fit {inputs.shape[1]} channels")
    check_size([*windows.span, inputs.shape[1], count])
    check_size([outputs.size // count, *windows.span, inputs.shape[1] // 4])
    kernel = np.zeros((1, *windows.span, inputs.shape[1], count))  # the batch is one more axis
    taps = (0, *(slice(None, None, step) for step in windows.dilations))
    for group, block in enumerate(np.split(weight, groups)):
        channels = (slice(group * n, (group + 1) * n) for n in (per_group, count // groups))
        cells: Any = (*taps, *channels)
        kernel[cells] = np.moveaxis(block, (1, 0), (-2, -1))
    inputs, outputs = np.moveaxis(windows.pad(inputs), 1, -1), np.moveaxis(outputs, 1, -1)
    return Convolution.over(kernel, [1, *windows.strides], inputs, outputs, (outputs.size, size))


def _finish(x: Tensor, shape: Sequence[int], bias: Any) -> Tensor:
    x = x.reshape(shape)
    return x if bias is None else x + by_channel(bias, x, "the bias")


def conv(node: OnnxNode, x: Tensor, weight: Any, bias: Any = None) -> Tensor:
    weight = fixed(weight, "the kernel")
    windows = _Windows.of(node, x.shape[2:], weight.shape[2:])
    shape = (x.shape[0], len(weight), *windows.counts(x.shape[2:]).tolist())
    x.require_finite_for(weight)
    whole, inputs = x.stored()
    operator = _convolution(node, weight, windows, inputs, _numbered(shape), whole.size)
    if math.prod(shape[2:]) == 1:  # a dense layer in disguise
        dense = operator.restrict(np.arange(operator.shape[0]), np.arange(whole.size))
        return _finish(whole.transform(dense), shape, bias)
    return _finish(whole.transform(operator, _places(shape)), shape, bias)


def conv_transpose(node: OnnxNode, x: Tensor, weight: Any, bias: Any = None) -> Tensor:
    weight, image = fixed(weight, "the kernel"), np.array(x.shape[2:])
    windows = _Windows.of(node, x.shape[2:], weight.shape[2:])
    full = (image - 1) * windows.strides + windows.span + np.array(node.get("output_padding", 0))
    if node.get("output_shape"):
        windows = windows.padded(
            node, np.maximum(full - node.get("output_shape")[-len(image) :], 0)
        )
    elif node.get("auto_pad", "").startswith("SAME"):
        windows = windows.padded(node, np.maximum(full - image * windows.strides, 0))
    sizes = node.get("output_shape") or (full - windows.before - windows.after).tolist()
    shape = (x.shape[0], weight.shape[1] * node.get("group", 1), *sizes[-len(image) :])
    operator = _convolution(
        node, weight, windows, _numbered(shape), _numbered(x.shape), math.prod(shape)
    )
    x.require_finite_for(weight)
    return _finish(x.transform(operator.T, _places(shape)), shape, bias)


def _pooled(node: OnnxNode, x: Tensor) -> np.ndarray:
    """(batch, channels, *windows, taps) positions in x: -1 is padding, and -2 lies beyond that."""
    image, kernel = x.shape[2:], node.attributes["kernel_shape"]
    windows = _Windows.of(node, image, kernel)
    counts = windows.counts(image, bool(node.get("ceil_mode")))
    check_size([*x.shape[:2], *counts, *kernel])
    padded = windows.pad(_numbered(x.shape))
    beyond = np.maximum((counts - 1) * windows.strides + windows.span - padded.shape[2:], 0)
    padded = np.pad(padded, [(0, 0), (0, 0), *((0, n) for n in beyond)], constant_values=-2)
    view = sliding_window_view(padded, tuple(windows.span), tuple(range(2, x.ndim)))
    starts = (slice(0, n * step, step) for n, step in zip(counts, windows.strides, strict=True))
    cells: Any = (..., *starts, *(slice(None, None, step) for step in windows.dilations))
    view = view[cells]
    return view.reshape(*view.shape[: x.ndim], -1)


def _check_windows(node: OnnxNode, x: Tensor, pool: Callable[[np.ndarray], np.ndarray]) -> None:
    """Refuse windows that the runtime lays out otherwise than the standard, as `pool` does."""
    if node.get("auto_pad", "").startswith("SAME") or node.get("ceil_mode"):
        probe = np.random.default_rng(0).uniform(1, 2, x.shape).astype(np.float32)
        ours, theirs = pool(probe.ravel()), node.run(probe)[0]
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-3):
            raise ValueError(
                "onnxruntime places its windows otherwise than the ONNX standard does; "
                "export it with explicit pads"
            )


def average_pool(node: OnnxNode, x: Tensor) -> Tensor:
    taps = _pooled(node, x)
    counts = (taps >= (-1 if node.get("count_include_pad") else 0)).sum(-1)
    _check_windows(
        node, x, lambda values: (values[np.maximum(taps, 0)] * (taps >= 0)).sum(-1) / counts
    )
    has_zeros = not node.get("count_include_pad") and (x.constants() == 0).any()
    if has_zeros and drops_zeros_before("AveragePool"):
        raise ValueError(
            "this onnxruntime may leave a Pad before it out of the count; upgrade that"
        )
    flat = taps.reshape(-1, taps.shape[-1])
    rows, tap = np.nonzero(flat >= 0)
    total = x.mix(Sparse((rows, flat[rows, tap], np.ones(len(rows))), (len(flat), x.size)))
    return total.reshape(counts.shape) / counts


def max_pool(node: OnnxNode, x: Tensor) -> Tensor:
    taps = _pooled(node, x)
    inside = taps.max(-1, keepdims=True)
    if (inside < 0).any():
        raise ValueError("a window lies wholly in the padding")
    taps = np.where(taps < 0, inside, taps)  # a repeated element leaves the maximum as it is
    _check_windows(node, x, lambda values: values[taps].max(-1))
    if (before := x.argument_of(RELU)) is not None:  # far fewer ReLUs, and simpler differences
        return before.reshape(-1)[taps].max(-1).apply(RELU)
    zeros = (x.constants() == 0).ravel()[taps]
    if zeros.any() and not x.is_rectified() and drops_zeros_before("MaxPool"):
        return _maximum_with_or_without(x.reshape(-1), taps, zeros)
    return x.reshape(-1)[taps].max(-1)


def _maximum_with_or_without(x: Tensor, taps: np.ndarray, zeros: np.ndarray) -> Tensor:
    """Any value between a window's maximum and what that would be without the taps `zeros`.

    Some versions of onnxruntime fold a Pad of zeros into the MaxPool, where padding never wins.
    """
    other = np.take_along_axis(taps, zeros.argmin(-1)[..., None], -1)
    without = x[np.where(zeros, other, taps)].max(-1)
    lift = (-without * zeros.any(-1)).apply(RELU)  # what the zeros would add
    return (without + lift * 0.5).within(lift, 0.5)


RULES: dict[str, Lowering] = {
    "AveragePool": average_pool,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": max_pool,
}
