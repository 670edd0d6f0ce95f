"""How each ONNX operator is written in the graph's primitives."""

from polypath.lowering import exact
from polypath_plugins.lowerings import arithmetic, piecewise, reductions, resize, shapes, windows

_EXACT = """Abs And Clip Equal GlobalMaxPool Greater GreaterOrEqual Less LessOrEqual Max MaxPool
Min Neg Not Or ReduceMax ReduceMin Relu ThresholdedRelu Where Xor"""
_MODULES = (arithmetic, piecewise, reductions, resize, shapes, windows)
RULES = {name: rule for module in _MODULES for name, rule in module.RULES.items()}
exact(shapes.RULES | {name: RULES[name] for name in _EXACT.split()})
