"""Instance lists, and the verdicts expected of them."""

import ast
import fnmatch
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from polypath_specs import InputError, read_rows

VERSIONS = ("1.0", "2.0")
VERDICTS = {"holds": "unsat", "violated": "sat", "sat": "sat", "unsat": "unsat"}
_EXPECTED = VERDICTS | {"error": "error"}
_UNDECIDED = ("", "unknown", "timeout", "timed-out")
_SWALLOWED_ROW = re.compile(r"[\r\n][^,\r\n]*,[^\r\n]*\.vnnlib")  # within a quoted cell

_Files = tuple[str, ...]  # the paths of an instance's models and query


@dataclass(frozen=True, slots=True)
class Instance:
    category: str
    folder: Path
    onnx: str  # as listed
    vnnlib: str
    models: tuple[tuple[str, str], ...]  # name and path; a lone model has no name
    timeout: float
    expected: str | None = None
    repeat: int = 0  # how often the same category and files were listed before

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.category, self.onnx, self.vnnlib, self.repeat

    def locate(self, listed: str) -> Path:
        return _locate(self.folder, listed)

    @property
    def networks(self) -> Path | dict[str, Path]:
        paths = {name: self.locate(path) for name, path in self.models}
        return paths.get("", paths)


def _locate(folder: Path, listed: str) -> Path:
    """Competitions ship files gzipped, and list them by their plain names."""
    path = folder / listed.replace("\\", "/")
    packed = Path(f"{path}.gz")
    return packed if not os.path.exists(path) and os.path.exists(packed) else path


def read_instances(
    paths: Sequence[Path],
    timeout: float | None = None,
    version: str = "1.0",
    warn: Callable[[InputError], None] | None = None,
) -> list[Instance]:
    """From each list, or from those in or below each folder. `version` is the preferred one.

    `warn` hears of an expected.csv that checks less than it seems to.
    """
    files = {file.resolve(): file for path in paths for file in _lists_in(path, version)}
    by_folder = defaultdict[Path, list[Instance]](list)  # lists side by side share an expected.csv
    for file in files.values():
        by_folder[file.parent] += _read_list(file, timeout)
    instances, seen = [], Counter[tuple[str, str, str, int]]()
    for folder, listed in by_folder.items():
        for instance in _with_expected(listed, folder / "expected.csv", warn):
            instances.append(replace(instance, repeat=seen[instance.key]))
            seen[instance.key] += 1
    return instances


def _lists_in(path: Path, version: str) -> list[Path]:
    def lists_of(folder: Path) -> list[Path]:
        for pattern in ("instances.csv", "instances.csv.gz", "*_instances.csv"):
            if found := sorted(folder.glob(pattern)):
                return found
        return []

    if not path.is_dir():
        return [path]
    if found := lists_of(path):
        return found
    for folder in sorted({file.parent for file in path.rglob("*instances.csv*")}):
        is_other_version = folder.name in VERSIONS and folder.name != version
        if not (is_other_version and lists_of(folder.with_name(version))):
            found += lists_of(folder)
    if not found:
        raise InputError(path, "there is no instances.csv in or below this folder")
    return found


def choose(
    instances: Sequence[Instance], families: Sequence[str], patterns: Sequence[str]
) -> list[int]:
    """The numbers of those in any of the families, with any of the patterns in a file's path."""
    names = sorted({instance.category for instance in instances})
    wanted = set() if families else set(names)
    for family in (part.strip() for given in families for part in given.split(",")):
        found = fnmatch.filter(names, family)
        wanted.update(found)
        if not found:
            raise InputError("--family", f"none is called {family!r}; there are {', '.join(names)}")

    def matches(path: str) -> bool:
        return not patterns or any(
            p in path or fnmatch.fnmatchcase(path, f"*{p}*") for p in patterns
        )

    pairs = enumerate(instances)
    chosen = [
        n for n, i in pairs if i.category in wanted and (matches(i.onnx) or matches(i.vnnlib))
    ]
    if not chosen:
        raise InputError("--match", f"no instance's files match {' or '.join(patterns)}")
    return chosen


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """A row that starts with `#` is a comment, unless there is a file of that very name."""
    for line, cells in read_rows(path, keep_comments=True):
        if any(map(_SWALLOWED_ROW.search, cells)):
            raise InputError(path, "a quotation mark above is not closed on its line", line)
        if not cells[0].startswith("#") or os.path.isfile(_locate(path.parent, cells[0])):
            yield line, cells


