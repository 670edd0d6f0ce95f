"""Reading and writing a user's files, and the error that says what is wrong with one."""

import contextlib
import csv
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

MAX_BYTES = 2**31 - 1  # what protobuf can address
MAX_TEXT_BYTES = 2**28
_PIECE = 2**20
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$|###+$)")  # those are a spreadsheet's errors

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
                content.write(piece)
                if content.tell() == MAX_TEXT_BYTES:
                    file.seek(limit)  # look ahead before any more is kept
                    if file.read(1):
                        raise ValueError(f"larger than the limit of {(limit + 1) >> 20:,} MiB")
                    file.seek(content.tell())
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


def read_rows(path: FilePath, keep_comments: bool = False) -> Iterator[tuple[int, list[str]]]:
    """A CSV file's line numbers and stripped cells, without blank rows and comments.

    `keep_comments` is for files whose first column holds names, which may start with `#`.
    """
    reader = csv.reader(io.StringIO(read_text(path), newline=""), skipinitialspace=True)
    try:
        for row in reader:
            cells = list(map(str.strip, row))
            if any(cells) and (keep_comments or not _COMMENT.match(cells[0])):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(path, str(error), reader.line_num) from None


@contextlib.contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """A file or folder that cannot be written is the user's to mend."""
    try:
        yield
    except OSError as error:
        raise InputError(error.filename or path, error.strerror or str(error)) from None


@contextlib.contextmanager
def replacing(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """A kill or a full disk leaves either the old file or the new one."""
    new = path.with_name(f".{path.name}.new")
    try:
        with new.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it. The lock ends with this process."""
    with blaming(folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a")
    with file:
        try:
            if hasattr(os, "lockf"):
                os.lockf(file.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            raise InputError(folder, "another run is writing here") from None
        except OSError:
            pass  # some network file systems have no locks
        yield


def new_folder(path: FilePath) -> Path:
    folder = Path(path)
    with blaming(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(folder, "the folder is not empty; choose a new one")
    return folder
