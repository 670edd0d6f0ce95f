"""Reading inputs, and telling them from the labels that come with them."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from polypath.data.arrays import Archive, is_archive, is_array, read_array
from polypath.data.folders import list_folder
from polypath.data.images import NotAnImage, read_images
from polypath.data.labels import LABEL_ARRAYS, in_order, read_labels
from polypath.data.source import Source
from polypath.data.tables import LABEL_COLUMNS, LAST_LABEL_COLUMNS, Table, is_table
from polypath_specs import InputError, read_bytes
from polypath_specs.files import FilePath

Inputs = FilePath | np.ndarray | Sequence[Any]  # a sequence holds paths, or is an array itself
Labels = FilePath | np.ndarray | Sequence[int] | int

_INPUT_ARRAYS = ("x_test", "test_images", "x", "inputs", "images", "data")
_ENDS = {"first": 0, "last": -1}
_NO_LABELS = "none"


def read_inputs(
    inputs: Inputs,
    labels: Labels | None = None,
    limit: int | None = None,
    header: bool | None = None,
) -> Source:
    """Of image files, only the first `limit` are kept. `header` is as for a `Table`."""
    if limit is not None and limit < 1:
        raise InputError("limit", f"expected 1 or more, not {limit}")
    choice = _LabelChoice(labels)
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if isinstance(given, list | tuple) and given and _are_paths(given):
        source = _from_files([Path(path) for path in given], choice, limit, header)
    else:
        source = _from_array(Source("inputs", _numbers("inputs", inputs)), choice)
    if not source.values.size:
        raise InputError(source.name, "it holds no input")
    if not choice.overrides:
        return source
    return replace(source, labels=choice.read(source), folders=())


class _LabelChoice:
    """What was given as the labels. At most one of `file`, `numbers` and `within` is set."""

    def __init__(self, labels: Labels | None) -> None:
        self.file: Path | None = None
        self.part: str | None = None  # of `file`
        self.numbers: np.ndarray | None = None
        self.within: str | None = None  # a column or an array of the inputs' own file
        if isinstance(labels, str | os.PathLike):
            text = os.fspath(labels)
            path, part = _file_and_part(Path(text))
            if os.path.exists(path) and not os.path.isdir(path):
                self.file, self.part = path, part
            elif re.fullmatch(r"\d{1,9}(,\s*\d{1,9})*", text):
                self.numbers = np.array(text.split(","), int)
            elif text != _NO_LABELS:
                self.within = text
        elif labels is not None:
            self.numbers = _numbers("labels", labels)
        self.overrides = labels is not None and self.within is None  # any that the inputs have

    def read(self, source: Source) -> np.ndarray | None:
        if self.file:
            return in_order(source, *read_labels(self.file, self.part), str(self.file))
        return None if self.numbers is None else in_order(source, self.numbers, {}, "labels")

    def not_found(self, name: object, parts: Sequence[str] = ()) -> InputError:
        if self.within in _ENDS:
            return InputError(name, f"--labels {self.within} is for a table with a row per input")
        listed = ", ".join(parts if len(parts) < 9 else [*parts[:4], "...", *parts[-4:]])
        others = f", and {name} has only {listed}" if parts else ""
        return InputError(self.within, f"no such file of labels{others}")


def _are_paths(given: Sequence[Any]) -> bool:
    return all(isinstance(path, str | os.PathLike) for path in given)


def _file_and_part(path: Path) -> tuple[Path, str | None]:
    """FILE:NAME stands for an array or a column, unless there is a file of that very name."""
    file, _, part = str(path).rpartition(":")
    if part and not os.path.exists(path) and os.path.isfile(file):
        return Path(file), part
    return path, None


def _numbers(name: str, given: Any) -> np.ndarray:
    if np.ma.is_masked(given):
        raise InputError(name, "some of its values are masked")
    try:
        array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(name, str(error)) from None
    if array.dtype.kind not in "biuf":
        raise InputError(name, f"expected a path or numbers, not {array.dtype.name}")
    return array


def _from_files(
    paths: list[Path], choice: _LabelChoice, limit: int | None, header: bool | None
) -> Source:
    path, part = _file_and_part(paths[0])
    if len(paths) > 1:
        return _from_images(path, paths, [], choice, limit)
    if os.path.isdir(path):
        return _from_images(path, *list_folder(path, choice.file), choice, limit)
    if is_table(path) and not part:
        return _from_table(Table(path, header), choice)
    data = read_bytes(path)
    if is_archive(data):
        return _from_archive(Archive(path, data), part, choice)
    if part:
        raise InputError(paths[0], "only an .npz file has inputs by name")
    if is_array(data):
        return _from_array(Source(str(path), read_array(path, data)), choice)
    try:
        return _from_images(path, paths, [], choice, limit)
    except NotAnImage:
        expected = "expected .npy, .npz, .csv, IDX or a folder"
        raise InputError(path, f"damaged, or not an image; else {expected}") from None


def _from_images(
    name: Path, files: list[Path], folders: list[str], choice: _LabelChoice, limit: int | None
) -> Source:
    if choice.within is not None:
        raise choice.not_found(name)
    images = read_images(files, limit)
    if not folders:
        return Source(str(name), images, None, files)
    if all(folder.isascii() and folder.isdigit() for folder in folders):
        return Source(str(name), images, np.array([float(f.parent.name) for f in files]), files)
    numbers = {folder: number for number, folder in enumerate(folders)}
    labels = np.array([numbers[file.parent.name] for file in files])
    return Source(str(name), images, labels, files, folders)


def _from_array(source: Source, choice: _LabelChoice) -> Source:
    if choice.within is None:
        return source
    if choice.within not in _ENDS or source.values.ndim != 2 or not source.values.size:
        raise choice.not_found(source.name)
    values = source.values[:, 1:] if choice.within == "first" else source.values[:, :-1]
    return replace(source, values=values, labels=source.values[:, _ENDS[choice.within]])


def _from_table(table: Table, choice: _LabelChoice) -> Source:
    ids = table.id_columns
    columns = [k for k in range(table.width) if k not in ids]
    if not columns:
        raise InputError(table.path, "it has ids, but no column of values")
    if choice.within in _ENDS:
        labelled = [columns[_ENDS[choice.within]]]
    elif choice.within is not None:
        if choice.within not in table.names:
            raise choice.not_found(table.path, table.names)
        labelled = [table.column(choice.within)]
    else:
        labelled = table.columns_named(LABEL_COLUMNS)
        labelled += [k for k in table.columns_named(LAST_LABEL_COLUMNS) if k == columns[-1]]
    if len(labelled) > 1 and not choice.overrides:
        names = " and ".join(table.names[k] for k in labelled)
        raise InputError(table.path, f"{names} may be the labels; say which with --labels NAME")
    features = [k for k in columns if k not in labelled]
    if choice.overrides:  # then the table's own labels need not even be numbers
        labelled = []
    numbers, names_of_rows = table.read(features + labelled, ids)
    labels = numbers[:, -1] if labelled else None
    values = numbers[:, : len(features)]
    return Source(str(table.path), values, labels, ids=names_of_rows, is_table=True)


def _from_archive(archive: Archive, inputs: str | None, choice: _LabelChoice) -> Source:
    named = choice.within if choice.within in archive.names else None
    if choice.within is not None and not named and choice.within not in _ENDS:
        raise choice.not_found(archive.path, archive.names)
    if inputs is None:
        others = [n for n in archive.names if n != named and n.lower() not in LABEL_ARRAYS]
        known = [name for name in others if name.lower() in _INPUT_ARRAYS] or others
        if len(known) != 1 or (named and len(others) > 1 and not _is_same_split(known[0], named)):
            example = f"{archive.path}:{(known or archive.names)[0]}"
            raise archive.refusal(f"say which are the inputs, as in --inputs {example}")
        inputs = known[0]
    source = Source(str(archive.path), archive.read(inputs))
    if named:
        return replace(source, labels=archive.read(named))
    if choice.overrides or choice.within or len(archive.names) == 1:
        return _from_array(source, choice)
    others = [name for name in archive.names if name != inputs]
    known = [n for n in others if n.lower() in LABEL_ARRAYS and _is_same_split(n, inputs)]
    # Labels under a usual name belong to the inputs under a usual name, or to the only others.
    if len(known) != 1 or (len(others) > 1 and inputs.lower() not in _INPUT_ARRAYS):
        example = (known or others)[-1]
        raise archive.refusal(
            f"say which are the labels, as in --labels {example}, or --labels none"
        )
    return replace(source, labels=archive.read(known[0]))


def _is_same_split(name: str, other: str) -> bool:
    """Lest test images be paired with the labels of the training set."""
    return ("test" in name.lower()) == ("test" in other.lower())
