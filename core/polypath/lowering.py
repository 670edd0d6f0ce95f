"""What a lowering rule works with: its node, and tensors that build the graph."""

from polypath.model.fusions import variance_error
from polypath.model.lowering import Lowering, OnnxNode, exact
from polypath.model.numpy_api import maximum, minimum, reduced, tensors
from polypath.model.runtime import drops_zeros_before
from polypath.model.schema import dtype_of
from polypath.model.tensor import Tensor, Value, check_size

__all__ = [
    "Lowering",
    "OnnxNode",
    "Tensor",
    "Value",
    "check_size",
    "drops_zeros_before",
    "dtype_of",
    "exact",
    "maximum",
    "minimum",
    "reduced",
    "tensors",
    "variance_error",
]
