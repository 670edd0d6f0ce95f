"""Whole models, for commands that make or compare them."""

from typing import Any, Unpack

import numpy as np

from polypath.data import Dataset, Inputs
from polypath.model.files import read_model
from polypath.model.schema import to_array
from polypath.model.sources import as_model
from polypath.robustness.classifier import Classifier
from polypath.robustness.preparation import Models, Options, prepare
from polypath_specs.files import FilePath

__all__ = ["Classifier", "export_module", "load_classifiers", "read_weights"]


def load_classifiers(
    models: Models, inputs: Inputs, **options: Unpack[Options]
) -> list[tuple[Classifier, Dataset]]:
    """Each model, with the inputs as it takes them. The keywords are those of the measures."""
    return prepare(models, inputs, options)


def export_module(module: Any, shape: tuple[int, ...]) -> bytes:
    """The ONNX file of a PyTorch module with one input, after comparing the two."""
    return as_model(module, [[shape]]).proto.SerializeToString()


def read_weights(path: FilePath) -> list[np.ndarray]:
    """The arrays that a model file stores."""
    return [to_array(tensor) for tensor in read_model(path).proto.graph.initializer]
