"""Compressed frames, checkpoints and `Disk`."""

import itertools
import tempfile
from pathlib import Path

import nbreplay as nr

from . import workloads


class Compressed:
    params = ([0, -1],)
    param_names = ("stack_axis",)

    def setup(self, stack_axis: int) -> None:
        episode = workloads.sprite_episode()
        self.buffer = workloads.empty_atari_buffer(50_000, stack_axis, compress=("obs",))
        for _ in range(60):
            self.buffer.extend(episode)
        self.add = workloads.adder(self.buffer, episode)
        self.time_sample(stack_axis)

    def time_sample(self, stack_axis: int) -> None:
        self.buffer.sample(32)

    def time_add(self, stack_axis: int) -> None:
        self.add()

    def track_bytes_a_row(self, stack_axis: int) -> float:
        return self.buffer.nbytes / 50_000


class _InFolder:
    def setup(self) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)

    def teardown(self) -> None:
        self.scratch.cleanup()


class Checkpoint(_InFolder):
    number, repeat, warmup_time = 1, 5, 0  # Each first save fills a new folder.

    def setup(self) -> None:
        super().setup()
        self.buffer, self.names = (
            workloads.control_buffer(500_000, "prioritized"),
            itertools.count(),
        )
        self.steps = workloads.control_steps(5000)
        self.buffer.save(self.folder / "saved")
        self.time_add_and_save_again()
        self.time_load()

    def time_save(self) -> None:
        self.buffer.save(self.folder / str(next(self.names)))

    def time_add_and_save_again(self) -> None:
        self.buffer.extend(self.steps)
        self.buffer.save(self.folder / "saved")

    def time_load(self) -> None:
        nr.ReplayBuffer.load(self.folder / "saved")


class WarmDisk(_InFolder):
    def setup(self) -> None:
        super().setup()
        self.buffer = workloads.empty_atari_buffer(20_000, storage=nr.Disk(self.folder))
        for episode in [workloads.atari_episode()] * 20:
            self.buffer.extend(episode)
        self.time_sample()

    def time_sample(self) -> None:
        self.buffer.sample(32)
