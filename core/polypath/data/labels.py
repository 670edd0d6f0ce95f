"""Labels from a file of their own, and which input each belongs to."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from polypath.data.arrays import Archive, is_archive, is_array, read_array
from polypath.data.classes import ClassNames
from polypath.data.source import Source
from polypath.data.tables import (
    LABEL_COLUMNS,
    LAST_LABEL_COLUMNS,
    NAMES_ADVICE,
    NoNumbers,
    Table,
    is_float,
    is_table,
)
from polypath_specs import InputError, read_bytes

LABEL_ARRAYS = ("y_test", "test_labels", "y", "labels", "label", "targets", "target", "class")

Ids = Mapping[str, list[str]]  # columns that name the rows, by their own names


def read_labels(path: Path, part: str | None, classes: ClassNames | None) -> tuple[np.ndarray, Ids]:
    """`part` is the name of a column or an array, if the user gave one."""
    if is_table(path):
        try:
            # A header of numbers alone shows as one label too many, so it needs no option.
            table = Table(path, header=False, words=classes)
        except NoNumbers:
            fix = f"nor a class of {classes.source}" if classes else f"and {NAMES_ADVICE}"
            raise InputError(path, f"it holds no row of numbers, {fix}") from None
        return _from_table(table, part, classes)
    data = read_bytes(path)
    if is_archive(data):
        archive = Archive(path, data)
        known = [name for name in archive.names if name.lower() in LABEL_ARRAYS] or archive.names
        if part is None and len(known) > 1:
            raise archive.refusal(f"say which are the labels, as in --labels {path}:{known[-1]}")
        return archive.read(part or known[0]), {}
    if not is_array(data) or part:
        raise InputError(path, "expected labels in .npy, .npz, .csv or IDX")
    return read_array(path, data), {}


def _from_table(
    table: Table, part: str | None, classes: ClassNames | None
) -> tuple[np.ndarray, Ids]:
    known = table.columns_named((*LABEL_COLUMNS, *LAST_LABEL_COLUMNS))
    chosen = [table.column(part)] if part else known
    if len(chosen) > 1:
        names = " and ".join(table.names[k] for k in chosen)
        raise InputError(table.path, f"{names} may be the labels; say --labels {table.path}:NAME")
    if chosen:
        # One other column can only be what the labels belong to, whatever it is called.
        ids = [1 - chosen[0]] if table.width == 2 else table.id_columns
        return table.read(chosen, [k for k in ids if k not in chosen], chosen[0], classes)
    ids = table.id_columns
    if not ids and table.width == 2 and not is_float(table.first.cells[0]):
        ids = [0]
    if not (others := [k for k in range(table.width) if k not in ids]):
        raise InputError(table.path, "it has ids, but no column of labels")
    labels, row_names = table.read(others, ids, others[0] if len(others) == 1 else None, classes)
    if table.names and len(others) > 1 and not _is_one_hot(labels):
        fix = f"say which, as in --labels {table.path}:{table.names[others[-1]]}"
        raise InputError(table.path, f"several columns may be the labels; {fix}")
    if classes and table.names and len(others) > 1:
        return _by_column_names(table, others, classes)[labels.argmax(1)], row_names
    has_empty_column = table.first.length > table.width == 1
    if has_empty_column and len(labels) > 1 and (np.diff(labels[:, 0]) == 1).all():
        raise InputError(table.path, "it numbers the rows, but its column of labels is empty")
    return labels, row_names


def _by_column_names(table: Table, columns: list[int], classes: ClassNames) -> np.ndarray:
    """The class of each one-hot column. If no column is called by one, they are in order."""
    names = [table.names[k] for k in columns]
    if not any(name in classes for name in names):
        return np.arange(len(names))
    return numbers_of(names, classes, table.path)


def numbers_of(labels: Sequence[str], classes: ClassNames, origin: object) -> np.ndarray:
    try:
        return np.array([classes.number_of(label.strip()) for label in labels])
    except ValueError as error:
        raise InputError(origin, str(error)) from None


def in_order(source: Source, labels: np.ndarray, ids: Ids, origin: str) -> np.ndarray:
    """The labels in the order of the inputs."""
    if source.files and ids:
        return labels[_rows_of_files(source, ids, origin)]
    if source.ids and ids:
        return labels[_rows_of_rows(source, ids, origin)]
    is_folder = bool(source.files) and Path(source.name).is_dir()
    if is_folder and list(source.files) != sorted(source.files):
        cause = f"the files in {source.name} can be sorted in more than one way"
        fix = "give --labels a CSV file with the columns file and label"
        raise InputError(origin, f"{cause}, so the order of the labels is ambiguous; {fix}")
    for name, column in ids.items():
        if _is_shuffled_count(column):
            cause = (
                f"the rows are not in the order of column {name or 1}, and the inputs have no ids"
            )
            raise InputError(origin, f"{cause}; sort the rows, or remove that column")
    return labels


def _is_shuffled_count(ids: list[str]) -> bool:
    """Then it may be either these numbers or the rows' order that says which input is meant."""
    for start in (0, 1):
        count = [str(start + k) for k in range(len(ids))]
        if ids != count and set(ids) == set(count):
            return True
    return False


