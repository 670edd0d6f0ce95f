"""Reading a user's file, and the error that says what is wrong with it."""

import gzip
import os
import zlib

MAX_BYTES = 2**31 - 1  # what protobuf can address; queries share the limit

FilePath = str | os.PathLike[str]


class InputError(ValueError):
    """Input that the user has to change. Its text is one line: file, place, cause."""

    def __init__(self, source: object, message: str, line: int | None = None) -> None:
        super().__init__(str(source), message, line)

    def __str__(self) -> str:
        source, message, line = self.args
        place = source if line is None else f"{source}:{line}"
        return " ".join(f"{place}: {message}".splitlines())


def read_bytes(path: FilePath) -> bytes:
    """The file's content, decompressed if its name ends in `.gz`."""
    opener = gzip.open if os.fspath(path).endswith(".gz") else open
    try:
        with opener(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(path, getattr(error, "strerror", None) or str(error)) from None
    if len(data) > MAX_BYTES:
        raise InputError(path, "larger than the limit of 2 GiB")
    return data


def read_text(path: FilePath) -> str:
    data = read_bytes(path)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(path, "not UTF-8 text; save the file as UTF-8", line) from None
