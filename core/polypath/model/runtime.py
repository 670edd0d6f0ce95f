"""Running models in onnxruntime, which has the last word on what a model computes."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from polypath.model.files import Model
from polypath.model.schema import proto, value_info
from polypath_specs import InputError


def _session(model: "proto.ModelProto", optimise: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # searches fork
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


class Runtime:
    """Computes the named tensors of a model, which need not be among its outputs."""

    def __init__(self, model: Model, tensors: Sequence[str]) -> None:
        self.model, self.tensors = model, list(tensors)

    @cached_property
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


def fold(model: Model, node: "proto.NodeProto", inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The outputs of a node whose inputs are all constant."""
    single = proto.ModelProto(ir_version=8, opset_import=model.proto.opset_import)
    single.graph.node.append(node)
    single.graph.input.extend(value_info(n, v.dtype, v.shape) for n, v in inputs.items())
    single.graph.output.extend(proto.ValueInfoProto(name=name) for name in node.output if name)
    try:
        return _session(single, optimise=False).run(None, inputs)
    except Exception as error:
        raise ValueError(f"onnxruntime cannot run it: {error}") from None
