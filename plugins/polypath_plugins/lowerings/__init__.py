"""How each ONNX operator is written in the graph's primitives."""

from polypath_plugins.lowerings import arithmetic, piecewise, reductions, resize, shapes, windows

_MODULES = (arithmetic, piecewise, reductions, resize, shapes, windows)
RULES = {name: rule for module in _MODULES for name, rule in module.RULES.items()}
