"""Runs of several tools, lined up instance by instance and scored as VNN-COMP does."""

import math
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from polypath.bench import journal
from polypath.bench.instances import VERDICTS, VERSIONS, Instance, listed_models
from polypath.bench.runs import reader
from polypath.model.nnet import NnetUnits
from polypath.report.table import printable
from polypath_specs import InputError, read_rows

RIGHT, WRONG = 10, -150

_RECORDS = ("results.csv", journal.NAME)
_UNANSWERED = ("unknown", "time", "error", "no_result", "run_instance", "prepare_instance")


class Key(NamedTuple):
    category: str
    onnx: str
    vnnlib: str
    repeat: int
    files: str = ""  # their digest, if they are not the ones that count as the instance's own


class Answer(NamedTuple):
    verdict: str
    seconds: float


@dataclass
class Tool:
    name: str
    answers: dict[Key, Answer] = field(default_factory=dict)
    # Only our own runs tell the rest.
    entries: dict[Key, journal.Entry] = field(default_factory=dict)
    stages: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    crashes: Counter[str] = field(default_factory=Counter)  # instances by cause
    nnet_units: NnetUnits | None = None


def _relative(path: str, category: str) -> str:
    """The competition's harness puts the benchmark's folder in front."""
    parts = posixpath.normpath(path.replace("\\", "/")).removesuffix(".gz").split("/")
    if category in parts[:-1]:
        parts = parts[parts.index(category) + 1 :]
    elif "benchmarks" in parts[:-2]:
        parts = parts[parts.index("benchmarks") + 2 :]
    return "/".join(parts[1:] if parts[0] in VERSIONS else parts)


class _Keys:
    """Numbers the repeats of an instance within one run."""

    def __init__(self, source: Path) -> None:
        self.source, self.seen = source, Counter[tuple[str, str, str]]()

    def __call__(self, category: str, onnx: str, vnnlib: str, line: int | None = None) -> Key:
        models = " ".join(_relative(p, category) for _, p in listed_models(onnx, self.source, line))
        names = printable(category), printable(models), printable(_relative(vnnlib, category))
        self.seen[names] += 1
        return Key(*names, self.seen[names] - 1)