def _rows_of_files(source: Source, ids: Ids, origin: str) -> list[int]:
    """An id is a file's name, with or without its suffix, or its path."""
    folder = Path(source.name)
    relative = [f.relative_to(folder) if folder in f.parents else f for f in source.files]
    spellings = [
        [path.name for path in relative],
        [path.stem for path in relative],
        [path.as_posix() for path in relative],
        [path.as_posix() for path in source.files],
    ]
    columns = [[cell.replace("\\", "/") for cell in column] for column in ids.values()]
    # Numbers may be mere row numbers, so any other column goes first.
    named = [column for column in columns if not all(map(str.isdecimal, column))]
    if not named and len(columns) > 1:
        named = [column for name, column in ids.items() if name not in ("", "unnamed: 0")]
    return _matched(spellings, named or columns, source, origin)


def _rows_of_rows(source: Source, ids: Ids, origin: str) -> list[int]:
    common = [name for name in ids if name in source.ids]
    if not common:
        return _matched(list(source.ids.values()), list(ids.values()), source, origin)
    name = next((name for name in common if name not in ("", "unnamed: 0")), common[0])
    return _matched([source.ids[name]], [ids[name]], source, origin)


def _matched(
    spellings: Sequence[list[str]], columns: Sequence[list[str]], source: Source, origin: str
) -> list[int]:
    """For each input its row, from a column that has one of the inputs' spellings for them all."""
    misses = []
    for column in columns:
        rows = {name: row for row, name in enumerate(column)}
        for names in spellings:
            if names == column:
                return list(range(len(names)))
            missing = [name for name in names if name not in rows]
            if not missing and len(rows) == len(column) and len(set(names)) == len(names):
                return [rows[name] for name in names]
            misses.append(missing)
    if missing := min(misses, key=len):
        raise InputError(origin, f"it has no row with the id {missing[0]}, of {source.name}")
    raise InputError(origin, f"an id occurs twice, so it cannot be matched with {source.name}")


def _is_one_hot(labels: np.ndarray) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def class_numbers(source: Source, count: int) -> np.ndarray | None:
    """(count,) from the source's labels, however they were written."""
    if (labels := source.labels) is None:
        return None
    if labels.ndim == 2 and len(labels) == count and labels.shape[1] > 1:
        if not _is_one_hot(labels):
            fix = "for ids and labels, add the header id,label"
            raise InputError(source.name, f"its labels have several columns, not one-hot; {fix}")
        labels = labels.argmax(1)
    if labels.size != count or labels.squeeze().ndim > 1:
        found = f"{len(labels):,} rows of" if labels.squeeze().ndim > 1 else f"{labels.size:,}"
        hint = "; if their first row is a header, call it label" * (labels.size == count + 1)
        raise InputError(
            source.name, f"it has {count:,} inputs, but there are {found} labels{hint}"
        )
    labels = labels.ravel().astype(float)
    if (bad := ~((labels >= 0) & (labels < 2**31) & (labels == np.floor(labels)))).any():
        cause = f"the label {labels[bad][0]:g} is not a class number"
        raise InputError(source.name, f"{cause}; --labels none leaves the labels out")
    return labels.astype(int)
