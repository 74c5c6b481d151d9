"""Read workloads: files in any known format, standard input and built-in names."""

from pretune.workloads.reading import read_workloads
from pretune.workloads.workload import Item, ReadOptions, Workload

__all__ = ["Item", "ReadOptions", "Workload", "read_workloads"]
