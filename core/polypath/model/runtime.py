"""Running models in onnxruntime, which has the last word on what a model computes."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from polypath.model.files import Model
from polypath.model.schema import proto, to_tensor, value_info
from polypath_specs import InputError

_HUGE_BYTES = 1 << 26  # of a model


def _session(model: "proto.ModelProto", optimise: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # searches fork
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    data = model.SerializeToString()
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    if len(data) > _HUGE_BYTES:  # it keeps them to fall back on another provider, but there is none
        session.disable_fallback()
        session._model_bytes = None
    return session


class Runtime:
    """Computes the named tensors of a model, which need not be among its outputs."""

    def __init__(self, model: Model, tensors: Sequence[str]) -> None:
        self.model, self.tensors = model, list(tensors)

    @functools.cached_property
    def _session(self) -> Any:
        model = self.model.proto
        if hidden := set(self.tensors) - {info.name for info in model.graph.output}:
            model = proto.ModelProto.FromString(model.SerializeToString())
            model.graph.output.extend(proto.ValueInfoProto(name=name) for name in hidden)
        return _session(model, optimise=True)  # the default, under which witnesses are judged

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        feeds = {port.name: value for port, value in zip(self.model.inputs, inputs, strict=True)}
        try:
            return self._session.run(self.tensors, feeds)
        except Exception as error:  # onnxruntime's errors share no base class of their own
            if isinstance(error, MemoryError) or re.search("bad_alloc|allocate", str(error)):
                raise MemoryError from None
            raise InputError(self.model.source, f"onnxruntime cannot run it: {error}") from None


def fold(model: Model, node: "proto.NodeProto", inputs: dict[str, np.ndarray]) -> list[Any]:
    """The outputs of a node whose inputs are all constant, with None for an omitted one."""
    one_node = proto.ModelProto(ir_version=8, opset_import=model.proto.opset_import)
    one_node.graph.node.append(node)
    one_node.graph.input.extend(value_info(n, v.dtype, v.shape) for n, v in inputs.items())
    one_node.graph.output.extend(proto.ValueInfoProto(name=name) for name in node.output if name)
    try:
        results = iter(_session(one_node, optimise=False).run(None, inputs))
    except Exception as error:
        raise ValueError(f"onnxruntime cannot run it: {error}") from None
    return [next(results) if name else None for name in node.output]


@functools.cache
def drops_zeros_before(pooling: str) -> bool:
    """Whether the installed runtime folds a Pad of zeros into a pooling, which ignores them."""
    model, shape = proto.ModelProto(ir_version=8), (1, 1, 2, 2)
    model.opset_import.add(version=13)
    model.graph.input.append(value_info("x", np.dtype(np.float32), shape))
    model.graph.output.add(name="y")
    model.graph.initializer.append(to_tensor(np.array([0, 0, 1, 1] * 2, np.int64), "pads"))
    model.graph.node.add(op_type="Pad", input=["x", "pads"], output=["padded"])
    pool = model.graph.node.add(op_type=pooling, input=["padded"], output=["y"])
    pool.attribute.add(name="kernel_shape", type=proto.AttributeProto.INTS, ints=[3, 3])
    (y,) = _session(model, optimise=True).run(None, {"x": np.full(shape, -1, np.float32)})
    return bool((y == -1).all())
