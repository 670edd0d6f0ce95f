"""The folder that a benchmark run fills: its journal, results.csv and counterexamples."""

import contextlib
import csv
import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from polypath.bench import journal
from polypath.bench.instances import Instance
from polypath.bench.journal import Entry
from polypath.bench.runs import Run, Settings, reader
from polypath.report.table import Table
from polypath.version import __version__
from polypath_specs import InputError
from polypath_specs.files import blaming, replacing

_COLUMNS = ("instances", "sat", "unsat", "timeout", "unknown", "error", "right", "wrong")
_AFRESH = "choose another --out, or add --overwrite"


def _described(settings: Settings) -> dict[str, Any]:
    """All that results depend on. The chain counts by what it does, and not by its name."""
    steps = re.sub(r" at 0x\w+", "", repr(settings.steps)).encode()
    names = ("arithmetic", "jobs", "cores", "device")
    return {f"--{name}": getattr(settings, name) for name in names} | {
        "--chain": hashlib.sha256(steps).hexdigest()[:16],
        "--cluster": bool(settings.cluster),
        "polypath version": __version__,
    }


def _change(entry: Entry, instance: Instance, read: Callable[[Instance], object]) -> str:
    if getattr(read(instance), "digest", "") != entry.digest:
        return "a file"
    return "the timeout" if instance.timeout != entry.timeout else ""


def _row(entry: Entry) -> list[str]:
    return [entry.category, entry.onnx, entry.vnnlib, "0.0", entry.verdict, f"{entry.seconds:.4f}"]


class Results:
    """The journal is the record, and the other files follow from it."""

    def __init__(
        self,
        folder: Path,
        instances: Sequence[Instance],
        settings: Settings,
        redo: Literal["nothing", "changed", "all"] = "nothing",
    ) -> None:
        self.folder, self.instances, self.journal = folder, instances, folder / journal.NAME
        self.numbers = {instance.key: number for number, instance in enumerate(instances)}
        self.done: set[int] = set()
        self.names: set[str] = set()  # of counterexamples, in lower case
        self.files = contextlib.ExitStack()
        with blaming(folder), self.files:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock()
            self._take_up(_described(settings), redo)
            self._write_table()
            self.log = self.files.enter_context(self.journal.open("ab", buffering=0))
            table = (folder / "results.csv").open("a", 1, "utf-8", newline="")
            self.table = csv.writer(self.files.enter_context(table), lineterminator="\n")
            self.files = self.files.pop_all()

    def _lock(self) -> None:
        if hasattr(os, "lockf"):
            file = self.files.enter_context((self.folder / ".lock").open("w"))
            try:
                os.lockf(file.fileno(), os.F_TLOCK, 0)
            except (BlockingIOError, PermissionError):
                raise InputError(self.folder, "another run is writing here") from None
            except OSError:
                pass  # some network file systems have no locks

    def _take_up(self, settings: dict[str, Any], redo: str) -> None:
        """Keep the earlier results that still stand. Nothing else is dropped unasked."""
        kept, dropped, read = [journal.header(settings)], [], reader()
        for entry in self._earlier(settings, redo):
            number = self.numbers.get(entry.key)
            change = (
                ""
                if number is None or redo == "all"
                else _change(entry, self.instances[number], read)
            )
            if change and redo == "nothing" and entry.verdict != "error":
                cause = f"{change} has changed for {entry.category} {entry.onnx} {entry.vnnlib}"
                fix = f"add --refresh to run what has changed again, {_AFRESH}"
                raise InputError(self.folder, f"{cause}; {fix}")
            if change or redo == "all":
                dropped.append(self.folder / entry.counterexample)
                continue
            if number is not None:
                self.done.add(number)
                entry = replace(entry, expected=self.instances[number].expected)
            kept.append(entry.line())
            self.names.add(entry.counterexample.lower())
        with replacing(self.journal, "wb") as file:
            file.writelines(kept)
        home = self.folder.resolve()
        for path in dropped:
            if path.suffix == ".counterexample" and home in path.resolve().parents:
                path.unlink(missing_ok=True)

    def _earlier(self, settings: dict[str, Any], redo: str) -> Iterator[Entry]:
        if redo == "all":
            with contextlib.suppress(InputError):  # even a damaged journal may be replaced
                yield from journal.read_entries(self.journal)
        elif self.journal.exists():
            old = journal.read_settings(self.journal)
            other = [name for name in settings if old.get(name) != settings[name]]
            for entry in journal.read_entries(self.journal):
                if other:
                    raise InputError(self.folder, f"its results had another {other[0]}; {_AFRESH}")
                yield entry
        elif (self.folder / "results.csv").exists():
            raise InputError(self.folder / "results.csv", f"it is of an unknown run; {_AFRESH}")

    def _write_table(self) -> None:
        """In the order of the lists, after the results of any others."""
        rows = [(self.numbers.get(e.key, -1), _row(e)) for e in journal.read_entries(self.journal)]
        rows.sort(key=lambda pair: pair[0])
        with replacing(self.folder / "results.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(row for _, row in rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with blaming(self.folder), self.files:
            self._write_table()

    def _new_name(self, number: int) -> str:
        """CATEGORY/MODEL_QUERY.counterexample, with a number added where names would clash."""
        instance = self.instances[number]
        paths = [*(path for _, path in instance.models), instance.vnnlib]
        stems = [Path(path.replace("\\", "/").removesuffix(".gz")).stem for path in paths]
        stem = re.sub(r"[^\w.=+-]", "_", "_".join(stems), flags=re.ASCII)[:200]
        while (name := f"{instance.category or '.'}/{stem}.counterexample").lower() in self.names:
            stem += f"_{number + 1}"
        self.names.add(name.lower())
        return name

    def add(self, number: int, run: Run) -> Entry:
        instance = self.instances[number]
        name = self._new_name(number) if run.counterexample else ""
        known = (*instance.key, instance.timeout, instance.expected, run.digest, run.verdict)
        entry = Entry(*known, round(run.seconds, 5), run.note, run.stages, name)
        with blaming(self.folder):
            if name:
                (self.folder / name).parent.mkdir(exist_ok=True)
                (self.folder / name).write_text(run.counterexample, "utf-8")
            self.log.write(entry.line())
            self.table.writerow(_row(entry))
        return entry

    def summary(self, chosen: Iterable[int]) -> tuple[Table, list[Entry]]:
        """Of these instances, with the wrong verdicts among them."""
        chosen, wrong = set(chosen), []
        counts: dict[str, Any] = defaultdict(Counter)
        for entry in journal.read_entries(self.journal):
            if self.numbers.get(entry.key) in chosen:
                own = counts[entry.category]
                own.update(["instances", entry.verdict], s=entry.seconds)
                own.update(right=entry.verdict == entry.expected, wrong=entry.is_wrong)
                wrong += [entry] * entry.is_wrong
        rows = sorted(counts.items())
        if len(rows) > 1:
            rows.append(("total", sum(counts.values(), Counter())))
        cells = [[name, *(int(own[c]) for c in _COLUMNS), f"{own['s']:.1f}"] for name, own in rows]
        return Table("", ["category", *_COLUMNS, "seconds"], cells), wrong
