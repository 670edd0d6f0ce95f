"""Updates as bytes: plain float32, or sparse ternary compression (Sattler et al.).

The latter keeps the largest few elements of each tensor, and of those only the signs and the mean
size. The gaps between them are Rice-coded, which takes about 8 bits each at a density of 1%.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_HEADER = struct.Struct("<IIf")  # for each tensor: elements, bytes that follow, and their size


@dataclass(frozen=True)
class Codec:
    sizes: Sequence[int]  # of the tensors that lie side by side in an update
    density: float = 1.0

    @property
    def _low_bits(self) -> np.ndarray:
        """The places of a gap's binary digits. What is above them goes in unary."""
        return np.arange(max(0, round(math.log2(0.6 / self.density))))

    def encode(self, update: np.ndarray) -> bytes:
        if self.density == 1:
            return update.astype("<f4").tobytes()
        return b"".join(map(self._encode, np.split(update, np.cumsum(self.sizes)[:-1])))

    def _encode(self, values: np.ndarray) -> bytes:
        count, sizes = math.ceil(self.density * len(values)), np.abs(values)
        kept = np.sort(np.argpartition(sizes, -count)[-count:])
        kept = kept[sizes[kept] > 0]
        gaps = np.diff(kept, prepend=-1) - 1
        stops = np.cumsum((gaps >> len(self._low_bits)) + 1)
        unary = np.zeros(stops.max(initial=0), bool)
        unary[stops - 1] = True
        digits = (gaps[:, None] >> self._low_bits & 1).ravel()
        body = np.packbits(np.concatenate([values[kept] < 0, digits, unary])).tobytes()
        return _HEADER.pack(len(kept), len(body), sizes[kept].sum() / max(len(kept), 1)) + body

    def decode(self, message: bytes) -> np.ndarray:
        if self.density == 1:
            return np.frombuffer(message, "<f4").astype(np.float32)
        parts, start, width = [], 0, len(self._low_bits)
        for length in self.sizes:
            count, used, size = _HEADER.unpack_from(message, start)
            bits = np.unpackbits(np.frombuffer(message, np.uint8, used, start + _HEADER.size))
            signs, digits, unary = np.split(bits, [count, count * (1 + width)])
            high = np.diff(np.flatnonzero(unary), prepend=-1) - 1
            gaps = (high << width) + digits.reshape(count, width) @ (1 << self._low_bits)
            parts.append(np.zeros(length, np.float32))
            parts[-1][np.cumsum(gaps + 1) - 1] = np.where(signs, -size, size)
            start += _HEADER.size + used
        return np.concatenate(parts)
