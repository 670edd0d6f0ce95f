"""Instance lists, and the verdicts expected of them."""

import ast
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from polypath_specs import InputError, read_rows

_VERDICTS = {"holds": "unsat", "violated": "sat"} | {
    word: word for word in ("sat", "unsat", "error")
}
_UNDECIDED = ("", "unknown", "timeout", "timed-out")


@dataclass(frozen=True)
class Instance:
    category: str
    folder: Path
    onnx: str  # as listed
    vnnlib: str
    models: tuple[tuple[str, str], ...]  # name and path; a lone model has no name
    timeout: float
    expected: str | None = None

    def locate(self, listed: str) -> Path:
        """Competitions ship files gzipped, and list them by their plain names."""
        path = self.folder / listed.replace("\\", "/")
        packed = Path(f"{path}.gz")
        return packed if not os.path.exists(path) and os.path.exists(packed) else path

    @property
    def networks(self) -> Path | dict[str, Path]:
        paths = {name: self.locate(path) for name, path in self.models}
        return paths.get("", paths)


def read_instances(paths: Sequence[Path], timeout: float | None = None) -> list[Instance]:
    """From each list, or from every instances.csv in or below each folder."""
    files: dict[Path, Path] = {}
    for path in paths:
        found = [path]
        if path.is_dir():
            own = path / "instances.csv"
            found = [own] if own.exists() else sorted(path.rglob("instances.csv"))
        if not found:
            raise InputError(path, "there is no instances.csv in or below this folder")
        files.update((file.resolve(), file) for file in found)
    return [instance for file in files.values() for instance in _read_list(file, timeout)]


def _read_list(path: Path, timeout: float | None) -> list[Instance]:
    folder = path.resolve().parent
    category = folder.parent.name if folder.name in ("1.0", "2.0") else folder.name
    expected, instances = _read_expected(path.with_name("expected.csv")), []
    for count, (line, cells) in enumerate(read_rows(path)):
        if len(cells) < 2 or not all(cells[:2]) or any(cells[3:]):
            raise InputError(path, "expected onnx,vnnlib,timeout, separated by commas", line)
        onnx, vnnlib, listed = (*cells, "")[:3]
        if count == 0 and "." not in onnx + vnnlib and not listed[:1].isdigit():
            continue  # a header
        try:
            seconds = float(listed) if listed or timeout is None else timeout
            if not seconds >= 0:
                raise ValueError
        except ValueError:
            raise InputError(
                path, f"expected a timeout in seconds, found {listed!r}", line
            ) from None
        limit = seconds if timeout is None else timeout
        models, verdict = _models(onnx, path, line), expected.get(_key(onnx, vnnlib))
        instances.append(Instance(category, path.parent, onnx, vnnlib, models, limit, verdict))
    if not instances:
        raise InputError(path, "it lists no instance")
    return instances


def _models(cell: str, path: Path, line: int) -> tuple[tuple[str, str], ...]:
    if not cell.startswith(("[(", "[ (", "[[")):
        return (("", cell),)
    try:
        pairs = tuple((name, file) for name, file in ast.literal_eval(cell))
        if all(isinstance(part, str) and part for pair in pairs for part in pair):
            return pairs
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    raise InputError(path, "expected models as [('name', 'path'), ...]", line)


def _key(*cells: str) -> tuple[str, ...]:
    return tuple(os.path.normpath(cell.replace("\\", "/")).removesuffix(".gz") for cell in cells)


def _read_expected(path: Path) -> dict[tuple[str, ...], str]:
    """The columns are onnx, vnnlib and verdict, unless a header puts them elsewhere."""
    verdicts, names, columns = {}, ("onnx", "vnnlib", "verdict"), [0, 1, 2]
    for line, cells in read_rows(path) if path.exists() else ():
        if set(names) <= set(lowered := [cell.lower() for cell in cells]):
            columns = [lowered.index(name) for name in names]
        elif len(cells) <= max(columns) or lowered[columns[2]] not in (*_VERDICTS, *_UNDECIDED):
            raise InputError(path, "expected onnx,vnnlib,verdict, with sat, unsat or error", line)
        elif verdict := _VERDICTS.get(lowered[columns[2]]):
            verdicts[_key(cells[columns[0]], cells[columns[1]])] = verdict
    return verdicts
