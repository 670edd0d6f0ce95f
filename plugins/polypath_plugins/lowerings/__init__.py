"""How each ONNX operator is written in the graph's primitives."""

from polypath_plugins.lowerings import arithmetic, shapes, windows

RULES = arithmetic.RULES | shapes.RULES | windows.RULES