def _read_list(path: Path, timeout: float | None) -> list[Instance]:
    folder, home = path.resolve().parent, path.parent
    category = folder.parent.name if folder.name in VERSIONS else folder.name
    instances = []
    for count, (line, cells) in enumerate(_rows(path)):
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
        models = listed_models(onnx, path, line)
        instances.append(Instance(category, home, onnx, vnnlib, models, limit))
    if not instances:
        raise InputError(path, "it lists no instance")
    return instances


def listed_models(cell: str, path: object, line: int | None = None) -> tuple[tuple[str, str], ...]:
    if not cell.startswith(("[(", "[ (", "[[")):
        return (("", cell),)
    try:
        pairs = tuple((name, file) for name, file in ast.literal_eval(cell))
        if all(isinstance(part, str) and part for pair in pairs for part in pair):
            return pairs
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    raise InputError(path, "expected models as [('name', 'path'), ...]", line)


def _files(models: Sequence[tuple[str, str]], vnnlib: str) -> _Files:
    """The same however the paths are spelt."""
    paths = [*(path for _, path in sorted(models)), vnnlib]
    return tuple(os.path.normpath(path.replace("\\", "/")).removesuffix(".gz") for path in paths)


def _with_expected(
    instances: list[Instance], path: Path, warn: Callable[[InputError], None] | None
) -> list[Instance]:
    if not path.exists():
        return instances
    verdicts, lines = _read_expected(path)
    listed = [_files(instance.models, instance.vnnlib) for instance in instances]
    if verdicts.keys().isdisjoint(listed):
        example = f"{instances[0].onnx},{instances[0].vnnlib}"
        raise InputError(path, f"no row names a listed instance, such as {example}")
    # Spare rows alone only mean that the list is a selection.
    if warn and (spare := verdicts.keys() - listed) and set(listed) - verdicts.keys():
        cause = f"this row names no listed instance; {len(spare):,} in all go unchecked"
        warn(InputError(path, cause, min(lines[files] for files in spare)))
    elif warn and not any(map(verdicts.get, listed)):
        warn(InputError(path, "it gives no listed instance a verdict, so none is checked"))
    pairs = zip(instances, listed, strict=True)
    return [replace(instance, expected=verdicts.get(files)) for instance, files in pairs]


def _read_expected(path: Path) -> tuple[dict[_Files, str | None], dict[_Files, int]]:
    """Each instance's verdict, or None if it is undecided, and its line.

    The columns are onnx, vnnlib and verdict, unless a header puts them elsewhere.
    """
    names, columns = ("onnx", "vnnlib", "verdict"), [0, 1, 2]
    verdicts: dict[_Files, str | None] = {}
    lines: dict[_Files, int] = {}
    for line, cells in _rows(path):
        lowered = [cell.lower() for cell in cells]
        if set(names) <= set(lowered):
            columns = [lowered.index(name) for name in names]
            continue
        if len(cells) <= max(columns):
            raise InputError(path, "expected onnx,vnnlib,verdict, separated by commas", line)
        if lowered[columns[2]] not in (*_EXPECTED, *_UNDECIDED):
            found = cells[columns[2]]
            raise InputError(path, f"expected sat, unsat, error or unknown, found {found!r}", line)
        files = _files(listed_models(cells[columns[0]], path, line), cells[columns[1]])
        verdict, earlier = _EXPECTED.get(lowered[columns[2]]), verdicts.get(files)
        if verdict and earlier and verdict != earlier:
            raise InputError(path, f"{verdict} here, but {earlier} in line {lines[files]}", line)
        if not earlier:
            verdicts[files], lines[files] = verdict, line
    return verdicts, lines
