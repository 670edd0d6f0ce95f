"""Sub-problems a second in a search, and the share of the device's matrix rate that they reach.

python vnnlib_benchmarks/throughput.py MODEL QUERY STAGE [--device cuda] [--cores 2] [--seconds 10]

The first half of the time is for the batches to grow. The rate is that of the second half.
"""

import argparse
import re
import time
from typing import Any

import polypath


def rate(model: str, query: str, stage: str, seconds: float, **options: Any) -> tuple[str, float]:
    marks: list[tuple[float, int]] = []

    def progress(name: str, news: object) -> None:
        if isinstance(news, str) and (count := re.match(r"([\d,]+) sub-problems", news)):
            marks.append((time.perf_counter(), int(count[1].replace(",", ""))))

    chain: Any = [{"name": "deeppoly", "screen": True}, {"name": stage, "seconds": seconds}]
    result = polypath.verify(query, model, chain=chain, progress=progress, **options)
    assert "failed" not in result.reason, result.reason
    (start, first), (end, last) = (
        [m for m in marks if m[0] <= (marks[0][0] + marks[-1][0]) / 2][-1],
        marks[-1],
    )
    return result.verdict, (last - first) / (end - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "query", "stage"):
        parser.add_argument(name)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=10)
    verdict, speed = rate(**vars(parser.parse_args()))
    print(f"{verdict}, {speed:,.0f} sub-problems a second")
