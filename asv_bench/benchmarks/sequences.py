"""Sampling sequences, and updating the priorities of their rows."""

from . import workloads


class Control:
    params = ([10_000, 1_000_000],)
    param_names = ("rows",)

    def setup(self, rows: int) -> None:
        self.buffer = workloads.control_buffer(rows, "uniform", workloads.CONTROL_LENGTH)
        self.time_sample(rows)

    def time_sample(self, rows: int) -> None:
        self.buffer.sample(256)


class WorldModel:
    def setup(self) -> None:
        shape = workloads.WORLD_MODEL_BATCH, workloads.WORLD_MODEL_LENGTH
        self.learn = workloads.sampler_and_updater(workloads.world_model_buffer(20_000), *shape)
        self.learn()

    def time_sample_and_update(self) -> None:
        self.learn()

    def peakmem_sample_and_update(self) -> None:
        for _ in range(100):
            self.learn()
