"""Where an image's pixels lie in a model's input."""

import math
from dataclasses import dataclass

import numpy as np

from polypath.data.sources import Source
from polypath_specs import InputError

Shape = tuple[int, ...]

_CHANNELS = (1, 3)


@dataclass(frozen=True, eq=False)
class Picture:
    """How to see a flat input as an image."""

    places: np.ndarray  # (height, width, channels) each pixel's place in the input
    black: float
    white: float

    def image(self, values: np.ndarray) -> np.ndarray:
        """With pixels from 0 to 1."""
        return (values.ravel()[self.places].astype(float) - self.black) / (self.white - self.black)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def model_shapes(source: Source) -> list[Shape]:
    """What a model for these inputs may take, likeliest first. Each has a batch axis."""
    whole = source.values.shape
    own = whole[1:] or whole
    shapes = [own, whole, (math.prod(own),)]
    if len(own) == 2:
        shapes.insert(0, (1, *own))
    if len(own) == 3 and own[2] in _CHANNELS and (source.files or own[0] not in _CHANNELS):
        shapes.insert(0, (own[2], *own[:2]))
    if len(own) == 1 and (side := math.isqrt(own[0])) ** 2 == own[0]:
        shapes.append((1, side, side))
    return [(1, *shape) for shape in shapes]


def pixel_places(shape: Shape, source: Source) -> np.ndarray | None:
    """`Picture.places` by the model's shape, or else the inputs'. None if neither is an image."""
    size = math.prod(shape)
    for own in (_squeezed(shape), _squeezed(source.values.shape[1:])):
        if math.prod(own) == size and len(own) in (2, 3):
            places = np.arange(size).reshape(own)
            if len(own) == 2:
                return places[..., None]
            if own[0] == 3 or own[2] == 3:
                return np.moveaxis(places, 0, -1) if own[0] == 3 else places
    side = math.isqrt(size)
    return np.arange(size).reshape(side, side, 1) if side**2 == size and side >= 8 else None


def arranged(source: Source, shape: Shape, model: str) -> np.ndarray:
    """(inputs, size) in the order in which the model takes them."""
    values, wanted, size = source.values, _squeezed(shape), math.prod(shape)
    if values.size == size and not source.files:  # a single input needs no axis of its own
        values = values[None]
    own = _squeezed(values.shape[1:])
    if source.files and len(own) == 2 and len(wanted) == 3 and math.prod(own) * 3 == size:
        values, own = np.repeat(values, 3, -1), (*own, 3)
    if len(own) == len(wanted) == 3:
        values = values.reshape(-1, *own)
        # An array that already has the model's shape is taken at its word.
        if own != wanted and (own[2], *own[:2]) == wanted:
            values, own = np.moveaxis(values, -1, 1), wanted
        elif own != wanted and (*own[1:], own[0]) == wanted:
            values, own = np.moveaxis(values, 1, -1), wanted
        elif source.files and own == wanted and wanted[0] == 3:
            raise InputError(source.name, f"the channel order of {model}'s input is ambiguous")
    if source.files and len(own) == 3 and len(wanted) == 1 and math.prod(own) == size:
        cause = f"{model} takes a flat input, so its channel order is not known"
        raise InputError(source.name, f"{cause}; give an array in the model's order")
    if own == wanted or (math.prod(own) == size and min(len(own), len(wanted)) <= 1):
        return values.reshape(-1, size)
    hint = ""
    if own == (size + 1,):
        hint = "; if one column holds the labels, say --labels first or --labels last"
    if source.files:
        hint = " (height, width, channels); polypath does not resize or recolour images"
    shapes = f"{model} takes {list(shape)}, but each input is {list(values.shape[1:])}"
    raise InputError(source.name, shapes + hint)
