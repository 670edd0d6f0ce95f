"""Image files, alone or in folders."""

import io
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from polypath_specs import InputError, read_bytes

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MAX_PIXELS = 2**26


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _visible(folder: Path) -> list[Path]:
    """In natural order, without what file managers and archivers leave behind."""

    def order(path: Path) -> list[str]:
        return [
            part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)
        ]

    try:
        return sorted(
            (p for p in folder.iterdir() if not p.name.startswith((".", "__"))), key=order
        )
    except OSError as error:
        raise InputError(folder, error.strerror or str(error)) from None


def list_folder(folder: Path) -> tuple[list[Path], list[str]]:
    """The images, and the names of the class folders, if it is those that hold them.

    Classes take turns, so that the first few images are a fair sample.
    """
    entries = _visible(folder)
    classes = [entry for entry in entries if entry.is_dir()]
    own = [entry for entry in entries if is_image(entry) and not entry.is_dir()]
    groups = [[entry for entry in _visible(group) if is_image(entry)] for group in classes]
    if own and any(groups):
        raise InputError(folder, "it holds both images and folders of images; keep to one of these")
    if own:
        return own, []
    if not any(groups):
        raise InputError(folder, "there is no image in it, or in a folder right below it")
    turns = sorted((k, g, path) for g, group in enumerate(groups) for k, path in enumerate(group))
    return [path for _, _, path in turns], sorted(group.name for group in classes)


def read_image(path: Path, allow_transparent: bool = False) -> np.ndarray:
    """(height, width, 1 or 3) as viewers show it, in 8 or 16 bits."""
    from PIL import Image, ImageOps

    data = read_bytes(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            opened = Image.open(io.BytesIO(data), formats=_FORMATS)
            if opened.width * opened.height > _MAX_PIXELS:
                raise ValueError(f"it is larger than the limit of {_MAX_PIXELS:,} pixels")
            image = ImageOps.exif_transpose(opened)
        if image.mode == "F" or (image.mode == "I" and np.asarray(image).max() > 65535):
            raise ValueError("its pixels have no fixed range; save it in 8 or 16 bits")
        if image.mode.startswith("I"):
            return np.asarray(image).astype(np.uint16)[..., None]
        pixels = np.asarray(image.convert("RGBA"))
    except Image.UnidentifiedImageError:
        raise InputError(path, "damaged, or not an image") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(path, str(error)) from None
    if not allow_transparent and (pixels[..., 3] < 255).any():
        raise InputError(path, "it is partly transparent; put it on a background")
    return pixels[..., :1] if (pixels[..., :3] == pixels[..., :1]).all() else pixels[..., :3]


def read_images(paths: Sequence[Path]) -> np.ndarray:
    """(images, height, width, channels). Grey ones among coloured ones get three channels."""
    images = []
    for path in paths:
        images.append(image := read_image(path))
        if image.shape[:2] != (size := images[0].shape)[:2]:
            own = f"{image.shape[1]}x{image.shape[0]}"
            raise InputError(path, f"it has {own} pixels, but {paths[0]} has {size[1]}x{size[0]}")
    if any(image.dtype == np.uint16 for image in images):
        images = [image * np.uint16(257 if image.dtype == np.uint8 else 1) for image in images]
    shape = (*images[0].shape[:2], max(image.shape[2] for image in images))
    return np.stack([np.broadcast_to(image, shape) for image in images])


def encode_png(pixels: np.ndarray) -> bytes:
    """From (height, width, channels) between 0 and 1."""
    from PIL import Image

    levels, file = np.rint(255 * np.clip(pixels, 0, 1)).astype(np.uint8), io.BytesIO()
    Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0]).save(file, "PNG")
    return file.getvalue()