def _runs_in(path: Path) -> list[Path]:
    """A folder is a run, or else holds one in each of some of its folders."""
    if path.name == "results.csv" and path.with_name(journal.NAME).exists():
        return [path.parent]  # the journal knows which files each answer is about
    if not path.is_dir() or any((path / name).exists() for name in _RECORDS):
        return [path]
    if found := {file.parent for name in _RECORDS for file in path.glob(f"*/{name}")}:
        return sorted(found)
    raise InputError(path, "there is no results.csv in it, or in a folder right below it")


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest that tell the runs apart."""
    whole = [p.resolve().parent if p.name == "results.csv" else p.resolve() for p in paths]
    for depth in range(1, max(len(path.parts) for path in whole) + 1):
        names = ["/".join(path.parts[-depth:]).removesuffix(".csv") for path in whole]
        if len(set(names)) == len(names):
            return list(map(printable, names))
    raise InputError(paths[-1], "a run is given twice")


def _read_table(path: Path) -> Iterator[tuple[Key, Answer]]:
    keys, is_empty = _Keys(path), True
    for line, cells in read_rows(path, keep_comments=True):
        if is_empty and cells[0].lower() in ("category", "benchmark"):
            continue
        word = cells[4].lower() if len(cells) > 5 else ""
        if word not in VERDICTS and not word.startswith(_UNANSWERED):
            if cells[0].startswith("#"):  # a comment, whereas a family's name may start so too
                continue
            if len(cells) > 5:
                raise InputError(path, f"expected a result such as unsat, found {cells[4]!r}", line)
            columns = "category,onnx,vnnlib,prepare_seconds,result,run_seconds"
            raise InputError(path, f"expected {columns}, separated by commas", line)
        try:
            seconds = float(cells[5]) if cells[5] or word in VERDICTS else 0.0
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds < math.inf:
            raise InputError(path, f"expected seconds, found {cells[5]!r}", line)
        is_empty = False
        yield keys(cells[0], cells[1], cells[2], line), Answer(VERDICTS.get(word, word), seconds)
    if is_empty:
        raise InputError(path, "it holds no result")


def _read_run(name: str, path: Path) -> Tool:
    if not (path / journal.NAME).exists():
        return Tool(name, dict(_read_table(path / "results.csv" if path.is_dir() else path)))
    tool, keys = Tool(name), _Keys(path)
    tool.nnet_units = journal.read_settings(path / journal.NAME).get("--nnet-units")
    for entry in sorted(journal.read_entries(path / journal.NAME), key=lambda e: e.repeat):
        key = keys(entry.category, entry.onnx, entry.vnnlib)
        tool.answers[key], tool.entries[key] = Answer(entry.verdict, entry.seconds), entry
        if entry.has_crash:
            tool.crashes[entry.note] += 1
        rest = max(0.0, entry.seconds - sum(entry.stages.values()))
        for stage, seconds in {"reading and compiling": rest, **entry.stages}.items():
            tool.stages[stage] += seconds
    if not tool.answers:
        raise InputError(path, "it holds no result")
    return tool


def _by_key(lists: Sequence[Sequence[Instance]]) -> dict[Key, list[Instance]]:
    """Each instance, in every version of VNN-LIB that it is listed in."""
    listed = defaultdict[Key, list[Instance]](list)
    for instances in lists:
        keys = _Keys(Path("instances.csv"))
        for instance in instances:
            versions = listed[keys(instance.category, instance.onnx, instance.vnnlib)]
            if instance not in versions:
                versions.append(instance)
    return dict(listed)


def _set_apart(tools: Sequence[Tool], listed: dict[Key, list[Instance]]) -> None:
    """An answer about other files than the listed ones is moved to a key of its own.

    Where those are not at hand, all answers move unless they are about the same files.
    """
    units = {tool.nnet_units for tool in tools} - {None}
    if len(units) > 1:
        raise InputError("the runs", "they had different --nnet-units, and so different problems")
    read = reader(units.pop() if units else None)
    for key in dict.fromkeys(key for tool in tools for key in tool.entries):
        ours = [tool for tool in tools if key in tool.entries and tool.entries[key].digest]
        seen = {tool.entries[key].digest for tool in ours}
        listed_digests = {
            getattr(read(instance), "digest", "") for instance in listed.get(key, ())
        } - {""}
        if not listed_digests and len(seen) == 1:
            continue
        for tool in ours:
            if (digest := tool.entries[key].digest) not in listed_digests:
                moved = key._replace(files=digest)
                tool.answers[moved] = tool.answers.pop(key)
                tool.entries[moved] = tool.entries.pop(key)


class Comparison:
    """An instance's true verdict is, in this order: `sat` if polypath has replayed a witness, the
    expected one, or the one that all answers agree on. A conflict beyond that scores for nobody.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        lists: Sequence[Sequence[Instance]] = (),
        timeout: float | None = None,
    ) -> None:
        """`lists` has the benchmarks' instances once for each version of VNN-LIB."""
        runs = [run for path in paths for run in _runs_in(path)]
        self.tools = [_read_run(*pair) for pair in zip(_names(runs), runs, strict=True)]
        listed = _by_key(lists)
        if listed and all(listed.keys().isdisjoint(tool.answers) for tool in self.tools):
            example = " ".join(next(iter(self.tools[0].answers))[:3])
            raise InputError("--benchmarks", f"none of the runs' instances is listed, as {example}")
        _set_apart(self.tools, listed)
        self.instances = list(dict.fromkeys(key for tool in self.tools for key in tool.answers))
        self.replayed: set[Key] = set()
        self.truth: dict[Key, str] = {}
        self.conflicts: list[Key] = []
        for key in self.instances:
            self._judge(key, listed[key][0].expected if key in listed else None)
            versions = listed.get(key._replace(files=""))
            limit = versions[0].timeout if versions else math.inf
            self._cut_off(key, limit if timeout is None else timeout)

    def _judge(self, key: Key, expected: str | None) -> None:
        entries = [tool.entries[key] for tool in self.tools if key in tool.entries]
        recorded = {entry.expected for entry in entries} - {None}
        if not expected and len(recorded) == 1:  # with two, expected.csv changed between the runs
            expected = recorded.pop()
        given = {tool.answers[key].verdict for tool in self.tools if key in tool.answers}
        given &= {"sat", "unsat"}
        if len(given | {expected} - {None}) > 1:
            self.conflicts.append(key)
        if any(entry.verdict == "sat" for entry in entries):
            self.replayed.add(key)
            self.truth[key] = "sat"
        elif expected:
            self.truth[key] = expected
        elif len(given) == 1:
            self.truth[key] = given.pop()

    def _cut_off(self, key: Key, limit: float) -> None:
        for tool in self.tools:
            if key in tool.answers and tool.answers[key].seconds > limit:
                tool.answers[key] = Answer("timeout", limit)

    def points(self, tool: Tool, key: Key) -> int:
        verdict = tool.answers[key].verdict if key in tool.answers else None
        if verdict not in ("sat", "unsat") or key not in self.truth:
            return 0
        return RIGHT if verdict == self.truth[key] else WRONG

    def solved(self, tool: Tool) -> dict[Key, float]:
        """The seconds of each right answer."""
        return {k: a.seconds for k, a in tool.answers.items() if self.points(tool, k) == RIGHT}

    @property
    def families(self) -> dict[str, list[Key]]:
        families = defaultdict(list)
        for key in self.instances:
            families[key.category].append(key)
        return dict(sorted(families.items()))

    def scores(self, keys: Sequence[Key]) -> list[float]:
        """For one family: the best tool gets 100, and none less than 0."""
        points = [sum(self.points(tool, key) for key in keys) for tool in self.tools]
        return [100 * max(earned, 0) / max(*points, 1) for earned in points]
