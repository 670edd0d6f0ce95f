"""What `bench` costs for each instance: python vnnlib_benchmarks/overhead.py [INSTANCES]"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUITE = Path(__file__).resolve().parent / "suite"


def measure(folder: Path, count: int) -> None:
    """Each instance has a query of its own, and half of them have a counterexample."""
    folder.mkdir()
    text = (SUITE / "vnnlib/pendulum_near_sat.vnnlib").read_text().rpartition("(assert")[0]
    with (folder / "instances.csv").open("w") as file:
        for k in range(count):
            (folder / f"{k}.vnnlib").write_text(f"{text}(assert (>= Y_0 {(-1) ** k * (1000 + k)}))")
            file.write(f"{SUITE / 'onnx/pendulum.onnx'},{k}.vnnlib,30\n")
    start = time.perf_counter()
    command = [sys.executable, "-m", "polypath", "bench", folder, "--out", folder, "--jobs", "1"]
    usage = os.wait4(subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL).pid, 0)[2]
    wall = time.perf_counter() - start
    with (folder / "results.csv").open() as file:
        solving = [float(row[5]) for row in csv.reader(file) if row[4] in ("sat", "unsat")]
    each = f"{1000 * wall / count:11.2f}{1000 * (wall - sum(solving)) / count:16.2f}"
    print(f"{count:9,}{len(solving):9,}{each}{usage.ru_maxrss >> 10:9}")


if __name__ == "__main__":
    most = int([*sys.argv, "10000"][1])
    print("instances   solved    ms each  of it overhead  peak MB")
    with tempfile.TemporaryDirectory() as scratch:
        for count in (most // 10, most):
            measure(Path(scratch, str(count)), count)
