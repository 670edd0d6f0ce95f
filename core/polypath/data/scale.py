"""The range of the inputs, and whether they are pixel levels that have yet to be scaled."""

import math

import numpy as np

from polypath.data.source import Source
from polypath_specs import InputError

Clip = tuple[float, float]

# With this many whole numbers from 0 to 255 in an input, the user has to say what they are.
_LEAST_PIXELS = 64
_FLOAT32_GRACE = 1e-7  # a value may be a limit as float32 has it


def white_level(
    source: Source, values: np.ndarray, clip: Clip | None, white: float | None
) -> float | None:
    """The level that becomes the top of `clip`, or None if the values stand as they are.

    All `values` (inputs, ...) are checked, with no copy made of them.
    """
    if white is not None and not 0 < white < math.inf:
        raise InputError("white", f"expected a positive level, not {white}")
    least, most = float(values.min()), float(values.max())
    if not math.isfinite(least) or not math.isfinite(most):
        raise _refusal(source, values, -math.inf, math.inf, "")
    if source.files:
        if white is not None:
            raise InputError(source.name, "--white is for arrays; an image file has its own white")
        white = np.iinfo(values.dtype).max
    if white is not None:
        if clip is None:
            raise _ambiguous(source, white)
        if least < 0 or most > white:
            raise _refusal(source, values, 0, white, f", outside 0 to --white {white:g}")
        return white
    if clip is None:
        is_wide = values.dtype == np.uint8 or values[0].size >= _LEAST_PIXELS
        if is_wide and least >= 0 and 1 < most <= 255 and _are_whole(values):
            raise _ambiguous(source, most)
        return None
    grace = _FLOAT32_GRACE * max(map(abs, clip))
    if clip[0] - grace <= least and most <= clip[1] + grace:
        return None
    if values.dtype == np.uint8 and most == 255:  # white is no less, and bytes hold no more
        return 255
    cause = f", outside --clip {clip[0]:g} {clip[1]:g}"
    if least >= 0:
        cause += (
            f"; if the values, which reach {most:g}, are pixel levels, give the level of white,"
            " as in --white 255 (in Python, white=)"
        )
    raise _refusal(source, values, clip[0] - grace, clip[1] + grace, cause)


def _are_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or not any((row % 1).any() for row in values)


def _ambiguous(source: Source, most: float) -> InputError:
    cause = f"the pixel scale is ambiguous: it has levels up to {most:g}"
    fix = f"say what the model takes for black and white, as in --clip 0 1 or --clip 0 {most:g}"
    return InputError(source.name, f"{cause}; {fix}")


def _refusal(source: Source, values: np.ndarray, low: float, high: float, why: str) -> InputError:
    """Names the first value that is not finite, or not from `low` to `high`."""
    for index, row in enumerate(values):
        numbers = np.ravel(row).astype(float)
        if (bad := ~np.isfinite(numbers) | (numbers < low) | (numbers > high)).any():
            where = f"input {source.name_of(index)} has the value {numbers[bad][0]:g}"
            return InputError(source.name, where + why)
    raise AssertionError("the caller has seen such a value")
