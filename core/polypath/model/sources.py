"""A model as Python programs have it: a path, an `onnx.ModelProto` or a `torch.nn.Module`."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Union

import numpy as np

from polypath.model.files import Model, checked_model, read_model
from polypath.model.nnet import NnetUnits
from polypath.model.schema import proto
from polypath_specs import InputError
from polypath_specs.files import FilePath

if TYPE_CHECKING:
    import torch

ModelSource = Union[FilePath, Model, "proto.ModelProto", "torch.nn.Module"]

_SMALL_WEIGHTS, _SMALL_LAYERS = 1 << 20, 50  # within both, an export takes under a second


def is_module(source: object) -> bool:
    """Whoever has a module has imported PyTorch already."""
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def is_large_module(module: Any) -> bool:
    """Whether its export is worth a worker."""
    weights = sum(parameter.numel() for parameter in module.parameters())
    return weights > _SMALL_WEIGHTS or len(list(module.modules())) > _SMALL_LAYERS


def as_model(
    source: Any,
    examples: Sequence[Sequence[np.ndarray | tuple[int, ...]]] = (),
    nnet_units: NnetUnits | None = None,
    advice: str = "",
) -> Model:
    """A module is exported at the shapes of the `examples`, and compared with its export on them.

    An example has a value for each input, or just a shape, which stands for values from 0 to 1.
    `advice` tells the user how to give another shape.
    """
    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        return read_model(source, nnet_units)
    if isinstance(source, proto.ModelProto):
        copy = proto.ModelProto.FromString(source.SerializeToString())
        return checked_model(source.graph.name or "model", copy)
    if not is_module(source):
        expected = "expected a path, an onnx.ModelProto or a torch.nn.Module"
        raise InputError("model", f"{expected}, not {type(source).__name__}")
    if not examples:
        raise InputError(type(source).__name__, "its input's shape is not known; export it to ONNX")
    from polypath.model.modules import export

    random = np.random.default_rng(0)
    values = [
        [random.random(part) if isinstance(part, tuple) else part for part in example]
        for example in examples
    ]
    return export(source, values, advice)
