"""Gathering stacks of frames: in a buffer, and over a user's own array."""

import itertools

import numpy as np

from nbreplay import kernels

from . import workloads


class Atari:
    params = ([10_000, 200_000], [32, 256], [0, -1])
    param_names = ("rows", "batch", "stack_axis")

    def setup(self, rows: int, batch: int, stack_axis: int) -> None:
        self.buffer = workloads.atari_buffer(rows, stack_axis)
        self.time_sample(rows, batch, stack_axis)

    def time_sample(self, rows: int, batch: int, stack_axis: int) -> None:
        self.buffer.sample(batch)

    def peakmem_sample(self, rows: int, batch: int, stack_axis: int) -> None:
        for _ in range(200):
            self.buffer.sample(batch)


class AtariWindows:
    def setup(self) -> None:
        self.buffer = workloads.atari_buffer(50_000, length=workloads.WINDOW)
        self.time_sample()

    def time_sample(self) -> None:
        self.buffer.sample(32)


class OwnArray:
    params = ([10_000, 100_000], [32, 256])
    param_names = ("rows", "batch")

    def setup(self, rows: int, batch: int) -> None:
        self.frames = np.ones((rows, *workloads.FRAME), np.uint8)
        self.first = np.arange(rows) % workloads.EPISODE_STEPS == 0
        self.indices = itertools.cycle(np.random.default_rng(0).integers(0, rows, (1024, batch)))
        self.out = np.zeros((batch, workloads.STACK, *workloads.FRAME), np.uint8)
        self.time_gather_frames(rows, batch)

    def time_gather_frames(self, rows: int, batch: int) -> None:
        kernels.gather_frames(self.frames, self.first, next(self.indices), self.out)

    def peakmem_gather_frames(self, rows: int, batch: int) -> None:
        self.time_gather_frames(rows, batch)
