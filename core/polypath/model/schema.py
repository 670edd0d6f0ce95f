"""ONNX's protobuf classes, and tensors and attributes as Python values.

Importing the `onnx` package takes longer than deciding an easy query, so its generated schema
module is loaded on its own. The classes are the very ones that `onnx` exports.
"""

import importlib.util
import math
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np


def _schema() -> ModuleType:
    if "onnx.onnx_ml_pb2" in sys.modules:
        return sys.modules["onnx.onnx_ml_pb2"]
    package = importlib.util.find_spec("onnx")
    assert package and package.origin
    path = Path(package.origin).with_name("onnx_ml_pb2.py")
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as proto
else:
    proto = _schema()

# By the number that TensorProto gives them.
DTYPES: dict[int, np.dtype] = {
    number: np.dtype(name)
    for number, name in enumerate(
        [
            "-",
            "float32",
            "uint8",
            "int8",
            "uint16",
            "int16",
            "int32",
            "int64",
            "-",
            "bool",
            "float16",
            "float64",
            "uint32",
            "uint64",
        ]
    )
    if name != "-"
}
TYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
_FIELDS = {
    1: "float_data",
    7: "int64_data",
    11: "double_data",
    12: "uint64_data",
    13: "uint64_data",
}


def dtype_of(number: int) -> np.dtype:
    if number not in DTYPES:
        raise ValueError(f"unsupported element type {proto.TensorProto.DataType.Name(number)}")
    return DTYPES[number]


def to_array(tensor: "proto.TensorProto") -> np.ndarray:
    dtype = dtype_of(tensor.data_type)
    if tensor.HasField("raw_data"):
        flat = np.frombuffer(tensor.raw_data, dtype)
    elif dtype == np.float16:  # stored as bit patterns
        flat = np.array(tensor.int32_data, np.uint16).view(dtype)
    else:
        flat = np.array(getattr(tensor, _FIELDS.get(tensor.data_type, "int32_data")), dtype)
    if flat.size != math.prod(tensor.dims):
        raise ValueError(f"{flat.size} numbers are stored for the shape {list(tensor.dims)}")
    return flat.reshape(tuple(tensor.dims))


def to_tensor(array: np.ndarray, name: str) -> "proto.TensorProto":
    number = TYPE_NUMBERS[array.dtype]
    return proto.TensorProto(
        name=name, dims=array.shape, data_type=number, raw_data=array.tobytes()
    )


def value_info(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> "proto.ValueInfoProto":
    info = proto.ValueInfoProto(name=name)
    info.type.tensor_type.elem_type = TYPE_NUMBERS[dtype]
    info.type.tensor_type.shape.SetInParent()
    for size in shape:
        info.type.tensor_type.shape.dim.add(dim_value=size)
    return info


def attribute_value(attribute: "proto.AttributeProto") -> Any:
    kinds = proto.AttributeProto
    match attribute.type:
        case kinds.FLOAT:
            return attribute.f
        case kinds.INT:
            return attribute.i
        case kinds.STRING:
            return attribute.s.decode()
        case kinds.TENSOR:
            return to_array(attribute.t)
        case kinds.FLOATS:
            return list(attribute.floats)
        case kinds.INTS:
            return list(attribute.ints)
    raise ValueError(f"attribute {attribute.name} is of an unsupported kind")
