"""Handing batches over: through a staging area, and from a prefetching thread."""

import nbreplay as nr

from . import workloads

_BUFFERS = {
    "control": lambda: workloads.control_buffer(10_000, "uniform"),
    "atari": lambda: workloads.atari_buffer(10_000),
}


class Staging:
    params = (list(_BUFFERS), [32, 256])
    param_names = ("workload", "batch")

    def setup(self, workload: str, batch: int) -> None:
        self.area, self.batch = nr.StagingArea(), _BUFFERS[workload]().sample(batch)
        self.time_stage_and_unstage(workload, batch)

    def time_stage_and_unstage(self, workload: str, batch: int) -> None:
        self.area.stage(self.batch)
        self.area.unstage()


class Prefetch:
    """With no learner, so this is the most that the thread can deliver."""

    params = (list(_BUFFERS), [32, 256])
    param_names = ("workload", "batch")

    def setup(self, workload: str, batch: int) -> None:
        self.batches = nr.prefetch(_BUFFERS[workload](), batch)
        self.time_100_batches(workload, batch)

    def teardown(self, workload: str, batch: int) -> None:
        self.batches.close()

    def time_100_batches(self, workload: str, batch: int) -> None:
        for _ in range(100):
            _held = next(self.batches)
