"""The few primitives that every model is lowered to."""

from polypath.graph.activations.curve import Curve
from polypath.graph.activations.function import Function, Lines, Path, Relaxation
from polypath.graph.activations.guard import Guard
from polypath.graph.activations.product import PRODUCT
from polypath.graph.activations.relu import RELU
from polypath.graph.convolution import Convolution
from polypath.graph.nodes import Activation, Graph, Input, Linear, Node
from polypath.graph.operators import Dense, Operator, Sparse

__all__ = [
    "PRODUCT",
    "RELU",
    "Activation",
    "Convolution",
    "Curve",
    "Dense",
    "Function",
    "Graph",
    "Guard",
    "Input",
    "Linear",
    "Lines",
    "Node",
    "Operator",
    "Path",
    "Relaxation",
    "Sparse",
]
