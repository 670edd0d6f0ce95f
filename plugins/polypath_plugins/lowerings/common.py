"""Helpers for lowering rules."""

from typing import Any

import numpy as np

from polypath.lowering import OnnxNode, Tensor


def fixed(value: Any, what: str) -> np.ndarray:
    if isinstance(value, Tensor):
        raise ValueError(f"{what} must not depend on the input")
    return np.asarray(value)


def integers(node: OnnxNode, name: str, operand: Any, default: Any = None) -> Any:
    """A list that old opsets give as an attribute, and new ones as an input."""
    if operand is None:
        return node.get(name, default)
    return [int(number) for number in fixed(operand, name).ravel()]


def by_channel(value: Any, x: Tensor, what: str) -> np.ndarray:
    """A constant for each channel, shaped to broadcast against `x` (batch, channels, ...)."""
    return fixed(value, what).astype(float).reshape(-1, *[1] * (x.ndim - 2))


def as_float32(number: float) -> float:
    """An attribute's default, as ONNX stores it."""
    return float(np.float32(number))
