"""Reading inputs, and telling them from the labels that come with them."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from polypath.data.arrays import Archive, is_archive, is_array, read_array
from polypath.data.classes import Classes, ClassNames, read_classes
from polypath.data.folders import list_folder
from polypath.data.images import NotAnImage, read_images
from polypath.data.labels import LABEL_ARRAYS, in_order, numbers_of, read_labels
from polypath.data.resizing import Interpolation, Resizing, Sides
from polypath.data.source import Source
from polypath.data.tables import LABEL_COLUMNS, LAST_LABEL_COLUMNS, NAMES_ADVICE, Table, is_table
from polypath_specs import InputError, read_bytes
from polypath_specs.files import FilePath

Inputs = FilePath | np.ndarray | Sequence[Any]  # a sequence holds paths, or is an array itself
Labels = FilePath | np.ndarray | Sequence[int] | Sequence[str] | int

_INPUT_ARRAYS = ("x_test", "test_images", "x", "inputs", "images", "data")
_ENDS = {"first": 0, "last": -1}
_NO_LABELS = "none"


def read_inputs(
    inputs: Inputs,
    labels: Labels | None = None,
    limit: int | None = None,
    header: bool | None = None,
    *,
    classes: Classes | None = None,
    resize: Sides | None = None,
    crop: Sides | None = None,
    interpolation: Interpolation | None = None,
) -> Source:
    """Of image files, only the first `limit` are kept. `header` is as for a `Table`."""
    if limit is not None and limit < 1:
        raise InputError("limit", f"expected 1 or more, not {limit}")
    resizing = Resizing.of(resize, crop, interpolation)
    choice = _LabelChoice(labels, None if classes is None else read_classes(classes))
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if isinstance(given, list | tuple) and given and _are_paths(given):
        source = _from_files([Path(path) for path in given], choice, limit, header, resizing)
    else:
        source = _from_array(Source("inputs", _numbers("inputs", inputs)), choice)
    if not source.values.size:
        raise InputError(source.name, "it holds no input")
    if resizing.is_asked_for and not source.files:
        raise InputError(source.name, "--resize and --crop are for image files, not for arrays")
    source = replace(source, classes=choice.classes)
    if not choice.overrides:
        return source
    return replace(source, labels=choice.read(source), folders=())


class _LabelChoice:
    """What was given as the labels. At most one of `file`, `numbers` and `within` is set."""

    def __init__(self, labels: Labels | None, classes: ClassNames | None) -> None:
        self.classes = classes
        self.file: Path | None = None
        self.part: str | None = None  # of `file`
        self.numbers: np.ndarray | None = None
        self.within: str | None = None  # a column or an array of the inputs' own file
        if isinstance(labels, str | os.PathLike):
            text = os.fspath(labels)
            path, part = _file_and_part(Path(text))
            if os.path.exists(path) and not os.path.isdir(path):
                self.file, self.part = path, part
            elif classes and (names := _typed_names(text, classes)):
                self.numbers = numbers_of(names, classes, "labels")
            elif re.fullmatch(r"\d{1,9}(,\s*\d{1,9})*", text):
                self.numbers = np.array(text.split(","), int)
            elif text != _NO_LABELS:
                self.within = text
        elif _are_names(labels):
            if not classes:
                raise InputError("labels", f"{NAMES_ADVICE} (in Python, classes=)")
            self.numbers = numbers_of(np.ravel(np.asarray(labels)).tolist(), classes, "labels")
        elif labels is not None:
            self.numbers = _numbers("labels", labels)
        self.overrides = labels is not None and self.within is None  # any that the inputs have

    @property
    def files(self) -> list[Path]:
        """Those that may lie among the images."""
        files = [self.file] if self.file else []
        return [*files, Path(self.classes.source)] if self.classes else files

    def read(self, source: Source) -> np.ndarray | None:
        if self.file:
            return in_order(
                source, *read_labels(self.file, self.part, self.classes), str(self.file)
            )
        return None if self.numbers is None else in_order(source, self.numbers, {}, "labels")

    def not_found(self, name: object, parts: Sequence[str] = ()) -> InputError:
        if self.within in _ENDS:
            return InputError(name, f"--labels {self.within} is for a table with a row per input")
        listed = ", ".join(parts if len(parts) < 9 else [*parts[:4], "...", *parts[-4:]])
        others = f", and {name} has only {listed}" if parts else ""
        if self.classes:
            others += f"; nor has {self.classes.source} such a class"
        elif not parts and "." not in str(self.within):
            others += f"; {NAMES_ADVICE}"
        return InputError(self.within, f"no such file of labels{others}")


def _typed_names(text: str, classes: ClassNames) -> list[str]:
    """The labels in `cat,dog`, or none if the text is the name of something else."""
    if text in (_NO_LABELS, *_ENDS):
        return []
    if text in classes:
        return [text]
    return text.split(",") if "," in text else []


def _are_names(labels: Any) -> bool:
    if not isinstance(labels, list | tuple) and getattr(labels, "ndim", 0) != 1:
        return False
    return len(labels) > 0 and all(isinstance(label, str) for label in labels)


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
    paths: list[Path],
    choice: _LabelChoice,
    limit: int | None,
    header: bool | None,
    resizing: Resizing,
) -> Source:
    path, part = _file_and_part(paths[0])
    if len(paths) > 1:
        return _from_images(path, paths, [], choice, limit, resizing)
    if os.path.isdir(path):
        return _from_images(path, *list_folder(path, choice.files), choice, limit, resizing)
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
        return _from_images(path, paths, [], choice, limit, resizing)
    except NotAnImage:
        expected = "expected .npy, .npz, .csv, IDX or a folder"
        raise InputError(path, f"damaged, or not an image; else {expected}") from None


def _from_images(
    name: Path,
    files: list[Path],
    folders: list[str],
    choice: _LabelChoice,
    limit: int | None,
    resizing: Resizing,
) -> Source:
    if choice.within is not None:
        raise choice.not_found(name)
    labels = None
    counted: list[str] = []
    if folders and not choice.overrides:  # before the images, which may take minutes to decode
        labels, counted = _folder_labels(files, folders, choice.classes)
    return Source(str(name), read_images(files, limit, resizing), labels, files, counted)


def _folder_labels(
    files: list[Path], folders: list[str], classes: ClassNames | None
) -> tuple[np.ndarray, list[str]]:
    """Each file's class, and the folders if it is their order that numbers the classes."""
    if classes:
        named = {}
        for folder in dict.fromkeys(file.parent for file in files):
            try:
                named[folder] = classes.number_of_folder(folder.name)
            except ValueError as error:
                raise InputError(folder, str(error)) from None
        return np.array([named[file.parent] for file in files]), []
    if all(folder.isascii() and folder.isdigit() for folder in folders):
        return np.array([float(file.parent.name) for file in files]), []
    numbers = {folder: number for number, folder in enumerate(folders)}
    return np.array([numbers[file.parent.name] for file in files]), folders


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
    numbers, names_of_rows = table.read(
        features + labelled, ids, labelled[0] if labelled else None, choice.classes
    )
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
