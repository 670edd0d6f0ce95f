"""The `.nnet` text format for fully connected ReLU networks, converted to ONNX."""

from typing import Literal

import numpy as np

from polypath.model.schema import proto, to_tensor, value_info
from polypath_specs import InputError, read_text
from polypath_specs.files import FilePath

NnetUnits = Literal["raw", "normalised"]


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
        if not np.all(np.abs(values) <= np.finfo(np.float32).max):
            raise self.error(f"{what} must be finite in float32")
        return values.astype(np.float32)


def read_nnet(path: FilePath, units: NnetUnits | None = None) -> "proto.ModelProto":
    """The network on normalised inputs and outputs, as VNN-COMP converts it.

    The header's input limits, means and ranges are not applied.
    """
    lines = _Lines(path)
    layers, inputs, outputs, _ = lines.sizes("the header", 4)
    sizes = lines.sizes("the layer sizes", layers + 1)
    if (sizes[0], sizes[-1]) != (inputs, outputs):
        raise lines.error("the layer sizes disagree with the header")
    for what in ("the flag", "the minima", "the maxima", "the means", "the ranges"):
        lines.numbers(what)
    model = proto.ModelProto(ir_version=8, opset_import=[{"version": 17}])
    graph, value = model.graph, "X"
    for layer in range(1, layers + 1):
        rows, columns = range(sizes[layer]), sizes[layer - 1]
        weight = np.array([lines.weights(f"layer {layer}'s weights", columns) for _ in rows])
        bias = np.concatenate([lines.weights(f"layer {layer}'s biases", 1) for _ in rows])
        graph.initializer.extend([to_tensor(weight.T, f"W{layer}"), to_tensor(bias, f"B{layer}")])
        operands = [value, f"W{layer}", f"B{layer}"]
        graph.node.add(op_type="Gemm", input=operands, output=[value := f"Z{layer}"])
        if layer < layers:
            graph.node.add(op_type="Relu", input=[value], output=[value := f"H{layer}"])
    if extra := next(lines.rest, None):
        raise InputError(path, "more numbers follow the last layer", extra[0])
    graph.name = "nnet"
    graph.input.append(value_info("X", np.dtype(np.float32), (1, inputs)))
    graph.output.append(value_info(value, np.dtype(np.float32), (1, outputs)))
    return model
