"""Measures prefetching, shared memory and Ray shards, and updates the docs."""

from asv_bench.feeding import prefetching, processes, shards
from asv_bench.page import rewrite, setting
from asv_bench.system import in_fresh_process

if __name__ == "__main__":
    parts = (prefetching, processes, shards)
    tables = [in_fresh_process(part.__name__.rpartition(".")[2], part.table) for part in parts]
    print(rewrite("feeding results", [setting("numpy", "numba", "cpprb", "ray"), *tables]))
