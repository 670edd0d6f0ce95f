"""What a benchmark run writes, in the competition's formats."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from polypath.bench.instances import Instance
from polypath.result import Result
from polypath_specs import InputError

_COLUMNS = ("instances", "sat", "unsat", "timeout", "unknown", "error", "right", "wrong")


def counterexample_text(result: Result) -> str:
    """The competition's result file for `sat`."""
    if result.query_version != "1.0":
        return f"sat\n{result.assignment()}\n"
    pairs = [
        f"({v.name}_{i} {number})" for v in result.witness for i, number in enumerate(v.numbers())
    ]
    return "sat\n(" + "\n ".join(pairs) + ")\n"


@dataclass(frozen=True)
class Run:
    number: int
    instance: Instance
    verdict: str  # sat, unsat, unknown, timeout or error
    seconds: float
    note: str = ""
    counterexample: str = ""

    @classmethod
    def of(cls, number: int, instance: Instance, result: Result) -> Self:
        if result.verdict == "timed-out" or result.seconds > instance.timeout:
            return cls(number, instance, "timeout", result.seconds)
        text = counterexample_text(result) if result.witness else ""
        note = result.reason if result.verdict == "unknown" else ""
        return cls(number, instance, result.verdict, result.seconds, note, text)

    @property
    def is_wrong(self) -> bool:
        return self.verdict in ("sat", "unsat") and self.instance.expected not in (
            None,
            self.verdict,
        )

    def complaint(self) -> str | None:
        names = f"{self.instance.category} {self.instance.onnx} {self.instance.vnnlib}"
        if self.is_wrong:
            return f"WRONG: {names}: {self.verdict}, but {self.instance.expected} is expected"
        if self.note and self.verdict != self.instance.expected:
            return f"{self.verdict}: {names}: {self.note}"
        return None


class Results:
    """Writes each run as it comes, and leaves results.csv in the order of the lists."""

    def __init__(self, folder: Path, instances: Sequence[Instance], overwrite: bool) -> None:
        self.folder, self.path = folder, folder / "results.csv"
        self.rows: dict[int, list[str]] = {}
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.seconds: dict[str, float] = defaultdict(float)
        self.names = _file_names(instances)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if self.path.exists() and not overwrite:
                raise InputError(
                    self.path, "it holds earlier results; choose another --out, or add --overwrite"
                )
            self.file = self.path.open("w", newline="", encoding="utf-8")
        except OSError as error:
            raise InputError(folder, error.strerror or str(error)) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()
        if list(self.rows) != sorted(self.rows):
            ordered = self.path.with_suffix(".sorting")
            with ordered.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, lineterminator="\n").writerows(
                    self.rows[n] for n in sorted(self.rows)
                )
            ordered.replace(self.path)

    def add(self, run: Run) -> None:
        instance, path = run.instance, self.folder / self.names[run.number]
        if run.counterexample:
            path.parent.mkdir(exist_ok=True)
            path.write_text(run.counterexample, "utf-8")
        else:
            path.unlink(missing_ok=True)  # of a run that is being overwritten
        row = [
            instance.category,
            instance.onnx,
            instance.vnnlib,
            "0.0",
            run.verdict,
            f"{run.seconds:.4f}",
        ]
        self.rows[run.number] = row
        csv.writer(self.file, lineterminator="\n").writerow(row)
        self.file.flush()
        counts = self.counts[instance.category]
        counts.update(["instances", run.verdict])
        counts.update(right=int(run.verdict == instance.expected), wrong=int(run.is_wrong))
        self.seconds[instance.category] += run.seconds

    @property
    def wrong(self) -> int:
        return sum(counts["wrong"] for counts in self.counts.values())

    def summary(self) -> str:
        rows = [(name, counts, self.seconds[name]) for name, counts in self.counts.items()]
        if len(rows) > 1:
            rows.append(("total", sum(self.counts.values(), Counter()), sum(self.seconds.values())))
        width = max(len("category"), *(len(name) for name, _, _ in rows))
        lines = [f"{'category':<{width}}" + "".join(f"  {c}" for c in _COLUMNS) + "  seconds"]
        for name, counts, seconds in rows:
            cells = "".join(f"  {counts[column]:>{len(column)}}" for column in _COLUMNS)
            lines.append(f"{name:<{width}}{cells}  {seconds:7.1f}")
        return "\n".join(lines)


def _file_names(instances: Sequence[Instance]) -> list[Path]:
    """CATEGORY/MODEL_QUERY.counterexample, with a number added where names would clash."""

    def stem(path: str) -> str:
        return Path(path.replace("\\", "/").removesuffix(".gz")).stem

    names, taken = [], set()
    for number, instance in enumerate(instances, 1):
        parts = [*(stem(path) for _, path in instance.models), stem(instance.vnnlib)]
        name = re.sub(r"[^\w.=+-]", "_", "_".join(parts), flags=re.ASCII)[:200]
        while (key := (instance.category.lower(), name.lower())) in taken:
            name += f"_{number}"
        taken.add(key)
        names.append(Path(instance.category, f"{name}.counterexample"))
    return names
