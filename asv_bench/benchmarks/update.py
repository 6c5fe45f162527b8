"""Updating priorities, from Python and inside a compiled loop."""

import itertools

import numpy as np

from nbreplay import kernels

from . import workloads


class Control:
    params = ([10_000, 1_000_000], [32, 256])
    param_names = ("rows", "batch")

    def setup(self, rows: int, batch: int) -> None:
        self.buffer = workloads.control_buffer(rows, "prioritized")
        # So many ids that their leaves have left the cache before they come again.
        self.ids = itertools.cycle(np.random.default_rng(0).integers(0, rows, (4096, batch)))
        self.errors = workloads.priority_batches(batch)
        self.time_update(rows, batch)

    def time_update(self, rows: int, batch: int) -> None:
        self.buffer.update_priorities(next(self.ids), next(self.errors))

    def peakmem_update(self, rows: int, batch: int) -> None:
        for _ in range(10_000):
            self.time_update(rows, batch)


class Nopython:
    def setup(self) -> None:
        buffer = workloads.control_buffer(1_000_000, "prioritized")
        steps = tuple(workloads.control_steps(1000).values())
        errors = workloads.priorities(1000 * 32).reshape(1000, 32)
        self.arguments = buffer.state, kernels.make_batch(buffer, 32), steps, errors
        self.time_1000_adds_samples_and_updates()

    def time_1000_adds_samples_and_updates(self) -> None:
        workloads.nopython_loop(*self.arguments)
