"""Inputs in a model's order and units, with their labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polypath.data.classes import ClassNames
from polypath.data.labels import class_numbers
from polypath.data.layout import Picture, Shape, batched, model_order, pixel_places
from polypath.data.scale import Clip, white_level
from polypath.data.source import Source
from polypath_specs import InputError


@dataclass(frozen=True, eq=False, slots=True)
class Rows:
    """Like an (inputs, size) array of float64, but a row is made only when it is asked for.

    As a whole it would take eight times the memory of images in bytes.
    """

    stored: np.ndarray  # (inputs, ...)
    order: np.ndarray  # (size,) for each place in a row, the place in a flat stored input
    white: float | None  # if stored levels are to be scaled to `clip`
    clip: Clip | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.stored), len(self.order)

    def __len__(self) -> int:
        return len(self.stored)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, which: Any) -> np.ndarray:
        """`which` is an index, a slice or an array of indices."""
        chosen = np.asarray(self.stored[which])
        leading = chosen.shape[: chosen.ndim - self.stored.ndim + 1]
        values = chosen.reshape(*leading, self.stored[0].size).take(self.order, -1).astype(float)
        if self.clip:
            low, high = self.clip
            if self.white:
                values *= high - low
                values /= self.white
                values += low
            values.clip(low, high, out=values)
        return values


@dataclass(frozen=True, eq=False, slots=True)
class StoredInput:
    """One input in no more memory than it took in its file."""

    row: np.ndarray | Rows  # (1, size)
    shape: Shape
    dtype: np.dtype

    def as_array(self) -> np.ndarray:
        return self.row[0].astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Dataset:
    source: str
    values: np.ndarray | Rows  # (inputs, size)
    names: Sequence[str]
    labels: np.ndarray | None  # (inputs,)
    folders: Sequence[str]  # the name of each class, if folders gave them
    picture: Picture | None
    is_clipped: bool  # whether the range of the values was given
    highest_label: int = 0  # of all inputs, whatever the limit
    highest_input: str = ""  # one that has it
    classes: ClassNames | None = None

    @property
    def class_names(self) -> Sequence[str]:
        """By class number. It is empty if they are not known."""
        return self.classes.shown if self.classes else self.folders

    def class_name(self, number: int | None) -> str | None:
        names = self.class_names
        return names[number] if number is not None and number < len(names) else None

    def stored_input(self, index: int, shape: Shape, dtype: np.dtype) -> StoredInput:
        if not isinstance(self.values, Rows):
            return StoredInput(self.values[index : index + 1].astype(dtype), shape, dtype)
        stored = self.values.stored[index : index + 1]
        if not _is_file_content(stored):  # its owner may change it later
            stored = stored.copy()
        return StoredInput(replace(self.values, stored=stored), shape, dtype)

    def check_classes(self, classes: int, model: str) -> None:
        if self.classes and len(self.classes.shown) != classes:
            counts = f"it names {len(self.classes.shown):,} classes, but {model} has {classes:,}"
            fix = "give one name a line for each output, in their order, and nothing else"
            raise InputError(self.classes.source, f"{counts}; {fix}")
        if self.folders and len(self.folders) != classes:
            counts = f"it has {len(self.folders)} class folders, but {model} has {classes} classes"
            fix = "give all its classes' names with --classes FILE, or call the folders by number"
            raise InputError(self.source, f"{counts}; {fix}")
        if self.highest_label >= classes:
            where = f"input {self.highest_input} has the label {self.highest_label}"
            cause = f"{where}, but {model} has classes 0 to {classes - 1}"
            raise InputError(self.source, f"{cause}; renumber them, or say --labels none")


def _is_file_content(array: np.ndarray) -> bool:
    memory: Any = array
    while isinstance(memory, np.ndarray):
        memory = memory.base
    return isinstance(memory, bytes)


def fit_rows(
    source: Source,
    shape: Shape,
    model: str,
    clip: Clip | None = None,
    limit: int | None = None,
    white: float | None = None,
) -> Dataset:
    """The first `limit` inputs for a model whose input has this shape. All are checked."""
    stored = batched(source, shape)
    order = model_order(source, stored.shape[1:], shape, model)
    labels = class_numbers(source, len(source.files) or len(stored))
    values = Rows(stored[:limit], order, white_level(source, stored, clip, white), clip)
    picture = None
    if (places := pixel_places(shape, source)) is not None:
        ends = clip or (min(0, float(stored.min())), max(1, float(stored.max())))
        picture = Picture(places, *ends)
    names = [source.name_of(index) for index in range(len(values))]
    dataset = Dataset(
        source.name,
        values,
        names,
        None,
        source.folders,
        picture,
        bool(clip),
        classes=source.classes,
    )
    if labels is None:
        return dataset
    highest = int(labels.argmax())
    return replace(
        dataset,
        labels=labels[:limit],
        highest_label=int(labels[highest]),
        highest_input=source.name_of(highest),
    )


def fit(
    source: Source,
    shape: Shape,
    model: str,
    clip: Clip | None = None,
    limit: int | None = None,
    white: float | None = None,
) -> Dataset:
    """As `fit_rows`, with the values in one array."""
    dataset = fit_rows(source, shape, model, clip, limit, white)
    return replace(dataset, values=dataset.values[:])
