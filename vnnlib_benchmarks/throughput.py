"""Sub-problems a second in a search, and on one core the share of BLAS's peak that they reach.

python vnnlib_benchmarks/throughput.py MODEL QUERY STAGE [--device cuda] [--cores 2] [--seconds 10]

The first half of the time is for the batches to grow. The rates are those of the second half. Only
the products with the network's own weights count as work, and one in float64 counts twice.
"""

import argparse
import re
import time
from typing import Any
from unittest import mock

import numpy as np

import polypath
from polypath.graph import Convolution, Dense
from polypath.machine.numerics import numerics


def blas_peak() -> float:
    """Multiply-adds a second, in float32 on one core."""
    matrix, times = np.random.default_rng(0).random((1500, 1500), np.float32), []
    with numerics():
        for _ in range(5):
            start = time.perf_counter()
            matrix @ matrix
            times.append(time.perf_counter() - start)
    return len(matrix) ** 3 / min(times)


def rates(model: str, query: str, stage: str, seconds: float, **options: Any) -> np.ndarray:
    """Sub-problems and multiply-adds a second."""
    marks, work = [], 0

    def progress(name: str, news: object) -> None:
        if isinstance(news, str) and (count := re.match(r"([\d,]+) sub-problems", news)):
            marks.append([time.perf_counter(), int(count[1].replace(",", "")), work])

    def counting(cls: Any) -> Any:
        original = cls._apply

        def apply(self: Any, x: np.ndarray) -> np.ndarray:
            nonlocal work
            stencil = getattr(self, "_forward", None)
            weights = stencil.kernel.size * stencil.reads.shape[1] if stencil else self.matrix.size
            work += len(x) * weights * x.dtype.itemsize // 4
            return original(self, x)

        return mock.patch.object(cls, "_apply", apply)

    chain: Any = [{"name": "deeppoly", "screen": True}, {"name": stage, "seconds": seconds}]
    with counting(Dense), counting(Convolution), polypath.in_this_process():
        result = polypath.verify(query, model, chain=chain, progress=progress, **options)
    assert "failed" not in result.reason, result.reason
    middle = [mark for mark in marks if mark[0] <= (marks[0][0] + marks[-1][0]) / 2][-1]
    spans = np.subtract(marks[-1], middle)
    return spans[1:] / spans[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "query", "stage"):
        parser.add_argument(name)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=10)
    given = parser.parse_args()
    speed, products = rates(**vars(given))
    share = f", {products / blas_peak():.0%} of BLAS's peak" if given.cores == 1 else ""
    print(f"{speed:,.0f} sub-problems a second{share}")
