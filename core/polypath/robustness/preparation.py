"""Reading the models and the inputs of a study, and fitting them to each other."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from polypath.data import Dataset, Inputs, Labels, Source, fit_rows, read_inputs
from polypath.data.layout import Shape, own_shape
from polypath.model.files import Model
from polypath.model.nnet import NnetUnits
from polypath.model.sources import ModelSource, as_model, is_module
from polypath.plugin.registry import Registry
from polypath.robustness.classifier import Classifier, input_shape, normalising
from polypath_specs import InputError

Models = ModelSource | Sequence[ModelSource]

_COMPARED = 4  # inputs on which a module is compared with its export, and points near them
_NEAR = 0.1  # as a share of the inputs' range: about the largest radius that is asked for
_SHAPE_ADVICE = "give the shape of one input, as in shape=(1, 28, 28)"


class Options(TypedDict, total=False):
    """The keywords that all measures take. docs/robustness.md describes them."""

    labels: Labels | None
    header: bool | None
    white: float | None
    shape: int | Sequence[int] | None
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
    clip = options.get("clip")
    require(not clip or -math.inf < clip[0] < clip[1] < math.inf, "clip", "LOW below HIGH", clip)
    source = read_inputs(inputs, options.get("labels"), options.get("limit"), options.get("header"))
    prepared = []
    names: set[str] = set()
    for number, given in enumerate(models if isinstance(models, list | tuple) else [models], 1):
        model, shape, dataset = _fitted(given, source, options)
        if model.source in names:
            model = replace(model, source=f"{model.source} ({number})")
        names.add(model.source)
        if options.get("mean") is not None or options.get("std") is not None:
            shift, scale = _normalisation(dataset, options)
            model = normalising(model, shift.reshape(shape), scale.reshape(shape))
        classifier = Classifier(model, shape, options.get("argmin", False), options.get("registry"))
        prepared.append((classifier, dataset))
    return prepared


def _fitted(given: ModelSource, source: Source, options: Options) -> tuple[Model, Shape, Dataset]:
    """The model, the shape in which it is fed, and the inputs in its order and units."""
    layout = _given_shape(options.get("shape"))

    def dataset_for(shape: Shape, name: str) -> Dataset:
        clip, limit, white = options.get("clip"), options.get("limit"), options.get("white")
        return fit_rows(source, shape, name, clip, limit, white)

    if not is_module(given):
        model = as_model(given, nnet_units=options.get("nnet_units"))
        shape = input_shape(model, source, layout)
        return model, shape, dataset_for(layout or shape, model.source)
    name = type(given).__name__
    if source.files and not layout:
        raise InputError(name, f"image files do not say what shape it takes; {_SHAPE_ADVICE}")
    shape = layout or (1, *own_shape(source))
    dataset = dataset_for(shape, name)
    examples = [[point.reshape(shape)] for point in _module_points(dataset, options)]
    advice = f"inputs are counted along the first axis, or else {_SHAPE_ADVICE}"
    model = as_model(given, examples, advice=advice)
    return model, input_shape(model, source, shape), dataset


def _given_shape(given: Any) -> Shape | None:
    """With a batch axis."""
    if given is None:
        return None
    sizes = np.ravel(given)
    is_valid = sizes.dtype.kind in "iuf" and sizes.size and ((sizes >= 1) & (sizes % 1 == 0)).all()
    require(bool(is_valid), "shape", "positive whole numbers", given)
    return (1, *map(int, sizes))


def _normalisation(dataset: Dataset, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each place in an input."""
    mean, std = options.get("mean"), options.get("std")
    return (
        _by_channel("mean", 0 if mean is None else mean, dataset),
        _by_channel("std", 1 if std is None else std, dataset),
    )


def _module_points(dataset: Dataset, options: Options) -> np.ndarray:
    """(points, size) as a module gets them: some of the inputs, and points near those."""
    count = len(dataset.values)
    own = dataset.values[np.linspace(0, count - 1, _COMPARED).round().astype(int)]
    noise = np.random.default_rng(0).uniform(-_NEAR, _NEAR, own.shape)
    near = own + noise * (np.abs(own).max(0) + _NEAR)
    if clip := options.get("clip"):
        near = (own + noise * (clip[1] - clip[0])).clip(*clip)
    shift, scale = _normalisation(dataset, options)
    return (np.vstack([own[: min(count, _COMPARED)], near]) - shift) / scale
