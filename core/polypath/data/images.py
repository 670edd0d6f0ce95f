"""Image files."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polypath.data.resizing import AS_STORED, MAX_PIXELS, Resizing
from polypath_specs import InputError, read_bytes

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_PNG_DEPTH = 24  # where a PNG file has its bits per sample
_TIFF_BITS, _TIFF_PHOTOMETRIC, _TIFF_SAMPLE_FORMAT = 258, 262, 339  # tags

RESIZE_ADVICE = "say how the model's images were sized, as in --resize 256 --crop 224"


class NotAnImage(InputError):
    """The file is in none of the image formats."""


def read_image(path: Path, allow_transparent: bool = False, exact: bool = False) -> np.ndarray:
    """(height, width, 1 or 3) as viewers show it, in 8 or 16 bits.

    With `exact`, a file is refused if that would not be all of it, or not its true levels.
    """
    from PIL import Image, ImageOps

    data = read_bytes(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it is larger than the limit of {MAX_PIXELS:,} pixels")
            if exact and (cause := _inexact(image, data)):
                raise ValueError(f"{cause}; save it as a plain PNG, or give an array")
            ImageOps.exif_transpose(image, in_place=True)
        pixels, is_transparent = _pixels(image)
    except Image.UnidentifiedImageError:
        formats = "PNG, JPEG, BMP, GIF, TIFF, WebP or PPM"
        raise NotAnImage(path, f"damaged, or not an image ({formats})") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(path, str(error)) from None
    if is_transparent and not allow_transparent:
        raise InputError(path, "it is partly transparent; put it on a background")
    return pixels[..., :1] if (pixels == pixels[..., :1]).all() else pixels


def _inexact(image: Any, data: bytes) -> str | None:
    """Why Pillow's pixels would not be the file's, if they would not."""
    # The later frames of a camera's JPEG (MPO) are previews.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        return "it holds several frames"
    if image.mode in ("CMYK", "LAB"):
        return f"its colours are {image.mode}, which has no single conversion to RGB"
    bits = 8
    if image.format == "PNG":
        bits = data[_PNG_DEPTH]
    elif image.format == "PPM" and image.mode == "RGB":
        decoder, _, _, arguments = image.tile[0]
        bits = 8 if decoder == "raw" else int(arguments[-1]).bit_length()  # of the largest level
    elif image.format == "TIFF":
        bits = max(image.tag_v2.get(_TIFF_BITS, (1,)))
        if set(image.tag_v2.get(_TIFF_SAMPLE_FORMAT, (1,))) != {1}:
            return "its pixels are signed or floating-point, so black and white are not known"
        if bits > 8 and bits != 16:
            return f"its pixels have {bits} bits"
        if bits == 16 and image.tag_v2.get(_TIFF_PHOTOMETRIC, 0) == 0:
            return "it has 16 bits with 0 for white"
    if bits > 8 and not image.mode.startswith(("I", "F")):
        return f"it has {bits} bits in each of several channels, of which only 8 could be read"
    return None


def _pixels(image: Any) -> tuple[np.ndarray, bool]:
    """(height, width, 1 or 3), and whether any of them is not opaque."""
    if image.mode.startswith(("I", "F")):
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
            raise ValueError("its pixels have no fixed range; save it in 8 or 16 bits")
        is_transparent = (levels == image.info.get("transparency", -1)).any()
        return levels.astype(np.uint16)[..., None], bool(is_transparent)
    if image.mode in ("L", "RGB") and not image.has_transparency_data:
        return np.atleast_3d(np.asarray(image)), False
    pixels = np.asarray(image.convert("RGBA"))
    return pixels[..., :3], bool((pixels[..., 3] < 255).any())


def read_images(
    paths: Sequence[Path], limit: int | None = None, resizing: Resizing = AS_STORED
) -> np.ndarray:
    """The first `limit`, as (images, height, width, channels).

    All are checked, and all have a say in the channels and bits: grey images among coloured ones
    get three channels, and those of 8 bits among those of 16 are widened.
    """
    kept: list[np.ndarray] = []
    channels, is_deep = 1, False
    for path in paths:
        image = read_image(path, exact=True)
        try:
            height, width = resizing.final_size(*image.shape[:2])
        except ValueError as error:
            raise InputError(path, str(error)) from None
        if limit is None or len(kept) < limit:
            kept.append(resizing.apply(image))
        if (height, width) != (first := kept[0].shape)[:2]:
            cause = f"it has {width}x{height} pixels, but {paths[0]} has {first[1]}x{first[0]}"
            if resizing.is_asked_for:
                raise InputError(path, f"once resized {cause}; add --crop, or resize to H,W")
            raise InputError(path, f"{cause}; {RESIZE_ADVICE}")
        channels, is_deep = max(channels, image.shape[2]), is_deep or image.dtype == np.uint16
    images = np.empty((len(kept), *kept[0].shape[:2], channels), "uint16" if is_deep else "uint8")
    for place, image in zip(images, kept, strict=True):
        place[:] = image if image.dtype == images.dtype else image * np.uint16(65535 // 255)
    return images


def encode_png(pixels: np.ndarray) -> bytes:
    """From (height, width, channels) between 0 and 1."""
    from PIL import Image

    levels, file = np.rint(255 * np.clip(pixels, 0, 1)).astype(np.uint8), io.BytesIO()
    Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0]).save(file, "PNG")
    return file.getvalue()
