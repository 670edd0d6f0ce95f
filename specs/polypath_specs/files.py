"""Reading a user's file, and the error that says what is wrong with it."""

import gzip
import io
import os
import zlib

MAX_BYTES = 2**31 - 1  # what protobuf can address
MAX_TEXT_BYTES = 2**28
_PIECE = 2**20

FilePath = str | os.PathLike[str]


class InputError(ValueError):
    """Input that the user has to change. Its text is one line: file, place, cause."""

    def __init__(self, source: object, message: str, line: int | None = None) -> None:
        super().__init__(str(source), message, line)

    def __str__(self) -> str:
        source, message, line = self.args
        place = source if line is None else f"{source}:{line}"
        return " ".join(f"{place}: {message}".splitlines())


def read_bytes(path: FilePath, limit: int = MAX_BYTES) -> bytes:
    """The file's content, decompressed if its name ends in `.gz`."""
    opener = gzip.open if os.fspath(path).lower().endswith(".gz") else open
    content = io.BytesIO()
    try:
        with opener(path, "rb") as file:
            while piece := file.read(_PIECE):
                if content.write(piece) and (size := content.tell()) == MAX_TEXT_BYTES:
                    file.seek(limit)  # look ahead before any more is kept
                    if file.read(1):
                        raise ValueError(f"larger than the limit of {(limit + 1) >> 20:,} MiB")
                    file.seek(size)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(path, getattr(error, "strerror", None) or str(error)) from None
    return content.getvalue()


def read_text(path: FilePath) -> str:
    data = read_bytes(path, MAX_TEXT_BYTES)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(path, "not UTF-8 text; save the file as UTF-8", line) from None
