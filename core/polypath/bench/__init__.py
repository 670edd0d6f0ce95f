"""Running benchmarks in VNN-COMP's layout."""

from polypath.bench.instances import Instance, read_instances
from polypath.bench.pool import run_instances
from polypath.bench.results import Results, Run

__all__ = ["Instance", "Results", "Run", "read_instances", "run_instances"]
