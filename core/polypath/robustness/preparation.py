"""Reading the models and the inputs of a measure, and fitting them to each other."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

import numpy as np

from polypath.data import Dataset, Inputs, Labels, Source, fit_rows, read_inputs
from polypath.data.classes import Classes, read_classes
from polypath.data.layout import Shape, stored_shape
from polypath.data.resizing import Interpolation, Sides
from polypath.kernels import HOST
from polypath.machine.budget import machine_budget
from polypath.machine.calls import call_beside_torch, calls_stay_here
from polypath.machine.jobs import Lost
from polypath.model.files import Model
from polypath.model.nnet import NnetUnits
from polypath.model.sources import ModelSource, as_model, is_large_module, is_module
from polypath.plugin.registry import Registry
from polypath.robustness.classifier import Classifier, input_shape, normalising
from polypath_specs import InputError

Models = ModelSource | Sequence[ModelSource]

_COMPARED = 4  # inputs on which a module is compared with its export, and points near them
_NEAR = 0.1  # as a share of the inputs' range: about the largest radius that is asked for
_FREE_SECONDS = 0.25  # of loading, so that a small model's takes nothing from its inputs
_SHAPE_ADVICE = "give the shape of one input, as in shape=(1, 28, 28)"


class Options(TypedDict, total=False):
    """The keywords that all measures take. docs/robustness.md describes them."""

    labels: Labels | None
    classes: Classes | None
    resize: Sides | None
    crop: Sides | None
    interpolation: Interpolation | None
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
    progress: Callable[[Any, int, int], None] | None  # a finding, the number done, and the total
    started: float | None  # when the time limit began, by time.monotonic, if before the call


def require(condition: bool, name: str, expected: str, value: object) -> None:
    if not condition:
        raise InputError(name, f"expected {expected}, not {value}")


def target_number(target: int | str | None, options: Options) -> int | None:
    """From a class's number, or its name among the `classes`."""
    if not isinstance(target, str):
        return target
    classes = options.get("classes")
    try:
        return int(target) if classes is None else read_classes(classes).number_of(target)
    except InputError:
        raise
    except ValueError as error:
        cause = f"expected a class number, not {target!r}; a name needs --classes FILE"
        raise InputError("target", cause if classes is None else str(error)) from None


@dataclass(frozen=True)
class Clock:
    """A limit of so many seconds for each input. The time to load is taken from them all."""

    seconds: float = math.inf
    start: float = field(default_factory=time.monotonic)

    @classmethod
    def starting(cls, timeout: float | None, options: Options) -> "Clock":
        require(timeout is None or timeout > 0, "timeout", "a positive number of seconds", timeout)
        return cls(timeout or math.inf, options.get("started") or time.monotonic())

    def restarted(self) -> "Clock":
        return Clock(self.seconds)

    def deadline(self, inputs: int, workers: int) -> float:
        return self.start + _FREE_SECONDS + math.ceil(inputs / workers) * self.seconds


@dataclass(frozen=True)
class Loaded:
    """A model, with the inputs as it takes them."""

    name: str
    classifier: Classifier | Lost  # lost, if a module's export did not end
    dataset: Dataset

    @property
    def pair(self) -> tuple[Classifier, Dataset]:
        if isinstance(self.classifier, Lost):
            raise InputError(self.name, f"its export failed: {self.classifier.cause}")
        return self.classifier, self.dataset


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
    """Each model, with the inputs as it takes them. There is no time limit."""
    return [entry.pair for entry in load(models, inputs, options, Clock())]


def load(models: Models, inputs: Inputs, options: Options, clock: Clock) -> list[Loaded]:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    clip = options.get("clip")
    require(not clip or -math.inf < clip[0] < clip[1] < math.inf, "clip", "LOW below HIGH", clip)
    source = read_inputs(
        inputs,
        options.get("labels"),
        options.get("limit"),
        options.get("header"),
        classes=options.get("classes"),
        resize=options.get("resize"),
        crop=options.get("crop"),
        interpolation=options.get("interpolation"),
    )
    listed = models if isinstance(models, list | tuple) else [models]
    loaded: list[Loaded] = []
    for number, given in enumerate(listed, 1):
        if is_module(given):
            model, shape, dataset = _export_module(given, source, options, clock, len(listed))
        else:
            model, shape, dataset = _read_model(given, source, options)
        name = type(given).__name__ if isinstance(model, Lost) else model.source
        if any(name == earlier.name for earlier in loaded):
            name = f"{name} ({number})"
        if isinstance(model, Lost):
            loaded.append(Loaded(name, model, dataset))
            continue
        model = replace(model, source=name)
        if options.get("mean") is not None or options.get("std") is not None:
            shift, scale = _normalisation(dataset, options)
            model = normalising(model, shift.reshape(shape), scale.reshape(shape))
        classifier = Classifier(model, shape, options.get("argmin", False), options.get("registry"))
        loaded.append(Loaded(name, classifier, dataset))
    return loaded


def _dataset(source: Source, shape: Shape, model: str, options: Options) -> Dataset:
    clip, limit, white = options.get("clip"), options.get("limit"), options.get("white")
    return fit_rows(source, shape, model, clip, limit, white)


def _read_model(
    given: ModelSource, source: Source, options: Options
) -> tuple[Model, Shape, Dataset]:
    """The model, the shape in which it is fed, and the inputs in its order and units."""
    layout = _given_shape(options.get("shape"))
    model = as_model(given, nnet_units=options.get("nnet_units"))
    shape = input_shape(model, source, layout)
    return model, shape, _dataset(source, layout or shape, model.source, options)


def _export_module(
    module: Any, source: Source, options: Options, clock: Clock, models: int
) -> tuple[Model | Lost, Shape, Dataset]:
    """As `_read_model`. A large module is exported in a worker, which the clock can stop."""
    name, layout = type(module).__name__, _given_shape(options.get("shape"))
    if source.files and not layout:
        raise InputError(name, f"image files do not say what shape it takes; {_SHAPE_ADVICE}")
    shape = layout or (1, *stored_shape(source))
    dataset = _dataset(source, shape, name, options)
    examples = [[point.reshape(shape)] for point in _module_points(dataset, options)]
    advice = f"inputs are counted along the first axis, or else {_SHAPE_ADVICE}"
    export = functools.partial(as_model, module, examples, advice=advice)
    machine = machine_budget(options.get("cores"))
    at_once = machine.cores if options.get("device", HOST) == HOST else 1
    deadline = clock.deadline(models * len(dataset.values), at_once)
    is_limited = math.isfinite(deadline) and not options.get("cluster") and not calls_stay_here()
    if is_limited and is_large_module(module):
        model = call_beside_torch(export, replace(machine, deadline=deadline))
    else:
        model = export()
    return model, shape if isinstance(model, Lost) else input_shape(model, source, shape), dataset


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
    chosen = dataset.values[np.linspace(0, count - 1, _COMPARED).round().astype(int)]
    noise = np.random.default_rng(0).uniform(-_NEAR, _NEAR, chosen.shape)
    near = chosen + noise * (np.abs(chosen).max(0) + _NEAR)
    if clip := options.get("clip"):
        near = (chosen + noise * (clip[1] - clip[0])).clip(*clip)
    shift, scale = _normalisation(dataset, options)
    return (np.vstack([chosen[: min(count, _COMPARED)], near]) - shift) / scale
