"""Input transformations without a gradient, which CLEVER++ puts before a model."""

import functools
import io
import re
from collections.abc import Callable

import numpy as np

from polypath.data import Picture
from polypath_specs import InputError

Transform = Callable[[np.ndarray, Picture | None], np.ndarray]  # on a batch of inputs


def read_transform(
    choice: str | Callable[[np.ndarray], np.ndarray], clip: tuple[float, float]
) -> Transform:
    if callable(choice):
        return functools.partial(_users, choice)
    match = re.fullmatch(r"bits=([1-8])|jpeg=([1-9][0-9]?)", choice)
    if not match:
        raise InputError("transform", f"expected bits=1 to 8 or jpeg=1 to 99, not {choice!r}")
    if match[1]:
        return functools.partial(_bits, int(match[1]), clip)
    return functools.partial(_jpeg, int(match[2]))


def _users(
    function: Callable[[np.ndarray], np.ndarray], batch: np.ndarray, _: object
) -> np.ndarray:
    return function(batch)


def _bits(bits: int, clip: tuple[float, float], batch: np.ndarray, _: object) -> np.ndarray:
    level = (clip[1] - clip[0]) / (2**bits - 1)
    return clip[0] + level * np.rint((batch - clip[0]) / level)


def _jpeg(quality: int, batch: np.ndarray, picture: Picture | None) -> np.ndarray:
    from PIL import Image

    if picture is None:
        raise InputError("transform", "jpeg is for images, and these inputs are none")
    result = batch.reshape(-1, picture.places.size).copy()
    for values in result:
        levels = np.rint(255 * picture.image(values).clip(0, 1)).astype(np.uint8)
        file = io.BytesIO()
        Image.fromarray(levels.squeeze()).save(file, "JPEG", quality=quality)
        pixels = np.asarray(Image.open(file)).reshape(levels.shape) / 255
        values[picture.places] = picture.black + (picture.white - picture.black) * pixels
    return result
