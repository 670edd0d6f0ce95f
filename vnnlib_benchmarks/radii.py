"""Compare certified radii with the tables of the multi-path paper (doi 10.13328/j.cnki.jos.006585).

python vnnlib_benchmarks/radii.py DATA

DATA holds the folders multipath/ (the paper's networks, points and radii), benchmarks/acasxu/ and
mnist/.
"""

import csv
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import polypath
from polypath_specs import parse_query, read_bytes

CHAINS = {"deeppoly": "deeppoly", "multipath": "multipath", "lp_all": "multipath,slopes"}


def radius(model: Path, point: np.ndarray, rows: list[str], chain: str, clip: bool) -> int:
    """In thousandths, by the paper's bisection. `rows` say when each rival output wins."""
    names = [f"X_{i}" for i in range(len(point))] + [f"Y_{j}" for j in range(len(rows) + 1)]
    fixed = (
        "".join(f"(declare-const {name} Real)" for name in names)
        + f"(assert (or {' '.join(rows)}))"
    )
    proved, failed = -1, 1001
    while failed - proved > 1:
        middle = (proved + failed) // 2
        box = point[:, None] + np.array([-middle, middle]) / 1000
        ends = enumerate(np.clip(box, 0, 1) if clip else box)
        text = "".join(f"(assert (>= X_{i} {a}))(assert (<= X_{i} {b}))" for i, (a, b) in ends)
        if polypath.verify(parse_query(fixed + text), model, chain=chain).verdict == "unsat":
            proved = middle
        else:
            failed = middle
    return proved


def _table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def acasxu(data: Path, column: str, step: int = 1) -> Iterator[tuple[int, int]]:
    """Our radius and the paper's, for every `step`th row."""
    points = np.loadtxt(data / "multipath/acasxu_points.csv", delimiter=",")
    rows = [f"(<= Y_{j} Y_0)" for j in range(1, 5)]
    for row in _table(data / "multipath/acasxu_radii.csv")[::step]:
        model = data / f"benchmarks/acasxu/onnx/ACASXU_run2a_{row['network']}_batch_2000.onnx.gz"
        ours = radius(model, points[int(row["point"])], rows, CHAINS[column], clip=False)
        yield ours, round(1000 * float(row[column]))


def mnist(data: Path, column: str, step: int = 1) -> Iterator[tuple[int, int]]:
    """The same, on the images for which the paper solved an LP for every neuron."""
    images, labels = (
        np.frombuffer(read_bytes(next((data / "mnist").glob(f"*{name}*"))), np.uint8, offset=header)
        for name, header in (("images", 16), ("labels", 8))
    )
    for row in [row for row in _table(data / "multipath/mnist_radii.csv") if row["lp_all"]][::step]:
        image, label = images.reshape(-1, 784)[int(row["image"])], labels[int(row["image"])]
        rows = [f"(>= Y_{j} Y_{label})" for j in range(10) if j != label]
        model = data / f"multipath/mnist_{row['network']}.nnet.gz"
        yield (
            radius(model, image / 255, rows, CHAINS[column], clip=True),
            round(1000 * float(row[column])),
        )


if __name__ == "__main__":
    print("networks  column     radii  equal  larger  smaller  worst  seconds")
    for family, columns in ((acasxu, list(CHAINS)[:2]), (mnist, list(CHAINS))):
        for column in columns:
            start = time.perf_counter()
            ours, theirs = np.array(list(family(Path(sys.argv[1]), column))).T
            gaps = ours - theirs
            counts = f"{len(gaps):5}{(gaps == 0).sum():7}{(gaps > 0).sum():8}{(gaps < 0).sum():9}"
            seconds = time.perf_counter() - start
            print(
                f"{family.__name__:<10}{column:<11}{counts}{abs(gaps).max() / 1000:7}{seconds:9.1f}"
            )
