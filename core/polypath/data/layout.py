"""Where an input's values, and an image's pixels, lie in a model's input."""

import math
from dataclasses import dataclass

import numpy as np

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


def own_shape(source: Source) -> Shape:
    """Of one input, as it was given."""
    return source.values.shape[1:] or source.values.shape or (1,)


def model_shapes(source: Source) -> list[Shape]:
    """What a network that has yet to be built could take, images first. Each has a batch axis."""
    own = own_shape(source)
    shapes = [own, (math.prod(own),)]
    if len(own) == 2:
        shapes.insert(0, (1, *own))
    if len(own) == 3 and own[2] in (1, 3) and (source.files or own[0] not in (1, 3)):
        shapes.insert(0, (own[2], *own[:2]))
    if len(own) == 1 and (side := math.isqrt(own[0])) ** 2 == own[0]:
        shapes.append((1, side, side))
    return [(1, *shape) for shape in shapes]


def open_shapes(source: Source, stated: tuple[int | None, ...] | None) -> list[Shape]:
    """The shapes in which a model with open axes could take these inputs, with a batch axis."""

    def fitting(*shapes: Shape) -> list[Shape]:
        batched = dict.fromkeys((1, *shape) for shape in shapes)
        return [shape for shape in batched if fits(shape, stated)]

    own = own_shape(source)
    if not source.files and fitting(own):  # an array is taken at its word
        return fitting(own)
    others: list[Shape] = [(math.prod(own),)]
    if source.files:
        others += [own, (own[2], *own[:2]), (*own[:2], 3), (3, *own[:2])]
        others += [own[:2]] if own[2] == 1 else []
    elif len(own) == 2:
        others += [source.values.shape, (1, *own), (*own, 1)]
    elif len(own) == 3:
        others += [(own[2], *own[:2]), (*own[1:], own[0])]
    return fitting(*others)


def fits(shape: Shape, stated: tuple[int | None, ...] | None) -> bool:
    if stated is None:
        return True
    pairs = zip(stated, shape, strict=False)
    return len(shape) == len(stated) and all(size in (None, own) for size, own in pairs)


def pixel_places(shape: Shape, source: Source) -> np.ndarray | None:
    """`Picture.places` by the model's shape, or else the inputs'. None if neither is an image."""
    size = math.prod(shape)
    for own in (squeezed(shape), squeezed(source.values.shape[1:])):
        if math.prod(own) == size and len(own) in (2, 3):
            places = np.arange(size).reshape(own)
            if len(own) == 2:
                return places[..., None]
            if own[0] == 3 or own[2] == 3:
                return np.moveaxis(places, 0, -1) if own[0] == 3 else places
    side = math.isqrt(size)
    is_square = side**2 == size and side >= _LEAST_SIDE
    return np.arange(size).reshape(side, side, 1) if is_square else None


def batched(source: Source, shape: Shape) -> np.ndarray:
    """The values with an axis for the inputs, which a single input need not have."""
    values, wanted = source.values, squeezed(shape)
    if source.files or values.size != math.prod(shape):
        return np.atleast_1d(values)
    own = squeezed(values.shape)
    if values.ndim >= 2 and len(values) == 1:
        return values
    # A few rows of the wrong width can have the right size by chance. They are not one input.
    is_image = len(own) > 2 or min(own, default=1) >= _LEAST_SIDE
    return (
        values[None]
        if own == wanted or values.ndim < 2 or (is_image and not source.is_table)
        else values
    )


def model_order(source: Source, given: Shape, shape: Shape, model: str) -> np.ndarray:
    """For each place in the model's flat input, the place in a flat input of the `given` shape."""
    wanted, size = squeezed(shape), math.prod(shape)
    places = np.arange(math.prod(given)).reshape(squeezed(given))
    if source.files and places.ndim == 2 and len(wanted) == 3 and 3 * places.size == size:
        places = np.repeat(places[..., None], 3, -1)  # a grey image for a model of colours
    own = places.shape
    if len(own) == 3 and places.size == size:
        last_to_first, first_to_last = (own[2], *own[:2]), (*own[1:], own[0])
        may_be_last, may_be_first = own[2] <= _MOST_CHANNELS, own[0] <= _MOST_CHANNELS
        may_be_first = may_be_first and not source.files
        if source.files and own == wanted == last_to_first:
            cause = f"the channel order of {model}'s input is ambiguous"
            raise InputError(source.name, f"{cause}; give an array in the model's order")
        if own != wanted and may_be_last and wanted == last_to_first:
            return np.moveaxis(places, -1, 0).ravel()
        if own != wanted and may_be_first and wanted == first_to_last:
            return np.moveaxis(places, 0, -1).ravel()
        if len(wanted) == 1 and (may_be_last or may_be_first):
            other = (
                last_to_first if may_be_last and (own[0] != 3 or source.files) else first_to_last
            )
            cause = f"{model} takes a flat input, so its channel order is not known"
            fix = f"say what it flattens: {as_option(own)} or {as_option(other)}"
            raise InputError(source.name, f"{cause}; {fix} (in Python, shape=)")
    if own == wanted or (places.size == size and min(len(own), len(wanted)) <= 1):
        return places.ravel()
    hint = ""
    if own == (size + 1,):
        hint = "; if one column holds the labels, say --labels first, last or its name"
    if own == (size - 1,) and source.is_table and (source.ids or source.labels is not None):
        hint = ", without its ids and labels; rename a column that is neither"
    if source.files:
        hint = " (height, width, channels); polypath does not resize or recolour images"
    raise InputError(
        source.name, f"{model} takes {list(shape)}, but each input is {list(given)}{hint}"
    )
