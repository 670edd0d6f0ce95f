"""A model with one input and one output, compiled once for any number of questions."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from polypath import rounding
from polypath.bounds import Box
from polypath.data import Picture, Source
from polypath.data.layout import Shape, as_option, fits, open_shapes, squeezed
from polypath.graph import Graph, Input, Sparse
from polypath.model.expressions import exactly
from polypath.model.fidelity import check_fidelity
from polypath.model.files import Model
from polypath.model.lowering import lower
from polypath.model.runtime import Runtime
from polypath.model.schema import proto, to_tensor
from polypath.model.tensor import Builder, Tensor
from polypath.plugin.registry import Registry, installed_plugins
from polypath_specs import InputError


def input_shape(model: Model, source: Source, given: Shape | None = None) -> Shape:
    """With a batch of one. Other axes that the model leaves open are `given`, or the inputs'."""
    if len(model.inputs) != 1 or len(model.outputs) != 1 or model.inputs[0].dtype.kind != "f":
        ports = ", ".join(map(str, model.inputs + model.outputs))
        raise InputError(model.source, f"expected one float input and one output, not {ports}")
    port = model.inputs[0]
    if port.shape is not None and None not in port.shape[1:]:
        shape = tuple(size or 1 for size in port.shape)
        # A flat input may be given the shape that was flattened.
        is_flattened = given and squeezed(shape) == (math.prod(given),)
        if not given or is_flattened or squeezed(shape) == squeezed(given):
            return shape
    elif not given:
        shapes = open_shapes(source, port.shape)
        if len(shapes) == 1:
            return shapes[0]
        choices = " or ".join(as_option(shape[1:]) for shape in shapes) or "--shape"
        cause = f"the inputs do not settle the open axes of its input {port}"
        raise InputError(model.source, f"{cause}; say {choices} (in Python, shape=)")
    elif fits(given, port.shape):
        return given
    raise InputError(model.source, f"{as_option(given[1:])} does not fit its input {port}")


def normalising(model: Model, mean: np.ndarray, std: np.ndarray) -> Model:
    """The model with (x - mean) / std in front. Both arrays have the input's shape."""
    port, wrapped = model.inputs[0], proto.ModelProto.FromString(model.proto.SerializeToString())
    raw, shift, scale, centred = (f"{port.name}/{part}" for part in ("raw", "mean", "std", "sub"))
    next(info for info in wrapped.graph.input if info.name == port.name).name = raw
    front = [proto.NodeProto(op_type="Constant", output=[name]) for name in (shift, scale)]
    for node, value in zip(front, (mean, std), strict=True):
        tensor = to_tensor(value.astype(port.dtype), node.output[0])
        node.attribute.add(name="value", type=proto.AttributeProto.TENSOR, t=tensor)
    front.append(proto.NodeProto(op_type="Sub", input=[raw, shift], output=[centred]))
    front.append(proto.NodeProto(op_type="Div", input=[centred, scale], output=[port.name]))
    del wrapped.graph.node[:]
    wrapped.graph.node.extend([*front, *model.proto.graph.node])
    return Model(model.source, wrapped)


@dataclass(frozen=True)
class Classifier:
    model: Model
    shape: Shape
    argmin: bool = False
    registry: Registry | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Another machine compiles it again."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def dtype(self) -> np.dtype:
        return self.model.inputs[0].dtype

    @cached_property
    def _runtime(self) -> Runtime:
        return Runtime(self.model, [self.model.outputs[0].name])

    @property
    def output_shape(self) -> Shape:
        return self._runtime([np.zeros(self.shape, self.dtype)])[0].shape

    def run(self, point: np.ndarray) -> np.ndarray:
        """The flat output, from onnxruntime."""
        return self._runtime([point.astype(self.dtype).reshape(self.shape)])[0].ravel()

    def scores(self, point: np.ndarray) -> np.ndarray:
        """The same, turned so that the largest wins."""
        return self.run(point).astype(float) * (-1 if self.argmin else 1)

    def _lower(self, with_rounding: bool) -> Tensor:
        x = Builder(math.prod(self.shape), with_rounding).tensor(0).reshape(self.shape)
        rules = (self.registry or installed_plugins()).lowerings
        return lower(self.model, [x], [self.model.outputs[0].name], rules)[0].reshape(-1)

    @cached_property
    def _output(self) -> Tensor:
        return self._lower(with_rounding=False)

    @cached_property
    def graph(self) -> Graph:
        return self._output.builder.graph(self._output)

    @cached_property
    def logits(self) -> Graph:
        """Without a final softmax, which changes no winner and only loosens bounds."""
        output = self._output
        order = output.builder.orders.get(output.expression)
        if order is None or order.size != order.shape[-1]:
            return self.graph
        return output.builder.graph(order.reshape(-1)[output.index])

    def check(self, points: np.ndarray) -> None:
        """That the graph computes what onnxruntime does."""

        def rounded() -> Graph:
            output = self._lower(with_rounding=True)
            return output.builder.graph(output)

        points = points.astype(self.dtype).astype(float)
        expected = np.array([self.run(point) for point in points], float)
        check_fidelity(self.model, self.graph.evaluate(points)[-1], expected, points, rounded)


def signed_sums(size: int, columns: np.ndarray, signs: ArrayLike) -> Graph:
    """One layer, whose output i adds up `signs * input[columns[i]]`."""
    count, terms = columns.shape
    weights = np.broadcast_to(np.array(signs, float), columns.shape).ravel()
    matrix = Sparse((np.repeat(np.arange(count), terms), columns.ravel(), weights), (count, size))
    return Graph([Input(size), exactly([(0, matrix)], count)])


@dataclass(frozen=True)
class Case:
    """One input of one classifier."""

    classifier: Classifier
    point: np.ndarray  # (inputs,) in float64, holding numbers of the model's type
    label: int
    rivals: np.ndarray  # the classes that may not catch up with the label
    clip: tuple[float, float]
    picture: Picture | None

    @cached_property
    def limits(self) -> Box:
        """Rounding to the model's type may have taken the point a little outside `clip`."""
        centre = self.point[None]
        return Box(np.minimum(centre, self.clip[0]), np.maximum(centre, self.clip[1]))

    @cached_property
    def margins(self) -> Graph:
        """From the input to the label's lead over each rival."""
        logits, sign = self.classifier.logits, -1 if self.classifier.argmin else 1
        pairs = np.column_stack([np.full_like(self.rivals, self.label), self.rivals])
        return logits.then(signed_sums(logits.outputs, pairs, [sign, -sign]))

    def is_fooled(self, point: np.ndarray) -> bool:
        scores = self.classifier.scores(point)
        return bool((scores[self.rivals] >= scores[self.label]).any())

    def stepped(self, step: np.ndarray) -> np.ndarray:
        """The point after this step, rounded to the model's type so that it gets no further."""
        moved, dtype = self.point + step, self.classifier.dtype
        return np.where(step > 0, rounding.cast_down(moved, dtype), rounding.cast_up(moved, dtype))
