"""Time polypath beside other solvers that have VNN-LIB's standard command line.

python vnnlib_benchmarks/side_by_side.py FOLDER_OR_CSV... --solver 'EXECUTABLE [OPTIONS]'

Each run is a whole process, and only one runs at a time. An instance that is not solved in time
counts as the whole limit.
"""

import argparse
import contextlib
import csv
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from polypath.bench import Instance, read_instances
from polypath_specs import InputError, read_bytes


def _unpacked(path: Path, folder: str) -> str:
    """Not every solver reads gzip, so none is timed on it."""
    if path.suffix != ".gz":
        return str(path)
    target = Path(tempfile.mkdtemp(dir=folder), path.stem)
    target.write_bytes(read_bytes(path))
    return str(target)


def _arguments(instance: Instance, folder: str) -> list[str]:
    arguments = ["verify", _unpacked(instance.locate(instance.vnnlib), folder)]
    for name, path in instance.models:
        arguments += ["--network", f"{name or 'N'}={_unpacked(instance.locate(path), folder)}"]
    return [*arguments, "--timeout", str(round(instance.timeout))]


def run(solver: list[str], arguments: list[str], limit: float) -> tuple[str, float]:
    """The verdict, and the seconds that it is charged."""
    start, output = time.perf_counter(), ""
    command = [solver[0], *arguments, *solver[1:]]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=limit)[0]
            seconds = time.perf_counter() - start
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    verdict = output.partition("\n")[0].strip()
    return (verdict, seconds) if verdict in ("sat", "unsat") else ("unsolved", limit)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("lists", type=Path, nargs="+")
    parser.add_argument("--solver", action="append", default=[])
    parser.add_argument("--timeout", type=float, default=30)
    options = parser.parse_args()
    solvers = [[str(Path(sys.executable).with_name("polypath"))], *map(shlex.split, options.solver)]
    totals: dict[str, list[list[tuple[str, float, bool]]]] = defaultdict(list)
    log = csv.writer(sys.stderr)
    for instance in read_instances(options.lists, options.timeout):
        with tempfile.TemporaryDirectory() as folder:
            arguments = _arguments(instance, folder)
            runs = [run(solver, arguments, instance.timeout) for solver in solvers]
        log.writerow(
            [instance.category, instance.onnx, instance.vnnlib, *(f"{v} {s:.2f}" for v, s in runs)]
        )
        row = [(v, s, v != "unsolved" and instance.expected not in (None, v)) for v, s in runs]
        totals[instance.category].append(row)
    totals["total"] = [row for rows in totals.values() for row in rows]
    print(f"{'category':<18}{'solver':<14}   solved  wrong  seconds  ratio")
    for category, rows in totals.items():
        for solver, column in zip(solvers, zip(*rows, strict=True), strict=True):
            verdicts, seconds, wrong = zip(*column, strict=True)
            solved = len(rows) - verdicts.count("unsolved")
            ratio = sum(seconds) / sum(r[0][1] for r in rows)
            print(
                f"{category:<18}{Path(solver[0]).name:<14}{solved:>5}/{len(rows):<4}{sum(wrong):>6}{sum(seconds):>9.1f}{ratio:>7.1f}"
            )


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
