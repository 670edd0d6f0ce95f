"""Running benchmarks in VNN-COMP's layout, and comparing runs."""

from polypath.bench.instances import Instance, read_instances

__all__ = ["Instance", "read_instances"]
