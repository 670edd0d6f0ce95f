"""A model as Python programs have it: a path, an `onnx.ModelProto` or a `torch.nn.Module`."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Union

from polypath.model.files import Model, checked_model, read_model
from polypath.model.nnet import NnetUnits
from polypath.model.schema import proto
from polypath_specs import InputError
from polypath_specs.files import FilePath

if TYPE_CHECKING:
    import torch

ModelSource = Union[FilePath, Model, "proto.ModelProto", "torch.nn.Module"]


def is_module(source: object) -> bool:
    """Whoever has a module has imported PyTorch already."""
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def as_model(
    source: Any,
    shapes: Sequence[Sequence[tuple[int, ...]]] = (),
    nnet_units: NnetUnits | None = None,
) -> Model:
    """A module is exported with the first of these sets of input shapes that it accepts."""
    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        return read_model(source, nnet_units)
    if isinstance(source, proto.ModelProto):
        copy = proto.ModelProto.FromString(source.SerializeToString())
        return checked_model(source.graph.name or "model", copy)
    if is_module(source):
        return _export(source, shapes)
    expected = "expected a path, an onnx.ModelProto or a torch.nn.Module"
    raise InputError("model", f"{expected}, not {type(source).__name__}")


def _export(module: "torch.nn.Module", shapes: Sequence[Sequence[tuple[int, ...]]]) -> Model:
    import copy

    import torch

    name, cause = type(module).__name__, "its input's shape is not known"
    module = copy.deepcopy(module).cpu().eval()
    dtype = next((weights.dtype for weights in module.parameters()), torch.float32)
    for own in shapes:
        inputs, file = tuple(torch.zeros(shape, dtype=dtype) for shape in own), io.BytesIO()
        try:
            with warnings.catch_warnings():  # the newer exporter takes seconds, and more packages
                warnings.simplefilter("ignore")
                module(*inputs)
                torch.onnx.export(module, inputs, file, dynamo=False)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            cause = f"on inputs of shape {', '.join(str(list(s)) for s in own)}: {error}"
        else:
            return checked_model(name, proto.ModelProto.FromString(file.getvalue()))
    raise InputError(name, f"the module cannot be exported to ONNX, as it fails {cause}")
