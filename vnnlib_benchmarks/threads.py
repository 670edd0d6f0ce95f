"""Many calls of `polypath.verify` from several threads, while other processes load every core.

Each query's search lasts long enough to be spread over the cores, and then it reaches an LP and
a MILP.

    python vnnlib_benchmarks/threads.py [CALLS] [THREADS]
"""

import collections
import faulthandler
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_info

import polypath
from generate import to_onnx
from polypath.engine.chain import ChainSpec

INPUTS, WIDTH = 30, 4
CHAIN: ChainSpec = [
    {"name": "input-split", "seconds": 0.25},
    "lp",
    {"name": "milp", "solver": "highs"},
]
TIMEOUT = 60.0


def instance(seed: int) -> tuple[polypath.Property, object]:
    """A sum of terms relu(z + 0.01) - relu(-z) - z, each at most 0.01, which no relaxation sees."""
    weights = np.random.default_rng(seed).choice([-1.0, 1.0], (INPUTS, WIDTH)) / INPUTS
    bias = np.concatenate([np.full(WIDTH, 0.01), np.zeros(WIDTH), np.full(WIDTH, 2.0)])
    first = np.hstack([weights, -weights, weights]), bias
    second = np.repeat([1.0, -1.0, -1.0], WIDTH)[:, None], np.array([2.0 * WIDTH])
    claim = polypath.Property(INPUTS, 1)
    claim.assume(claim.x >= -1, claim.x <= 1).prove(claim.y[0] < 0.02 * WIDTH)
    return claim, to_onnx([first, second])


def one_call(seed: int) -> polypath.Result:
    return polypath.verify(*instance(seed), chain=CHAIN, timeout=TIMEOUT, cores=2)


def run(calls: int, threads: int) -> list[polypath.Result]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(one_call, range(calls)))


def main(calls: int = 200, threads: int = 4) -> None:
    faulthandler.dump_traceback_later(TIMEOUT * calls / threads + TIMEOUT, exit=True)
    spin = [sys.executable, "-c", "while True: pass"]
    load = [subprocess.Popen(spin) for _ in range(os.cpu_count() or 1)]
    before, start = threadpool_info(), time.monotonic()
    try:
        results = run(calls, threads)
    finally:
        for process in load:
            process.kill()
            process.wait()
    answers = collections.Counter(f"{r.verdict} by {r.decided_by}" for r in results)
    print(f"{calls} calls from {threads} threads in {time.monotonic() - start:.0f} s: {answers}")
    print(f"the slowest took {max(result.seconds for result in results):.1f} s")
    print(f"BLAS is as it was: {threadpool_info() == before}")
    sys.exit(answers != {"unsat by milp": calls})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
