"""Sampling with relabelled goals."""

from . import goals


class Fetch:
    params = ([10_000, 1_000_000],)
    param_names = ("rows",)

    def setup(self, rows: int) -> None:
        self.buffer = goals.buffer(rows)
        self.time_sample(rows)

    def time_sample(self, rows: int) -> None:
        self.buffer.sample(256)
