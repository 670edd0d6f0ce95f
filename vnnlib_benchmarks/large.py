"""Time and memory of whole processes: python vnnlib_benchmarks/large.py FOLDER_OR_CSV... [OPTIONS]

It runs `polypath verify` on each instance, one at a time, and prints a row for each. Memory is the
peak of all its processes together (proportional set size). It needs Linux.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from polypath.bench import read_instances

_SAMPLE_SECONDS = 0.25


def _kilobytes(process: int) -> int:
    """Of a process and its descendants."""
    total = 0
    with contextlib.suppress(OSError, IndexError):  # it may end at any time
        for file in Path(f"/proc/{process}/task").glob("*/children"):
            total += sum(_kilobytes(int(child)) for child in file.read_text().split())
        total += int(Path(f"/proc/{process}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total


def measured(arguments: list[str]) -> tuple[float, float, str]:
    """The seconds and the GB that a command of polypath takes, and what it prints."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "polypath", *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        while process.returncode is None:
            peak = max(peak, _kilobytes(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SAMPLE_SECONDS)
        seconds = time.perf_counter() - start
        output.seek(0)
        return seconds, peak * 1024 / 1e9, output.read()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("lists", type=Path, nargs="+")
    parser.add_argument("--timeout", type=float, default=100)
    parser.add_argument("--chain", default="default")
    options = parser.parse_args()
    for instance in read_instances(options.lists, options.timeout):
        files = [str(instance.locate(instance.vnnlib)), "--network"]
        files.append(str(instance.locate(instance.models[0][1])))
        limits = ["--timeout", str(instance.timeout), "--chain", options.chain]
        seconds, memory, printed = measured(["verify", *files, *limits, "--json"])
        result = json.loads(printed)
        stages = [
            f"{stage['name']} {stage['seconds']:.1f} s, {stage['open_disjuncts']} open"
            + (f" ({stage['note']})" if stage["note"] else "")
            for stage in result["stages"]
        ]
        row = [instance.category, instance.vnnlib, result["verdict"], result["decided_by"] or "-"]
        print(*row, f"{seconds:.1f} s", f"{memory:.1f} GB", "; ".join(stages), sep=" | ")


if __name__ == "__main__":
    main()
