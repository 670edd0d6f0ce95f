"""The certification file: an image that hides the owner's identifier, encrypted and hashed.

    magic and version (8 bytes), salt (16), nonce (12), AES-256-GCM of a PNG, SHA3-256 (32)

The key comes from the secret by scrypt. The cipher authenticates the first three fields too, and
the hash is of all before it, so that a damaged file can be told from a wrong key.
"""

import hashlib
import io
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pywt
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from PIL import Image

from polypath.data.images import encode_png
from polypath_specs import InputError, read_bytes

VARIABLE = "POLYPATH_KEY"
MAX_OWNER = 64  # bytes

_MAGIC, _HEAD = b"PPCERT\x001", 36
_BITS = 8 * (1 + MAX_OWNER)
_STEP = 8.0  # between the values that a wavelet coefficient takes for one bit
_MARGIN = 6  # the most that a pixel moves


def read_secret(path: Path | None) -> bytes:
    """No message names the path, as someone may have put the key itself in its place."""
    try:
        secret = read_bytes(path) if path else os.fsencode(os.environ.get(VARIABLE, ""))
    except InputError as error:
        raise InputError("--key-file", error.args[1]) from None
    if len(secret := secret.removeprefix(b"\xef\xbb\xbf").strip()) < 16:
        wanted = f"expected a secret of at least 16 characters, in --key-file or ${VARIABLE}"
        raise InputError("the key", f"{wanted}; `openssl rand -hex 32` makes one")
    return secret


def _keys(secret: bytes, salt: bytes) -> tuple[bytes, int]:
    """For the cipher, and for all that is drawn at random."""
    derived = hashlib.scrypt(secret, salt=salt, n=2**15, r=8, p=1, maxmem=2**26, dklen=64)
    return derived[:32], int.from_bytes(derived[32:])


def stream(seed: int, purpose: str, count: int) -> np.ndarray:
    """Uniform numbers that, unlike a library's generator, are the same in every release."""
    data = hashlib.shake_256(f"{seed} {purpose}".encode()).digest(4 * count)
    return (np.frombuffer(data, "<u4") + 0.5) / 2**32


def _carriers(pixels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first channel's Haar transform, and the places among its details that hold the bits."""
    even = pixels[: len(pixels) // 2 * 2, : pixels.shape[1] // 2 * 2, 0].astype(float)
    coarse, details = pywt.dwt2(even, "haar")
    return coarse, np.array(details), np.argsort(stream(seed, "places", 3 * coarse.size))[:_BITS]


def hide(pixels: np.ndarray, owner: bytes, seed: int) -> np.ndarray:
    """Each bit picks one of two lattices for its coefficient, so reading needs no original."""
    marked = pixels.clip(_MARGIN, 255 - _MARGIN)
    coarse, details, places = _carriers(marked, seed)
    payload = bytes([len(owner)]) + owner.ljust(MAX_OWNER)
    offsets = np.unpackbits(np.frombuffer(payload, np.uint8)) * _STEP / 2
    details.flat[places] = np.rint((details.flat[places] - offsets) / _STEP) * _STEP + offsets
    channel = np.rint(pywt.idwt2((coarse, tuple(details)), "haar"))
    marked[: len(channel), : channel.shape[1], 0] = channel
    return marked


def reveal(pixels: np.ndarray, seed: int) -> bytes:
    _, details, places = _carriers(pixels, seed)
    payload = np.packbits(np.rint(details.flat[places] / (_STEP / 2)).astype(int) % 2).tobytes()
    return payload[1 : 1 + payload[0]]


@dataclass(frozen=True)
class Certificate:
    owner: str
    image: np.ndarray = field(repr=False)  # (height, width, channels) with the identifier in it
    seed: int = field(repr=False)  # only the key gives it

    def signature(self, bits: int, round_: int) -> np.ndarray:
        """(bits,) of 1 and -1: a keyed hash of the identifier, so that knowing that is no help.

        Each federated round has its own, so an old model does not pass.
        """
        return np.where(stream(self.seed, f"round {round_} {self.owner}", bits) < 0.5, 1.0, -1.0)


def issue(owner: str, carrier: np.ndarray, secret: bytes) -> bytes:
    if not owner.isprintable() or not 0 < len(owner.encode()) <= MAX_OWNER:
        raise InputError("--owner", f"expected printable text of 1 to {MAX_OWNER} bytes")
    if 3 * (len(carrier) // 2) * (carrier.shape[1] // 2) < _BITS:
        raise InputError("--carrier", "it is too small to hide anything; 28 by 28 pixels will do")
    salt, nonce = os.urandom(16), os.urandom(12)
    key, seed = _keys(secret, salt)
    levels = (carrier >> 8 if carrier.dtype == np.uint16 else carrier).astype(np.uint8)
    image, head = encode_png(hide(levels, owner.encode(), seed) / 255), _MAGIC + salt + nonce
    data = head + AESGCM(key).encrypt(nonce, image, head)
    return data + hashlib.sha3_256(data).digest()


def read_certificate(path: Path, secret: bytes) -> Certificate:
    data = read_bytes(path)
    if not data.startswith(_MAGIC):
        is_newer = data.startswith(_MAGIC[:-1])
        raise InputError(
            path, "it is of a newer polypath" if is_newer else "not a certification file"
        )
    if len(data) < _HEAD + 48 or hashlib.sha3_256(data[:-32]).digest() != data[-32:]:
        raise InputError(path, "its SHA-3 hash does not match: it was cut short or tampered with")
    key, seed = _keys(secret, data[8:24])
    try:
        image = AESGCM(key).decrypt(data[24:_HEAD], data[_HEAD:-32], data[:_HEAD])
    except InvalidTag:
        raise InputError(path, "the key is wrong, or the file was tampered with") from None
    pixels = np.atleast_3d(np.asarray(Image.open(io.BytesIO(image), formats=["PNG"])))
    return Certificate(reveal(pixels, seed).decode(errors="replace"), pixels, seed)
