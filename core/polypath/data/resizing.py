"""Resizing and cropping an image, to the very pixels that torchvision gives for a PIL image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from polypath_specs import InputError

Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]
Sides = int | Sequence[float]  # one number, or the height and the width

MAX_PIXELS = 2**26


@dataclass(frozen=True)
class Resizing:
    """`Resize(resize, interpolation)`, then `CenterCrop(crop)`. Either may be left out."""

    resize: tuple[int, ...] = ()  # the shorter side, or the height and the width
    crop: tuple[int, ...] = ()  # the side of a square, or the height and the width
    interpolation: Interpolation = "bilinear"

    @classmethod
    def of(
        cls, resize: Sides | None, crop: Sides | None, interpolation: Interpolation | None
    ) -> "Resizing":
        """From what a user gave."""
        if interpolation not in (None, *get_args(Interpolation)):
            known = ", ".join(get_args(Interpolation))
            raise InputError("interpolation", f"expected one of {known}, not {interpolation}")
        if interpolation and resize is None:
            raise InputError("interpolation", "it needs --resize")
        return cls(_sides("resize", resize), _sides("crop", crop), interpolation or "bilinear")

    @property
    def is_asked_for(self) -> bool:
        return bool(self.resize or self.crop)

    def final_size(self, height: int, width: int) -> tuple[int, int]:
        """Raises ValueError if an image of this size cannot be resized or cropped as asked."""
        height, width = self._resized_size(height, width)
        if height * width > MAX_PIXELS:
            raise ValueError(f"resized, it is larger than the limit of {MAX_PIXELS:,} pixels")
        if not self.crop:
            return height, width
        if self.crop[0] > height or self.crop[-1] > width:  # torchvision would pad it with black
            size = f"{height} high and {width} wide" + (" once resized" if self.resize else "")
            crop = ",".join(map(str, self.crop))
            raise ValueError(f"it is {size}, too small for --crop {crop}; --resize can enlarge it")
        return self.crop[0], self.crop[-1]

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """From and to (height, width, 1 or 3), in 8 or 16 bits."""
        height, width = self.final_size(*pixels.shape[:2])
        if self.resize:
            pixels = self._resized(pixels)
        if not self.crop:
            return pixels
        # With an odd number of pixels to spare, halves round to even, as in torchvision.
        top, left = round((pixels.shape[0] - height) / 2), round((pixels.shape[1] - width) / 2)
        return pixels[top : top + height, left : left + width].copy()  # frees the rest

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        if not self.resize:
            return height, width
        if len(self.resize) == 2:
            return self.resize[0], self.resize[1]
        shorter = min(height, width)
        return self.resize[0] * height // shorter, self.resize[0] * width // shorter

    def _resized(self, pixels: np.ndarray) -> np.ndarray:
        from PIL import Image

        height, width = self._resized_size(*pixels.shape[:2])
        levels = pixels if pixels.shape[2] == 3 else pixels[..., 0]
        if levels.dtype == np.uint16:  # not every Pillow resizes 16 bits
            levels = levels.astype(np.int32)
        method = Image.Resampling[self.interpolation.upper()]
        resized = np.atleast_3d(np.asarray(Image.fromarray(levels).resize((width, height), method)))
        return resized.clip(0, np.iinfo(pixels.dtype).max).astype(pixels.dtype)


AS_STORED = Resizing()


def _sides(name: str, given: Sides | None) -> tuple[int, ...]:
    if given is None:
        return ()
    sides = np.ravel(given)
    is_numeric = sides.dtype.kind in "iuf" and len(sides) in (1, 2)
    if not is_numeric or not all(1 <= side <= MAX_PIXELS and side % 1 == 0 for side in sides):
        expected = "a whole number of pixels, or two for the height and the width"
        raise InputError(name, f"expected {expected}, not {given}")
    return tuple(map(int, sides))
