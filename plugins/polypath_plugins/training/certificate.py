"""The certification file: an image that hides the owner's identifier, encrypted and hashed.

    magic and version (8 bytes), salt (16), nonce (12), AES-256-GCM of a PNG, SHA3-256 (32)

The key comes from the secret by scrypt. The cipher authenticates the first three fields too, and
the hash is of all before it, so that a damaged file can be told from a wrong key.

The bits lie where the least of some random draws fall. Where those tie, version 1 leaves their
order to the issuer's CPU, and version 2 takes the earlier place first. A file without ties is
still issued as version 1.
"""

import hashlib
import io
import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pywt
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from PIL import Image

from polypath import InputError
from polypath.commands import read_bytes
from polypath.data import encode_png

VARIABLE = "POLYPATH_KEY"
MAX_OWNER = 64  # bytes

_MAGIC, _HEAD = b"PPCERT\x00", 36
_BITS = 8 * (1 + MAX_OWNER)
_STEP = 8.0  # between the values that a wavelet coefficient takes for one bit
_MARGIN = 6  # the most that a pixel moves
_MAX_ORDERS = 2**12  # of tied draws; the largest image that opens has some five ties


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


def _transform(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first channel's Haar transform: coarse (rows, columns), details (3, rows, columns)."""
    even = pixels[: len(pixels) // 2 * 2, : pixels.shape[1] // 2 * 2, 0].astype(float)
    coarse, details = pywt.dwt2(even, "haar")
    return coarse, np.array(details)


def _draws(pixels: np.ndarray, seed: int) -> np.ndarray:
    """One for each detail."""
    return stream(seed, "places", 3 * (len(pixels) // 2) * (pixels.shape[1] // 2))


def _places(draws: np.ndarray) -> list[np.ndarray]:
    """The details that hold the bits, in order, and in groups whose draws tie."""
    places = np.flatnonzero(draws <= np.partition(draws, _BITS - 1)[_BITS - 1])
    places = places[np.argsort(draws[places], kind="stable")]
    return np.split(places, np.flatnonzero(np.diff(draws[places])) + 1)


def _payload(owner: bytes) -> bytes:
    return bytes([len(owner)]) + owner.ljust(MAX_OWNER)


def _is_owner(text: str) -> bool:
    return text.isprintable() and 0 < len(text.encode()) <= MAX_OWNER


def hide(pixels: np.ndarray, owner: bytes, seed: int) -> np.ndarray:
    """Each bit picks one of two lattices for its coefficient, so reading needs no original."""
    marked = pixels.clip(_MARGIN, 255 - _MARGIN)
    coarse, details = _transform(marked)
    places = np.concatenate(_places(_draws(pixels, seed)))[:_BITS]
    offsets = np.unpackbits(np.frombuffer(_payload(owner), np.uint8)) * _STEP / 2
    details.flat[places] = np.rint((details.flat[places] - offsets) / _STEP) * _STEP + offsets
    channel = np.rint(pywt.idwt2((coarse, tuple(details)), "haar"))
    marked[: len(channel), : channel.shape[1], 0] = channel
    return marked


def reveal(pixels: np.ndarray, seed: int, is_ordered: bool = True) -> list[str]:
    """The owners that the image can be read as: just one, unless ties may be in any order."""
    details, draws = _transform(pixels)[1], _draws(pixels, seed)

    def read(places: np.ndarray) -> str | None:
        bits = np.rint(details.flat[places[:_BITS]] / (_STEP / 2)).astype(int) % 2
        payload = np.packbits(bits).tobytes()
        owner = payload[1 : 1 + payload[0]]
        text = owner.decode(errors="surrogateescape")  # which is not printable
        return text if _is_owner(text) and payload == _payload(owner) else None

    choices: list[Iterable[Any]] = [
        [tied] if is_ordered else itertools.permutations(tied) for tied in _places(draws)
    ]
    orders = itertools.islice(itertools.product(*choices), _MAX_ORDERS)
    owners = sorted({owner for order in orders if (owner := read(np.concatenate(order)))})
    if len(owners) > 1:  # on a CPU like the issuer's, the sort that it used gives the right one
        likeliest = read(np.argsort(draws))
        owners.sort(key=lambda owner: owner != likeliest)
    return owners


@dataclass(frozen=True)
class Certificate:
    owner: str
    image: np.ndarray = field(repr=False)  # (height, width, channels) with the identifier in it
    seed: int = field(repr=False)  # only the key gives it
    other_readings: tuple[str, ...] = ()  # of the owner, if the file is ambiguous

    def signature(self, bits: int, round_: int) -> np.ndarray:
        """(bits,) of 1 and -1: a keyed hash of the identifier, so that knowing that is no help.

        Each federated round has its own, so an old model does not pass.
        """
        return np.where(stream(self.seed, f"round {round_} {self.owner}", bits) < 0.5, 1.0, -1.0)


def issue(owner: str, carrier: np.ndarray, secret: bytes) -> bytes:
    if not _is_owner(owner):
        raise InputError("--owner", f"expected printable text of 1 to {MAX_OWNER} bytes")
    if 3 * (len(carrier) // 2) * (carrier.shape[1] // 2) < _BITS:
        raise InputError("--carrier", "it is too small to hide anything; 28 by 28 pixels will do")
    salt, nonce = os.urandom(16), os.urandom(12)
    key, seed = _keys(secret, salt)
    levels = (carrier >> 8 if carrier.dtype == np.uint16 else carrier).astype(np.uint8)
    has_ties = any(len(tied) > 1 for tied in _places(_draws(levels, seed)))
    head = _MAGIC + (b"2" if has_ties else b"1") + salt + nonce
    image = encode_png(hide(levels, owner.encode(), seed) / 255)
    data = head + AESGCM(key).encrypt(nonce, image, head)
    return data + hashlib.sha3_256(data).digest()


def read_certificate(path: Path, secret: bytes) -> Certificate:
    data = read_bytes(path)
    if not data.startswith(_MAGIC):
        raise InputError(path, "not a certification file")
    if (version := data[7:8]) not in (b"1", b"2"):
        raise InputError(path, "it is of a newer polypath")
    if len(data) < _HEAD + 48 or hashlib.sha3_256(data[:-32]).digest() != data[-32:]:
        raise InputError(path, "its SHA-3 hash does not match: it was cut short or tampered with")
    key, seed = _keys(secret, data[8:24])
    try:
        image = AESGCM(key).decrypt(data[24:_HEAD], data[_HEAD:-32], data[:_HEAD])
    except InvalidTag:
        raise InputError(path, "the key is wrong, or the file was tampered with") from None
    pixels = np.atleast_3d(np.asarray(Image.open(io.BytesIO(image), formats=["PNG"])))
    if not (owners := reveal(pixels, seed, is_ordered=version == b"2")):
        raise InputError(path, "its image holds no identifier")
    return Certificate(owners[0], pixels, seed, tuple(owners[1:]))
