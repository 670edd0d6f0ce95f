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
from polypath_specs import InputError, read_rows

RIGHT, WRONG = 10, -150

_UNANSWERED = ("unknown", "time", "error", "no_result", "run_instance", "prepare_instance")


class Key(NamedTuple):
    category: str
    onnx: str
    vnnlib: str
    repeat: int


class Answer(NamedTuple):
    verdict: str
    seconds: float


@dataclass
class Tool:
    name: str
    answers: dict[Key, Answer] = field(default_factory=dict)
    stages: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # if it is ours


def _relative(path: str, category: str) -> str:
    """The competition's harness puts the benchmark's folder in front."""
    parts = posixpath.normpath(path.replace("\\", "/")).removesuffix(".gz").split("/")
    if category in parts[:-1]:
        parts = parts[parts.index(category) + 1 :]
    elif "benchmarks" in parts[:-2]:
        parts = parts[parts.index("benchmarks") + 2 :]
    return "/".join(parts[parts[0] in VERSIONS :])


class _Keys:
    """Numbers the repeats of an instance within one run."""

    def __init__(self, source: Path) -> None:
        self.source, self.seen = source, Counter[tuple[str, str, str]]()

    def __call__(self, category: str, onnx: str, vnnlib: str, line: int | None = None) -> Key:
        models = " ".join(_relative(p, category) for _, p in listed_models(onnx, self.source, line))
        self.seen[names := (category, models, _relative(vnnlib, category))] += 1
        return Key(*names, self.seen[names] - 1)


def _runs_in(path: Path) -> list[Path]:
    """A folder is a run, or else holds one in each of some of its folders."""
    if not path.is_dir() or (path / "results.csv").exists():
        return [path]
    if found := sorted(file.parent for file in path.glob("*/results.csv")):
        return found
    raise InputError(path, "there is no results.csv in it, or in a folder right below it")


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest that tell the runs apart."""
    whole = [p.resolve().parent if p.name == "results.csv" else p.resolve() for p in paths]
    for depth in range(1, max(len(path.parts) for path in whole) + 1):
        names = ["/".join(path.parts[-depth:]).removesuffix(".csv") for path in whole]
        if len(set(names)) == len(names):
            return names
    raise InputError(paths[-1], "a run is given twice")


def _read_table(path: Path) -> Iterator[tuple[Key, Answer]]:
    keys, is_empty = _Keys(path), True
    for line, cells in read_rows(path):
        if is_empty and cells[0].lower() in ("category", "benchmark"):
            continue
        word = cells[4].lower() if len(cells) > 5 else ""
        if word not in VERDICTS and not word.startswith(_UNANSWERED):
            columns = "category,onnx,vnnlib,prepare_seconds,result,run_seconds"
            raise InputError(path, f"expected {columns}, with a result such as unsat", line)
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


class Comparison:
    """An instance's true verdict is, in this order: `sat` if polypath has replayed a witness, the
    expected one, or the one that all answers agree on. A conflict beyond that scores for nobody.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        instances: Sequence[Instance] = (),
        timeout: float | None = None,
    ) -> None:
        runs = [run for path in paths for run in _runs_in(path)]
        keys = _Keys(Path("instances.csv"))
        listed = {keys(i.category, i.onnx, i.vnnlib): i for i in instances}
        self.expected = {key: own.expected for key, own in listed.items() if own.expected}
        self.replayed: set[Key] = set()
        self.tools = [self._read(*pair) for pair in zip(_names(runs), runs, strict=True)]
        self.instances = list(dict.fromkeys(key for tool in self.tools for key in tool.answers))
        self.truth: dict[Key, str] = {}
        self.conflicts: list[Key] = []
        for key in self.instances:
            given = {tool.answers[key].verdict for tool in self.tools if key in tool.answers}
            given &= {"sat", "unsat"}
            known = "sat" if key in self.replayed else self.expected.get(key)
            if len(given | {self.expected.get(key)} - {None}) > 1:
                self.conflicts.append(key)
            if truth := known or (given.pop() if len(given) == 1 else None):
                self.truth[key] = truth
            limit = timeout or (listed[key].timeout if key in listed else math.inf)
            for tool in self.tools:
                if key in tool.answers and tool.answers[key].seconds > limit:
                    tool.answers[key] = Answer("timeout", limit)

    def _read(self, name: str, path: Path) -> Tool:
        if not (path / journal.NAME).exists():
            return Tool(name, dict(_read_table(path / "results.csv" if path.is_dir() else path)))
        tool, keys = Tool(name), _Keys(path)
        for entry in sorted(journal.read_entries(path / journal.NAME), key=lambda e: e.repeat):
            key = keys(entry.category, entry.onnx, entry.vnnlib)
            tool.answers[key] = Answer(entry.verdict, entry.seconds)
            if entry.verdict == "sat":
                self.replayed.add(key)
            if entry.expected:
                self.expected.setdefault(key, entry.expected)
            rest = max(0.0, entry.seconds - sum(entry.stages.values()))
            for stage, seconds in {"reading and compiling": rest, **entry.stages}.items():
                tool.stages[stage] += seconds
        if not tool.answers:
            raise InputError(path, "it holds no result")
        return tool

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
        return [100 * max(own, 0) / max(*points, 1) for own in points]
