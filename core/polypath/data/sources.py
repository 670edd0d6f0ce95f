"""Inputs and labels as they were given, before any model has a say."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from polypath.data.arrays import read_arrays
from polypath.data.images import is_image, list_folder, read_images
from polypath_specs import InputError
from polypath_specs.files import FilePath

Inputs = FilePath | np.ndarray | Sequence[Any]  # a sequence holds paths, or is an array itself
Labels = FilePath | np.ndarray | Sequence[int] | int


@dataclass(frozen=True)
class Source:
    name: str
    values: np.ndarray  # (inputs, ...), or perhaps one input without that axis
    labels: np.ndarray | None = None
    files: Sequence[Path] = ()  # if they are images, which are (height, width, channels)
    found: int = 0  # how many images there are, read or not
    folders: Sequence[str] = field(default=())  # the classes that `labels` number


def read_inputs(inputs: Inputs, labels: Labels | None = None, limit: int | None = None) -> Source:
    """Of image files, only the first `limit` are read."""
    if limit is not None and limit < 1:
        raise InputError("limit", f"expected 1 or more, not {limit}")
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if isinstance(given, list | tuple) and given and isinstance(given[0], str | os.PathLike):
        source = _from_files([Path(path) for path in given], limit)
    else:
        source = Source("inputs", _numbers("inputs", inputs))
    if not source.values.size:
        raise InputError(source.name, "it holds no input")
    return source if labels is None else _labelled(source, labels)


def _numbers(name: str, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except ValueError as error:
        raise InputError(name, str(error)) from None
    if array.dtype.kind not in "biuf":
        raise InputError(name, f"expected a path or numbers, not {array.dtype.name}")
    return array


def _from_files(paths: list[Path], limit: int | None) -> Source:
    first = paths[0]
    if len(paths) == 1 and first.is_dir():
        files, folders = list_folder(first)
        labels = np.array([folders.index(path.parent.name) for path in files]) if folders else None
        return Source(str(first), read_images(files[:limit]), labels, files, len(files), folders)
    if all(map(is_image, paths)):
        return Source(str(first), read_images(paths[:limit]), None, paths, len(paths))
    if len(paths) > 1:
        raise InputError(paths[1], "only image files can be given several at a time")
    return Source(str(first), *read_arrays(first))


def _labelled(source: Source, labels: Labels) -> Source:
    if not isinstance(labels, str | os.PathLike):
        return replace(source, labels=_numbers("labels", labels), folders=())
    text = os.fspath(labels)
    if text in ("first", "last") and not os.path.exists(text):
        if source.values.ndim != 2:
            raise InputError(source.name, f"--labels {text} is for a table with a row per input")
        column = 0 if text == "first" else -1
        values = np.delete(source.values, column, 1)
        return replace(source, values=values, labels=source.values[:, column])
    if re.fullmatch(r"\d{1,9}(,\s*\d{1,9})*", text) and not os.path.exists(text):
        return replace(source, labels=np.array(text.split(","), int), folders=())
    values, named = read_arrays(labels)
    return replace(source, labels=values if named is None else named, folders=())
