"""The few primitives that every model is lowered to."""

from polypath.graph.convolution import Convolution
from polypath.graph.curve import Curve
from polypath.graph.functions import Function, Lines, Relaxation
from polypath.graph.nodes import Activation, Graph, Input, Linear, Node
from polypath.graph.operators import Dense, Operator, Sparse
from polypath.graph.relu import RELU

__all__ = [
    "RELU",
    "Activation",
    "Convolution",
    "Curve",
    "Dense",
    "Function",
    "Graph",
    "Input",
    "Linear",
    "Lines",
    "Node",
    "Operator",
    "Relaxation",
    "Sparse",
]
