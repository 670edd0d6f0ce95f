"""Data sets: reading inputs and labels, and fitting them to a model."""

from polypath.data.dataset import Dataset, fit
from polypath.data.layout import Picture, model_shapes
from polypath.data.sources import Inputs, Labels, Source, read_inputs

__all__ = ["Dataset", "Inputs", "Labels", "Picture", "Source", "fit", "model_shapes", "read_inputs"]
