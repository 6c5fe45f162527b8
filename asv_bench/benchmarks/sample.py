"""Sampling small rows."""

from . import workloads


class Control:
    params = ([10_000, 1_000_000], list(workloads.SELECTORS), [32, 256])
    param_names = ("rows", "selector", "batch")

    def setup(self, rows: int, selector: str, batch: int) -> None:
        self.buffer = workloads.control_buffer(rows, selector)
        self.time_sample(rows, selector, batch)

    def time_sample(self, rows: int, selector: str, batch: int) -> None:
        self.buffer.sample(batch)

    def peakmem_sample(self, rows: int, selector: str, batch: int) -> None:
        for _ in range(10_000):
            self.buffer.sample(batch)
