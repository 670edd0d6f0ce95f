"""Inputs in a model's order and units, with their labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polypath.data.layout import Picture, Shape, arranged, pixel_places
from polypath.data.sources import Source
from polypath_specs import InputError

_LEAST_PIXELS = 64  # fewer whole numbers than this are taken for features


@dataclass(frozen=True)
class Dataset:
    source: str
    values: np.ndarray  # (inputs, size)
    names: Sequence[str]
    labels: np.ndarray | None  # (inputs,)
    folders: Sequence[str]  # the name of each class, if folders gave them
    picture: Picture | None
    is_clipped: bool  # whether the range of the values was given

    def check_classes(self, classes: int, model: str) -> None:
        if self.folders and len(self.folders) != classes:
            counts = f"it has {len(self.folders)} class folders, but {model} has {classes} classes"
            raise InputError(self.source, f"{counts}; name the folders by their class numbers")
        if self.labels is not None and (most := self.labels.max()) >= classes:
            where = f"input {self.names[int(self.labels.argmax())]} has the label {most}"
            raise InputError(self.source, f"{where}, but {model} has classes 0 to {classes - 1}")


def fit(
    source: Source,
    shape: Shape,
    model: str,
    clip: tuple[float, float] | None = None,
    limit: int | None = None,
) -> Dataset:
    """The first `limit` inputs for a model whose input has this shape."""
    values = arranged(source, shape, model)
    labels, folders = _labels(source, source.found or len(values)), source.folders
    if labels is not None and folders and all(n.isascii() and n.isdigit() for n in folders):
        labels, folders = np.array([int(name[:9]) for name in folders])[labels], ()
    white = _white_level(source, values, clip)
    values = values[:limit].astype(float)
    if white and clip:
        values = np.clip(clip[0] + (clip[1] - clip[0]) * values / white, *clip)
    names = [str(path) for path in source.files[:limit]] or list(map(str, range(len(values))))
    low, high = clip or (-np.inf, np.inf)
    grace = 1e-7 * max(abs(low), abs(high))  # the limit as float32 has it
    if (bad := ~np.isfinite(values) | (values < low - grace) | (values > high + grace)).any():
        row, column = np.argwhere(bad)[0]
        cause = f"input {names[row]} has the value {values[row, column]:g}"
        if np.isfinite(values[row, column]):
            cause += f", outside --clip {low:g} {high:g}; check the pixel scale"
        raise InputError(source.name, cause)
    places = pixel_places(shape, source)
    black, white = clip or (min(0, values.min()), max(1, values.max()))
    picture = None if places is None else Picture(places, black, white)
    labels = None if labels is None else labels[:limit]
    values = np.clip(values, low, high)
    return Dataset(source.name, values, names, labels, folders, picture, bool(clip))


def _white_level(source: Source, values: np.ndarray, clip: tuple[float, float] | None) -> float:
    """What stands for white, if these are pixel levels that have yet to be scaled. Otherwise 0."""
    least, most = values.min(), values.max()
    if not source.files:
        is_levels = values.dtype == np.uint8 or (
            values.shape[1] >= _LEAST_PIXELS
            and 0 <= least <= most <= 255
            and not (values % 1).any()
        )
        if not is_levels or most <= 1 or (clip and clip[0] <= least and most <= clip[1]):
            return 0
    white = 65535 if source.files and values.dtype == np.uint16 else 255
    if clip is None:
        cause = f"the pixel scale is ambiguous: it has levels from 0 to {white}"
        fix = f"say what the model takes for black and white, as in --clip 0 1 or --clip 0 {white}"
        raise InputError(source.name, f"{cause}; {fix}")
    return white


def _labels(source: Source, count: int) -> np.ndarray | None:
    if (labels := source.labels) is None:
        return None
    if labels.ndim == 2 and len(labels) == count and labels.shape[1] > 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise InputError(source.name, "its labels have several columns, but are not one-hot")
        labels = labels.argmax(1)
    if labels.size != count:
        raise InputError(
            source.name, f"it has {count:,} inputs, but there are {labels.size:,} labels"
        )
    labels = labels.ravel().astype(float)
    if (bad := ~((labels >= 0) & (labels < 2**31) & (labels == np.floor(labels)))).any():
        raise InputError(source.name, f"the label {labels[bad][0]:g} is not a class number")
    return labels.astype(int)
