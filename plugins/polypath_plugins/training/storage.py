"""Checkpoints: safetensors with a description and a checksum. Nothing is ever unpickled."""

import hashlib
import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from polypath import InputError
from polypath.commands import blaming, read_bytes, replacing

FORMAT = 1


def write_file(path: Path, data: bytes) -> None:
    with blaming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, "wb") as file:
            file.write(data)


def _checksum(arrays: Mapping[str, np.ndarray], description: str) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def save(path: Path, arrays: dict[str, np.ndarray], **description: Any) -> None:
    text = json.dumps({"format": FORMAT, **description})
    metadata = {"polypath": text, "sha256": _checksum(arrays, text)}
    write_file(path, safetensors.numpy.save(arrays, metadata))


def load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    data = read_bytes(path)
    try:
        arrays = safetensors.numpy.load(data)
        metadata = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])["__metadata__"]
        description = dict(json.loads(metadata["polypath"]))
        is_whole = metadata["sha256"] == _checksum(arrays, metadata["polypath"])
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RecursionError):
        raise InputError(path, "cut short, damaged, or not a checkpoint of polypath's") from None
    if description.get("format") != FORMAT:
        raise InputError(path, f"its format {description.get('format')} is of a newer polypath")
    if not is_whole:
        raise InputError(path, "its checksum does not match: it was damaged or changed")
    return arrays, description
