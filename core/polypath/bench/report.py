"""The comparison of benchmark runs, for a terminal, a page or a spreadsheet."""

import csv
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from polypath.bench.comparison import WRONG, Comparison
from polypath.report.chart import Chart, Series
from polypath.report.page import Page
from polypath.report.table import Table, percent
from polypath_specs import InputError
from polypath_specs.files import FilePath, blaming

_LEAST = 1e-3  # seconds that a logarithmic axis shows
_FIRST_COLUMNS = ("category", "onnx", "vnnlib", "truth")  # of a spreadsheet
_SCORING = (
    "As in VNN-COMP, a right answer earns 10 points and a wrong one -150. Each family is scaled so"
    " that its best run gets 100, and the score is their sum. Other tools' counterexamples are not"
    " replayed, so a conflict that nothing settles scores for nobody."
)


def _standings(runs: Comparison) -> Table:
    totals = np.sum([runs.scores(keys) for keys in runs.families.values()], 0)
    rows = []
    for score, tool in sorted(zip(totals, runs.tools, strict=True), key=lambda pair: -pair[0]):
        solved = runs.solved(tool)
        wrong = [k for k in tool.answers if runs.points(tool, k) == WRONG]
        counts = [len(tool.answers), len(solved), len(wrong)]
        rows.append([tool.name, f"{score:.1f}", *counts, f"{sum(solved.values()):.1f}"])
    return Table(
        "Score", ["run", "score", "instances", "solved", "wrong", "seconds on solved"], rows
    )


def _families(runs: Comparison) -> Table:
    rows, solved = [], [runs.solved(tool) for tool in runs.tools]
    for name, keys in runs.families.items():
        pairs = zip(solved, runs.scores(keys), strict=True)
        cells = [
            f"{sum(key in answered for key in keys)} ({score:.0f})" for answered, score in pairs
        ]
        rows.append([name, len(keys), *cells])
    header = ["family", "instances", *(tool.name for tool in runs.tools)]
    return Table("Solved by family, with its score", header, rows)


def _conflicts(runs: Comparison) -> Table:
    rows = []
    for key in runs.conflicts:
        verdicts = {
            tool.name: tool.answers[key].verdict for tool in runs.tools if key in tool.answers
        }
        sides = [", ".join(n for n in verdicts if verdicts[n] == v) for v in ("sat", "unsat")]
        truth = f"{runs.truth[key]}, as expected" if key in runs.truth else "unsettled"
        rows.append([*key[:3], *sides, "sat, replayed" if key in runs.replayed else truth])
    header = ["family", "onnx", "vnnlib", "say sat", "say unsat", "truth"]
    return Table(f"Conflicts: {len(rows) or 'none'}", header if rows else [], rows)


def _changed(runs: Comparison) -> Iterator[Table]:
    rows = [
        [*key[:3], key.files[:8], ", ".join(t.name for t in runs.tools if key in t.answers)]
        for key in sorted(runs.instances)
        if key.files
    ]
    if rows:
        title = "Run on other files than are listed or than other runs had, and so judged apart"
        yield Table(title, ["family", "onnx", "vnnlib", "digest", "runs"], rows)


def _crashes(runs: Comparison) -> Iterator[Table]:
    rows = [[t.name, count, note] for t in runs.tools for note, count in t.crashes.most_common()]
    if rows:
        yield Table("Stages that crashed", ["run", "instances", "cause"], rows)


def _stages(runs: Comparison) -> Iterator[Table]:
    for tool in runs.tools:
        if total := sum(tool.stages.values()):
            order = sorted(tool.stages.items(), key=lambda pair: -pair[1])
            rows = [[name, f"{seconds:.2f}", percent(seconds / total)] for name, seconds in order]
            yield Table(f"Time by stage in {tool.name}", ["stage", "seconds", "share"], rows)


def _charts(runs: Comparison) -> Iterator[Chart]:
    solved = [{k: max(s, _LEAST) for k, s in runs.solved(tool).items()} for tool in runs.tools]
    if not (times := [seconds for by_key in solved for seconds in by_key.values()]):
        return
    curves = [
        Series(tool.name, sorted(by_key.values()), np.arange(len(by_key)) + 1, colour)
        for colour, (tool, by_key) in enumerate(zip(runs.tools, solved, strict=True))
    ]
    yield Chart("Instances solved within a time (cactus)", curves, "seconds", "solved", "x")
    first, ends = runs.tools[0], [min(times), 10 ** math.ceil(math.log10(1.5 * max(times)))]
    for colour, (tool, by_key) in enumerate(zip(runs.tools[1:], solved[1:], strict=True), 1):
        if keys := [key for key in first.answers if key in tool.answers]:
            x, y = ([side.get(key, ends[1]) for key in keys] for side in (solved[0], by_key))
            series = [Series("equally fast", ends, ends, 9, "--")]
            series.append(Series(f"an instance; unsolved at {ends[1]:g}", x, y, colour, "o"))
            yield Chart("Seconds for each instance", series, first.name, tool.name, "xy")


def parts(runs: Comparison) -> list[Table | Chart]:
    scores = [_standings(runs), _families(runs), *_changed(runs)]
    return [*scores, *_charts(runs), *_stages(runs), *_crashes(runs), _conflicts(runs)]


def write_page(path: FilePath, runs: Comparison) -> None:
    page = Page("Benchmark report")
    page.paragraph(_SCORING)
    for part in parts(runs):
        if isinstance(part, Table):
            page.table(part)
        else:
            page.chart(part)
    page.write(path)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def check_spreadsheet(path: Path) -> None:
    """Only an earlier report may be replaced, lest a run's results.csv be taken for the target."""
    with blaming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                if not file.read(64).startswith(",".join(_FIRST_COLUMNS).encode("utf-8-sig")):
                    raise InputError(path, "it exists, and is no earlier report; choose another")


def write_spreadsheet(path: FilePath, runs: Comparison) -> None:
    """A row for each instance."""
    names = [f"{tool.name} {column}" for tool in runs.tools for column in ("result", "seconds")]
    with blaming(path), open(path, "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, [*_FIRST_COLUMNS, *names]))
        for key in runs.instances:
            row: list[Any] = [*map(_as_text, key[:3]), runs.truth.get(key, "")]
            for tool in runs.tools:
                row += tool.answers.get(key, ("", ""))
            writer.writerow(row)
