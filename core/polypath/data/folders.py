"""Folders of images, or of one such folder for each class."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from polypath_specs import InputError
from polypath_specs.files import blaming

# What file managers, archivers and publishers leave beside the data. All else has to be an image.
_NOT_DATA = re.compile(
    r"\..*|__MACOSX|Thumbs\.db|desktop\.ini|(README|LICEN[CS]E)(\.(txt|md|rst))?", re.IGNORECASE
)
_HIDDEN_IMAGE = re.compile(r"\.(?!_).*\.(png|jpe?g|bmp|gif|tiff?|webp|p[bgp]m)", re.IGNORECASE)


def list_folder(folder: Path, left_out: Sequence[Path] = ()) -> tuple[list[Path], list[str]]:
    """The images, and the names of the class folders, if it is those that hold them.

    Classes take turns, so that the first few images are a fair sample.
    """
    files, classes = _entries(folder)
    files = [path for path in files if not any(_is_same(path, other) for other in left_out)]
    if files and classes:
        both = f"both files, such as {files[0].name}, and folders, such as {classes[0].name}"
        raise InputError(folder, f"it holds {both}; keep to images, or to class folders")
    turns = []
    for number, group in enumerate(classes):
        images, deeper = _entries(group)
        if deeper:
            fix = "give the folder right above the class folders, and keep only images in those"
            raise InputError(deeper[0], f"a folder within a class folder is ambiguous; {fix}")
        turns += [(turn, number, path) for turn, path in enumerate(images)]
    if not files and not turns:
        raise InputError(folder, "there is no image in it, or in a folder right below it")
    return files or [path for _, _, path in sorted(turns)], sorted(group.name for group in classes)


def _is_same(path: Path, other: Path) -> bool:
    return path.name == other.name and path.resolve() == other.resolve()


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Its files and its folders, each in natural order: 2 comes before 10."""
    files, folders = [], []
    with blaming(folder):
        for entry in sorted(os.scandir(folder), key=lambda entry: _natural_order(entry.name)):
            if _NOT_DATA.fullmatch(entry.name) and not _HIDDEN_IMAGE.fullmatch(entry.name):
                continue
            if entry.is_dir():
                folders.append(folder / entry.name)
            elif entry.is_file():
                files.append(folder / entry.name)
            else:
                raise InputError(entry.path, "it is a broken link, or not an ordinary file")
    return files, folders


def _natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name
