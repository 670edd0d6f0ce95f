"""Reading the models and the inputs of a study, and fitting them to each other."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from polypath.data import Dataset, Inputs, Labels, fit, model_shapes, read_inputs
from polypath.model.nnet import NnetUnits
from polypath.model.sources import ModelSource, as_model
from polypath.registry import Registry
from polypath.robustness.classifier import Classifier, input_shape, normalising
from polypath_specs import InputError

Models = ModelSource | Sequence[ModelSource]


class Options(TypedDict, total=False):
    """The keywords that all measures take. docs/robustness.md describes them."""

    labels: Labels | None
    argmin: bool
    clip: tuple[float, float] | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    limit: int | None
    nnet_units: NnetUnits | None
    cores: int | None
    device: str
    cluster: str | None
    registry: Registry | None
    progress: (
        Callable[[Any, int, int], None] | None
    )  # a finding, how many are done, and of how many


def require(condition: bool, name: str, expected: str, value: object) -> None:
    if not condition:
        raise InputError(name, f"expected {expected}, not {value}")


def _by_channel(name: str, given: Any, dataset: Dataset) -> np.ndarray:
    """(inputs,) from one number, or one for each channel or each input."""
    numbers, spread = np.ravel(np.asarray(given, float)), np.zeros(dataset.values.shape[1])
    require(bool(np.isfinite(numbers).all()), name, "finite numbers", given)
    require(name == "mean" or numbers.min() > 0, name, "positive numbers", given)
    if dataset.picture and len(numbers) == dataset.picture.places.shape[2]:
        spread[dataset.picture.places] = numbers
        return spread
    require(len(numbers) in (1, len(spread)), name, "one number, or one for each channel", given)
    return spread + numbers


def prepare(models: Models, inputs: Inputs, options: Options) -> list[tuple[Classifier, Dataset]]:
    """Each model, with the inputs as it takes them."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    clip, mean, std = options.get("clip"), options.get("mean"), options.get("std")
    require(not clip or -math.inf < clip[0] < clip[1] < math.inf, "clip", "LOW below HIGH", clip)
    source = read_inputs(inputs, options.get("labels"), options.get("limit"))
    shapes, prepared = model_shapes(source), []
    names: set[str] = set()
    for number, given in enumerate(models if isinstance(models, list | tuple) else [models], 1):
        model = as_model(given, [[shape] for shape in shapes], options.get("nnet_units"))
        if model.source in names:
            model = replace(model, source=f"{model.source} ({number})")
        names.add(model.source)
        shape = input_shape(model, shapes)
        dataset = fit(source, shape, model.source, clip, options.get("limit"))
        if mean is not None or std is not None:
            shift = _by_channel("mean", 0 if mean is None else mean, dataset)
            scale = _by_channel("std", 1 if std is None else std, dataset)
            model = normalising(model, shift.reshape(shape), scale.reshape(shape))
        classifier = Classifier(model, shape, options.get("argmin", False), options.get("registry"))
        prepared.append((classifier, dataset))
    return prepared
