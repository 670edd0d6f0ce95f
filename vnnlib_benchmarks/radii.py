"""Certified radii beside the tables of the multi-path paper (doi 10.13328/j.cnki.jos.006585).

python vnnlib_benchmarks/radii.py DATA

DATA holds the folders multipath/ (the paper's networks, points and radii), benchmarks/acasxu/ and
mnist/.
"""

import csv
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import polypath
from polypath.data import read_inputs

CHAINS = {"deeppoly": "deeppoly", "multipath": "multipath", "lp_all": "multipath,slopes"}

Pair = tuple[int, int]  # our radius and the paper's, in thousandths


def read_mnist(data: Path) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (next((data / "mnist").glob(f"*{name}*")) for name in ("images", "labels"))
    return read_inputs(images).values, read_inputs(labels).values


def _by_network(path: Path, column: str, step: int) -> Iterator[tuple[str, list[dict[str, str]]]]:
    with path.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row[column]][::step]
    return (
        (name, list(group)) for name, group in itertools.groupby(rows, lambda row: row["network"])
    )


def _pairs(found: list, rows: list[dict[str, str]], column: str) -> Iterator[Pair]:
    for ours, row in zip(found, rows, strict=True):
        yield round(1000 * ours.certified), round(1000 * float(row[column]))


def acasxu(data: Path, column: str, chain: str, step: int = 1) -> Iterator[Pair]:
    points = np.loadtxt(data / "multipath/acasxu_points.csv", delimiter=",")
    for name, rows in _by_network(data / "multipath/acasxu_radii.csv", column, step):
        model = data / f"benchmarks/acasxu/onnx/ACASXU_run2a_{name}_batch_2000.onnx.gz"
        inputs, labels = points[[int(row["point"]) for row in rows]], [0] * len(rows)
        found = polypath.radius(model, inputs, labels=labels, argmin=True, chain=chain)
        yield from _pairs(found, rows, column)


def mnist(data: Path, column: str, chain: str, step: int = 1) -> Iterator[Pair]:
    images, labels = read_mnist(data)
    for name, rows in _by_network(data / "multipath/mnist_radii.csv", column, step):
        model, chosen = (
            data / f"multipath/mnist_{name}.nnet.gz",
            [int(row["image"]) for row in rows],
        )
        found = polypath.radius(
            model, images[chosen], labels=labels[chosen], clip=(0, 1), white=255, chain=chain
        )
        yield from _pairs(found, rows, column)


if __name__ == "__main__":
    runs = [(acasxu, *pair) for pair in list(CHAINS.items())[:2]]
    runs += [(mnist, *pair) for pair in (*CHAINS.items(), ("lp_all", "default"))]
    print(
        "networks  paper's    our chain         radii  equal  larger  paper's mean    ours  seconds"
    )
    for family, column, chain in runs:
        start = time.perf_counter()
        ours, theirs = np.array(list(family(Path(sys.argv[1]), column, chain))).T
        counts = f"{len(ours):5}{(ours == theirs).sum():7}{(ours > theirs).sum():8}"
        means = f"{theirs.mean() / 1000:14.4f}{ours.mean() / 1000:8.4f}"
        seconds = time.perf_counter() - start
        print(f"{family.__name__:<10}{column:<11}{chain:<18}{counts}{means}{seconds:9.1f}")
