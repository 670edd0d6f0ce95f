"""Where an input's values, and an image's pixels, lie in a model's input."""

import math
from dataclasses import dataclass

import numpy as np

from polypath.data.images import RESIZE_ADVICE
from polypath.data.source import Source
from polypath_specs import InputError

Shape = tuple[int, ...]

_MOST_CHANNELS = 4  # an array's end axis of up to this size may be colours, with alpha
_LEAST_SIDE = 8  # of something that is taken for a grey image with no other sign of being one


@dataclass(frozen=True, eq=False)
class Picture:
    """How to see a flat input as an image."""

    places: np.ndarray  # (height, width, channels) each pixel's place in the input
    black: float
    white: float

    def image(self, values: np.ndarray) -> np.ndarray:
        """With pixels from 0 to 1."""
        return (values.ravel()[self.places].astype(float) - self.black) / (self.white - self.black)


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def as_option(shape: Shape) -> str:
    return f"--shape {','.join(map(str, shape))}"


def stored_shape(source: Source) -> Shape:
    """Of one input, as it was given."""
    return source.values.shape[1:] or source.values.shape or (1,)


def model_shapes(source: Source) -> list[Shape]:
    """What a network that has yet to be built could take, images first. Each has a batch axis."""
    stored = stored_shape(source)
    shapes = [stored, (math.prod(stored),)]
    if len(stored) == 2:
        shapes.insert(0, (1, *stored))
    if len(stored) == 3 and stored[2] in (1, 3) and (source.files or stored[0] not in (1, 3)):
        shapes.insert(0, (stored[2], *stored[:2]))
    side = math.isqrt(stored[0])
    if len(stored) == 1 and side**2 == stored[0]:
        shapes.append((1, side, side))
    return [(1, *shape) for shape in shapes]


def open_shapes(source: Source, stated: tuple[int | None, ...] | None) -> list[Shape]:
    """The shapes in which a model with open axes could take these inputs, with a batch axis."""

    def fitting(*shapes: Shape) -> list[Shape]:
        batched = dict.fromkeys((1, *shape) for shape in shapes)
        return [shape for shape in batched if fits(shape, stated)]

    stored = stored_shape(source)
    if not source.files and fitting(stored):  # an array is taken at its word
        return fitting(stored)
    others: list[Shape] = [(math.prod(stored),)]
    if source.files:
        others += [stored, (stored[2], *stored[:2]), (*stored[:2], 3), (3, *stored[:2])]
        if stored[2] == 1:
            others.append(stored[:2])
    elif len(stored) == 2:
        others += [source.values.shape, (1, *stored), (*stored, 1)]
    elif len(stored) == 3:
        others += [(stored[2], *stored[:2]), (*stored[1:], stored[0])]
    return fitting(*others)


def fits(shape: Shape, stated: tuple[int | None, ...] | None) -> bool:
    if stated is None:
        return True
    pairs = zip(stated, shape, strict=False)
    return len(shape) == len(stated) and all(size in (None, actual) for size, actual in pairs)


def pixel_places(shape: Shape, source: Source) -> np.ndarray | None:
    """`Picture.places` by the model's shape, or else the inputs'. None if neither is an image."""
    size = math.prod(shape)
    for axes in (squeezed(shape), squeezed(source.values.shape[1:])):
        if math.prod(axes) == size and len(axes) in (2, 3):
            places = np.arange(size).reshape(axes)
            if len(axes) == 2:
                return places[..., None]
            if axes[0] == 3 or axes[2] == 3:
                return np.moveaxis(places, 0, -1) if axes[0] == 3 else places
    side = math.isqrt(size)
    is_square = side**2 == size and side >= _LEAST_SIDE
    return np.arange(size).reshape(side, side, 1) if is_square else None


def batched(source: Source, shape: Shape) -> np.ndarray:
    """The values with an axis for the inputs, which a single input need not have."""
    values, wanted = source.values, squeezed(shape)
    if source.files or values.size != math.prod(shape):
        return np.atleast_1d(values)
    stored = squeezed(values.shape)
    if values.ndim >= 2 and len(values) == 1:
        return values
    # A few rows of the wrong width can have the right size by chance. They are not one input.
    is_image = len(stored) > 2 or min(stored, default=1) >= _LEAST_SIDE
    is_one_input = stored == wanted or values.ndim < 2 or (is_image and not source.is_table)
    return values[None] if is_one_input else values


def model_order(source: Source, given: Shape, shape: Shape, model: str) -> np.ndarray:
    """For each place in the model's flat input, the place in a flat input of the `given` shape."""
    wanted, size = squeezed(shape), math.prod(shape)
    places = np.arange(math.prod(given)).reshape(squeezed(given))
    if source.files and places.ndim == 2 and len(wanted) == 3 and 3 * places.size == size:
        places = np.repeat(places[..., None], 3, -1)  # a grey image for a model of colours
    stored = places.shape
    if len(stored) == 3 and places.size == size:
        last_to_first, first_to_last = (stored[2], *stored[:2]), (*stored[1:], stored[0])
        may_be_last, may_be_first = stored[2] <= _MOST_CHANNELS, stored[0] <= _MOST_CHANNELS
        may_be_first = may_be_first and not source.files
        if source.files and stored == wanted == last_to_first:
            cause = f"the channel order of {model}'s input is ambiguous"
            raise InputError(source.name, f"{cause}; give an array in the model's order")
        if stored != wanted and may_be_last and wanted == last_to_first:
            return np.moveaxis(places, -1, 0).ravel()
        if stored != wanted and may_be_first and wanted == first_to_last:
            return np.moveaxis(places, 0, -1).ravel()
        if len(wanted) == 1 and (may_be_last or may_be_first):
            seems_last = may_be_last and (stored[0] != 3 or source.files)
            other = last_to_first if seems_last else first_to_last
            cause = f"{model} takes a flat input, so its channel order is not known"
            fix = f"say what it flattens: {as_option(stored)} or {as_option(other)}"
            raise InputError(source.name, f"{cause}; {fix} (in Python, shape=)")
    if stored == wanted or (places.size == size and min(len(stored), len(wanted)) <= 1):
        return places.ravel()
    mismatch = f"{model} takes {list(shape)}, but each input is {list(given)}"
    raise InputError(source.name, mismatch + _mismatch_hint(source, stored, size))


def _mismatch_hint(source: Source, stored: Shape, size: int) -> str:
    if source.files:
        if 3 * size == math.prod(stored) and len(stored) == 3:
            return " (height, width, channels); polypath does not turn colours to grey"
        return f" (height, width, channels); {RESIZE_ADVICE}"
    if stored == (size + 1,):
        return "; if one column holds the labels, say --labels first, last or its name"
    if stored == (size - 1,) and source.is_table and (source.ids or source.labels is not None):
        return ", without its ids and labels; rename a column that is neither"
    return ""
