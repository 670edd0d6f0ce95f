"""The folder that a benchmark run fills: its journal, results.csv and counterexamples."""

import contextlib
import csv
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from polypath.bench import journal
from polypath.bench.earlier import Earlier
from polypath.bench.instances import Instance
from polypath.bench.journal import Entry
from polypath.bench.runs import Run
from polypath.report.table import Table
from polypath_specs import InputError
from polypath_specs.files import blaming, replacing

_COLUMNS = ("instances", "sat", "unsat", "timeout", "unknown", "error", "right", "wrong")
# results.csv stays UTF-8 even if a folder's name is not.
_TEXT: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
_STEM_BYTES = 225  # a file's name may have 255, with a number and the suffix


@dataclass(frozen=True)
class Summary:
    table: Table
    wrong: list[Entry]
    crashed: list[Entry]
    checked: int  # how many instances got as far as a result, or to the error expected of them


def _is_checked(entry: Entry) -> bool:
    return not entry.is_failure or entry.verdict == entry.expected


def _row(entry: Entry) -> list[str]:
    return [entry.category, entry.onnx, entry.vnnlib, "0.0", entry.verdict, f"{entry.seconds:.4f}"]


def _stem(path: str) -> str:
    return Path(path.replace("\\", "/").removesuffix(".gz")).stem


class Results:
    """The journal is the record, and the other files follow from it.

    The folder stays as it was until the first result has shown that the run works at all.
    """

    def __init__(self, folder: Path, instances: Sequence[Instance], earlier: Earlier) -> None:
        self.folder, self.instances, self.earlier = folder, instances, earlier
        self.journal = folder / journal.NAME
        self.numbers = {instance.key: number for number, instance in enumerate(instances)}
        self.names = {entry.counterexample.lower() for entry in earlier.kept}
        self.held_back: list[Entry] = []  # failures from before that first result
        self.is_begun = False
        self.files = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with blaming(self.folder):
            self.files.close()
            if self.is_begun:
                self._write_table()

    def _begin(self) -> None:
        """Drop what the user has asked to replace, and open the files for more."""
        with replacing(self.journal, "wb") as file:
            file.write(journal.header(self.earlier.settings))
            file.writelines(entry.line() for entry in (*self.earlier.kept, *self.held_back))
        self.is_begun, home = True, self.folder.resolve()
        for path in (self.folder / entry.counterexample for entry in self.earlier.dropped):
            if path.suffix == ".counterexample" and home in path.resolve().parents:
                path.unlink(missing_ok=True)
        self._write_table()
        # Unlike a raw file, a buffered one writes all that it is given, or else raises.
        self.log = self.files.enter_context(self.journal.open("ab"))
        table = self.files.enter_context((self.folder / "results.csv").open("a", 1, **_TEXT))
        self.table = csv.writer(table, lineterminator="\n")

    def _write_table(self) -> None:
        """In the order of the lists, after the results of any others."""
        rows = [(self.numbers.get(e.key, -1), _row(e)) for e in journal.read_entries(self.journal)]
        rows.sort(key=lambda pair: pair[0])
        with replacing(self.folder / "results.csv", "w", **_TEXT) as file:
            csv.writer(file, lineterminator="\n").writerows(row for _, row in rows)

    def _new_name(self, number: int) -> str:
        """Where the competition's scorer looks, with a number added where names would clash.

        That is CATEGORY/MODEL_QUERY.counterexample, and networks that have names go by those.
        """
        instance = self.instances[number]
        parts = [name or _stem(path) for name, path in instance.models]
        stem = re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", "_".join([*parts, _stem(instance.vnnlib)]))
        stem = os.fsencode(stem)[:_STEM_BYTES].decode(errors="ignore")
        while (name := f"{instance.category or '.'}/{stem}.counterexample").lower() in self.names:
            stem += f"_{number + 1}"
        self.names.add(name.lower())
        return name

    def add(self, number: int, run: Run) -> Entry:
        instance = self.instances[number]
        name = self._new_name(number) if run.counterexample else ""
        known = (*instance.key, instance.timeout, instance.expected, run.digest, run.verdict)
        entry = Entry(*known, round(run.seconds, 5), run.note, run.stages, name)
        if not self.is_begun and not _is_checked(entry) and self.earlier.has_losses:
            self.held_back.append(entry)
            return entry
        with blaming(self.folder):
            if not self.is_begun:
                self._begin()
            if name:
                (self.folder / name).parent.mkdir(exist_ok=True)
                (self.folder / name).write_text(run.counterexample, "utf-8")
            self.log.write(entry.line())
            self.log.flush()
            self.table.writerow(_row(entry))
        return entry

    def finish(self, chosen: Collection[int]) -> Summary:
        """Of these instances, with the results from before."""
        if not self.is_begun:
            if self.held_back:
                cause = "every instance that was run failed, so its earlier results are kept"
                raise InputError(self.folder, cause)
            with blaming(self.folder):
                self._begin()
        wrong, crashed, checked = [], [], 0
        counts: dict[str, Any] = defaultdict(Counter)
        for entry in journal.read_entries(self.journal):
            if self.numbers.get(entry.key, -1) in chosen:
                tally = counts[entry.category]
                tally.update(["instances", entry.verdict], s=entry.seconds)
                tally.update(right=entry.verdict == entry.expected, wrong=entry.is_wrong)
                checked += _is_checked(entry)
                if entry.is_wrong:
                    wrong.append(entry)
                if entry.has_crash:
                    crashed.append(entry)
        rows = sorted(counts.items())
        if len(rows) > 1:
            rows.append(("total", sum(counts.values(), Counter())))
        cells = [
            [name, *(int(tally[c]) for c in _COLUMNS), f"{tally['s']:.1f}"] for name, tally in rows
        ]
        return Summary(
            Table("", ["category", *_COLUMNS, "seconds"], cells), wrong, crashed, checked
        )
