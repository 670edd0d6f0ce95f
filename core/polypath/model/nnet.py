"""The `.nnet` text format for fully connected ReLU networks, converted to ONNX."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from polypath.model.schema import proto, to_tensor, value_info
from polypath_specs import InputError, read_text
from polypath_specs.files import FilePath

NnetUnits = Literal["raw", "normalised"]

_LARGEST = float(np.finfo(np.float32).max)


class _Lines:
    def __init__(self, path: FilePath) -> None:
        self.path, self.number = path, 1
        lines = enumerate(read_text(path).splitlines(), 1)
        cells = ((n, line.partition("//")[0].replace(",", " ").split()) for n, line in lines)
        self.rest = ((number, words) for number, words in cells if words)

    def error(self, message: str) -> InputError:
        return InputError(self.path, message, self.number)

    def numbers(self, what: str, count: int | None = None) -> np.ndarray:
        self.number, words = next(self.rest, (self.number, []))
        if not words:
            raise self.error(f"the file ends before {what}")
        if count is not None and len(words) != count:
            raise self.error(f"expected {count} numbers for {what}, found {len(words)}")
        try:
            return np.array(words, float)
        except ValueError as error:
            raise self.error(f"{what}: {error}") from None

    def sizes(self, what: str, count: int) -> list[int]:
        values = self.numbers(what, count)
        if not np.all((values >= 1) & (values < 2**31) & (values == np.floor(values))):
            raise self.error(f"{what} must be positive whole numbers")
        return values.astype(int).tolist()

    def weights(self, what: str, count: int) -> np.ndarray:
        values = self.numbers(what, count)
        if not np.all(np.abs(values) <= _LARGEST):
            raise self.error(f"{what} must be finite in float32")
        return values.astype(np.float32)


class _Builder:
    """An ONNX model in the making, whose input is X."""

    def __init__(self) -> None:
        self.model = proto.ModelProto(ir_version=8, opset_import=[{"version": 17}])

    def add(self, operator: str, *operands: str | np.ndarray, name: str = "") -> str:
        """Appends a node on tensors' names and constants, and returns the name of its result."""
        graph, names = self.model.graph, []
        name = name or f"header{len(graph.node)}"
        for place, operand in enumerate(operands):
            names.append(operand if isinstance(operand, str) else f"{name}/{place}")
            if not isinstance(operand, str):
                graph.initializer.append(to_tensor(operand.astype(np.float32), names[-1]))
        graph.node.add(op_type=operator, input=names, output=[name])
        return name


@dataclass(frozen=True)
class _Scaling:
    """The header's map from raw inputs to the layers' inputs, and from their outputs back."""

    minima: np.ndarray  # (inputs,)
    maxima: np.ndarray
    means: np.ndarray  # (inputs + 1,) the last is for all outputs
    ranges: np.ndarray

    @property
    def normalises(self) -> bool:
        return bool((self.means != 0).any() or (self.ranges != 1).any())

    def check(self, path: FilePath, inputs: int) -> None:
        """Only what is applied has to make sense."""
        counts = {"minima": inputs, "maxima": inputs}
        if self.normalises:
            counts |= {"means": inputs + 1, "ranges": inputs + 1}
        for name, count in counts.items():
            if (found := len(getattr(self, name))) != count:
                cause = f"expected {count} numbers for the header's {name}, found {found}"
                raise InputError(path, f"{cause}; --nnet-units normalised leaves the header out")
        if not (self.minima <= self.maxima).all():
            raise InputError(path, "the header's minima must not exceed its maxima")
        is_finite = (np.abs([*self.means, *self.ranges]) <= _LARGEST).all()
        if not is_finite or not self.ranges.astype(np.float32).all():
            raise InputError(path, "the header's means and ranges must be finite, and no range 0")

    def to_layers(self, builder: _Builder, x: str) -> str:
        # Clipping is x + relu(minima - x) - relu(x - maxima). Within the limits both ReLUs are
        # dead, so bounds lose nothing, however far off a limit is. The largest float32 is no limit.
        raw = x
        if (self.minima > -_LARGEST).any():
            below = builder.add("Sub", self.minima.clip(-_LARGEST, _LARGEST), raw)
            x = builder.add("Add", x, builder.add("Relu", below))
        if (self.maxima < _LARGEST).any():
            above = builder.add("Sub", raw, self.maxima.clip(-_LARGEST, _LARGEST))
            x = builder.add("Sub", x, builder.add("Relu", above))
        if self.normalises:
            x = builder.add("Div", builder.add("Sub", x, self.means[:-1]), self.ranges[:-1])
        return x

    def from_layers(self, builder: _Builder, y: str) -> str:
        if self.normalises:
            y = builder.add("Add", builder.add("Mul", y, self.ranges[-1:]), self.means[-1:])
        return y


def read_nnet(path: FilePath, units: NnetUnits | None = None) -> "proto.ModelProto":
    """The network, in the units that the caller's inputs and outputs are in.

    With "raw" it is what the format defines: inputs are clipped to the header's limits and
    normalised, and outputs are scaled back. With "normalised" it is the layers alone, as VNN-COMP
    converts it. A header that does not normalise has only raw units, so it needs no choice.
    """
    if units not in (None, *get_args(NnetUnits)):
        raise InputError("nnet_units", f"expected raw or normalised, not {units!r}")
    lines = _Lines(path)
    layers, inputs, outputs, _ = lines.sizes("the header", 4)
    sizes = lines.sizes("the layer sizes", layers + 1)
    if (sizes[0], sizes[-1]) != (inputs, outputs):
        raise lines.error("the layer sizes disagree with the header")
    lines.numbers("the flag")
    parts = ("the minima", "the maxima", "the means", "the ranges")
    scaling = _Scaling(*(lines.numbers(what) for what in parts))
    parameters = [_layer(lines, k, sizes[k - 1], sizes[k]) for k in range(1, layers + 1)]
    if extra := next(lines.rest, None):
        raise InputError(path, "more numbers follow the last layer", extra[0])
    if units is None and scaling.normalises:
        raise InputError(
            path,
            "its header normalises, so the units of inputs and outputs are ambiguous; say"
            " --nnet-units raw to apply the header, or --nnet-units normalised for the layers"
            " alone, as in VNN-COMP (in Python, nnet_units=)",
        )
    builder, value = _Builder(), "X"
    if units != "normalised":
        scaling.check(path, inputs)
        value = scaling.to_layers(builder, value)
    for layer, (weight, bias) in enumerate(parameters, 1):
        value = builder.add("Gemm", value, weight.T, bias, name=f"Z{layer}")
        if layer < layers:
            value = builder.add("Relu", value, name=f"H{layer}")
    if units != "normalised":
        value = scaling.from_layers(builder, value)
    graph = builder.model.graph
    graph.name = "nnet"
    graph.input.append(value_info("X", np.dtype(np.float32), (1, inputs)))
    graph.output.append(value_info(value, np.dtype(np.float32), (1, outputs)))
    return builder.model


def _layer(lines: _Lines, layer: int, inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Its weights (outputs, inputs) and its biases."""
    weights = [lines.weights(f"layer {layer}'s weights", inputs) for _ in range(outputs)]
    biases = [lines.weights(f"layer {layer}'s biases", 1) for _ in range(outputs)]
    return np.array(weights), np.concatenate(biases)
