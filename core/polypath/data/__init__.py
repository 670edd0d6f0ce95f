"""Data sets: reading inputs and labels, and fitting them to a model."""

from polypath.data.dataset import Dataset, StoredInput, fit, fit_rows
from polypath.data.images import encode_png, read_image
from polypath.data.layout import Picture, model_shapes
from polypath.data.reading import Inputs, Labels, read_inputs
from polypath.data.source import Source

__all__ = [
    "Dataset",
    "Inputs",
    "Labels",
    "Picture",
    "Source",
    "StoredInput",
    "encode_png",
    "fit",
    "fit_rows",
    "model_shapes",
    "read_image",
    "read_inputs",
]
