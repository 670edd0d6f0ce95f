"""The record of a benchmark run, from which it can go on after any interruption.

It is JSON Lines: the format's version and the settings, and then an `Entry` for each result.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polypath.options import checked
from polypath_specs import InputError
from polypath_specs.files import blaming

NAME, FORMAT = "journal.jsonl", 1
_CRASH = "stage "  # how a `StageReport.failure` starts, which a note has in front of all else


@dataclass(frozen=True, slots=True)
class Entry:
    category: str
    onnx: str
    vnnlib: str
    repeat: int  # how often the same three came earlier in the lists
    timeout: float
    expected: str | None
    digest: str
    verdict: str
    seconds: float
    note: str
    stages: dict[str, float]
    counterexample: str  # its file, relative to the folder

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.category, self.onnx, self.vnnlib, self.repeat

    @property
    def name(self) -> str:
        return f"{self.category} {self.onnx} {self.vnnlib}"

    @property
    def is_wrong(self) -> bool:
        return self.verdict in ("sat", "unsat") and self.expected not in (None, self.verdict)

    @property
    def has_crash(self) -> bool:
        """Whether a stage crashed, though a later one may have decided."""
        return self.verdict != "error" and self.note.startswith(_CRASH)

    @property
    def is_failure(self) -> bool:
        """Whether it says nothing of the instance, and so is worth another try."""
        return self.verdict == "error" or (self.verdict == "unknown" and self.has_crash)

    def line(self) -> bytes:
        return json.dumps({name: getattr(self, name) for name in self.__slots__}).encode() + b"\n"


def header(settings: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, "settings": settings}).encode() + b"\n"


def read_settings(path: Path) -> dict[str, Any]:
    try:
        with blaming(path), path.open("rb") as file:
            first = json.loads(file.readline())
        if first["format"] == FORMAT:
            settings = dict(first["settings"])
            checked("versions", settings.get("versions", {}), dict)
            checked("--nnet-units", settings.get("--nnet-units"), str | None)
            return settings
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(path, "damaged, or not a journal of polypath's", 1) from None
    raise InputError(path, f"its format {first['format']} is of a newer polypath", 1)


def read_entries(path: Path) -> Iterator[Entry]:
    """A last line that a kill has cut short is no entry."""
    read_settings(path)
    with blaming(path), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if number > 1 and line.endswith(b"\n") and line.strip():
                try:
                    entry = Entry(**json.loads(line))
                    for name, hint in Entry.__annotations__.items():
                        checked(name, getattr(entry, name), hint)
                    for seconds in entry.stages.values():
                        checked("stages", seconds, float)
                except (ValueError, TypeError, RecursionError) as error:
                    raise InputError(path, f"the entry is damaged: {error}", number) from None
                yield entry
