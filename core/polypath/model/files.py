"""A model file, read into memory."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from polypath.model.nnet import NnetUnits, read_nnet
from polypath.model.schema import dtype_of, proto
from polypath_specs import InputError, read_bytes
from polypath_specs.files import MAX_BYTES, FilePath


@dataclass(frozen=True)
class Port:
    """An input or output of a model. A dimension that the file leaves open is None."""

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...] | None

    def __str__(self) -> str:
        sizes = ",".join("?" if size is None else str(size) for size in self.shape or ())
        return f"{self.name} {self.dtype} [{'...' if self.shape is None else sizes}]"


@dataclass(frozen=True, eq=False)
class Model:
    source: str
    proto: "proto.ModelProto"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle would import all of `onnx` to find the message's class."""
        return _restore, (self.source, self.proto.SerializeToString())

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.proto.SerializeToString()).hexdigest()

    @cached_property
    def inputs(self) -> list[Port]:
        """Old files list their weights as inputs too; those do not count."""
        weights = {tensor.name for tensor in self.proto.graph.initializer}
        return [self._port(info) for info in self.proto.graph.input if info.name not in weights]

    @cached_property
    def outputs(self) -> list[Port]:
        return [self._port(info) for info in self.proto.graph.output]

    @cached_property
    def opset(self) -> int:
        versions = [o.version for o in self.proto.opset_import if o.domain in ("", "ai.onnx")]
        return max(versions, default=1)

    def _port(self, info: Any) -> Port:
        if info.type.WhichOneof("value") in ("sequence_type", "map_type"):
            cause = "is a sequence or a map, not a tensor; in skl2onnx, export with zipmap=False"
            raise InputError(self.source, f"{info.name} {cause}")
        tensor = info.type.tensor_type
        try:
            dtype = dtype_of(tensor.elem_type)
        except ValueError as error:
            raise InputError(self.source, f"{info.name}: {error}") from None
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        return Port(info.name, dtype, shape if tensor.HasField("shape") else None)


def _restore(source: str, data: bytes) -> Model:
    return Model(source, proto.ModelProto.FromString(data))


def read_model(path: FilePath, nnet_units: NnetUnits | None = None) -> Model:
    """Read `.onnx` or `.nnet`, either of them perhaps gzipped."""
    if os.fspath(path).lower().removesuffix(".gz").endswith(".nnet"):
        return Model(str(path), read_nnet(path, nnet_units))
    data = read_bytes(path)
    try:
        model = proto.ModelProto.FromString(data)
    except DecodeError:
        pointer = data.startswith(b"version https://git-lfs")
        cause = "a Git LFS pointer; fetch the model" if pointer else "damaged, or not an ONNX model"
        raise InputError(path, cause) from None
    return checked_model(str(path), model, MAX_BYTES - len(data))


def checked_model(source: str, model: "proto.ModelProto", room: int = 0) -> Model:
    """With local functions inlined, and up to `room` bytes of external data read into it."""
    if not model.graph.output:
        raise InputError(source, "not an ONNX model: it has no graph")
    constants = [a.t for node in model.graph.node for a in node.attribute if a.HasField("t")]
    for tensor in (*model.graph.initializer, *constants):
        if tensor.data_location == proto.TensorProto.EXTERNAL:
            if not room:
                raise InputError(source, f"the external data of {tensor.name} is not loaded")
            room -= _load_external(tensor, Path(source), room)
    if model.functions:
        from onnx.inliner import inline_local_functions

        try:
            model = inline_local_functions(model)
        except (RuntimeError, ValueError) as error:
            raise InputError(source, f"its local functions cannot be inlined: {error}") from None
    return Model(source, model)


def _load_external(tensor: "proto.TensorProto", model: Path, budget: int) -> int:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    try:
        folder = model.parent.resolve()
        file = (folder / location).resolve()
        if not file.is_relative_to(folder):
            raise ValueError("it lies outside the model's folder")
        offset = int(entries.get("offset", 0))
        available = file.stat().st_size - offset
        length = int(entries.get("length", available))
        if not file.is_file() or offset < 0 or not 0 <= length <= available:
            raise ValueError("the file is cut short")
        if length > budget:
            raise ValueError("the model is larger than the limit of 2 GiB")
        tensor.raw_data = np.fromfile(file, np.uint8, length, offset=offset).tobytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(model, f"external data {location!r} of {tensor.name}: {cause}") from None
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    return length
