"""Each library on stacks of frames, storing each frame once.

Only nbreplay also computes 3-step returns here. cpprb's cannot be combined with its shared
frames, and Tianshou's are a later step of its algorithms.
"""

import functools
import itertools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asv_bench.benchmarks import workloads
from asv_bench.benchmarks.workloads import ALPHA, BETA, EPISODE_STEPS, FRAME, STACK
from asv_bench.peers.control import fill_tianshou
from asv_bench.peers.shared import copies, repeated
from asv_bench.peers.timing import Entry

SAMPLES = {"Atari: sample 32": 32, "Atari: sample 256": 256}
ADD = "Atari: add"


def nbreplay(rows: int) -> Entry:
    buffer = workloads.atari_buffer(rows)
    samples = {work: functools.partial(buffer.sample, size) for work, size in SAMPLES.items()}
    return {**samples, ADD: workloads.adder(buffer, workloads.atari_episode())}


def copy(rows: int) -> Entry:
    frame = math.prod(FRAME)
    return copies(rows * frame, {work: 2 * STACK * size * frame for work, size in SAMPLES.items()})


def cpprb(rows: int) -> Entry:
    import cpprb

    fields = {
        "obs": {"shape": (*FRAME, STACK), "dtype": np.uint8},
        "action": {"dtype": np.int64},
        "reward": {},
        "terminated": {"dtype": bool},
        "truncated": {"dtype": bool},
    }
    buffer = cpprb.PrioritizedReplayBuffer(
        rows, fields, alpha=ALPHA, next_of="obs", stack_compress="obs"
    )
    episode = workloads.atari_episode()
    padding = np.zeros((STACK - 1, *FRAME), np.uint8)
    frames = np.concatenate([padding, episode["obs"][:1], episode["next_obs"]])
    stacks = sliding_window_view(frames, STACK, axis=0)
    episode |= {"obs": stacks[:-1], "next_obs": stacks[1:]}
    for first in range(0, rows, EPISODE_STEPS):
        buffer.add(**episode, priorities=workloads.priorities(EPISODE_STEPS, first))
        buffer.on_episode_end()
    steps = itertools.cycle(workloads.one_by_one(episode))

    def add() -> None:
        step = next(steps)
        buffer.add(**step)
        if step["terminated"]:
            buffer.on_episode_end()

    samples = {work: functools.partial(buffer.sample, size, BETA) for work, size in SAMPLES.items()}
    return {**samples, ADD: add}


def tianshou(rows: int) -> Entry:
    from tianshou.data import Batch, PrioritizedReplayBuffer

    names = dict(obs="obs", act="action", rew="reward", terminated="terminated")
    ours = workloads.atari_episode()
    episode = {theirs: ours[name] for theirs, name in {**names, "truncated": "truncated"}.items()}
    buffer = PrioritizedReplayBuffer(rows, ALPHA, BETA, stack_num=STACK, ignore_obs_next=True)
    fill_tianshou(buffer, **repeated(episode, rows))
    steps = itertools.cycle([Batch(step) for step in workloads.one_by_one(episode)])
    samples = {work: functools.partial(buffer.sample, size) for work, size in SAMPLES.items()}
    return {**samples, ADD: lambda: buffer.add(next(steps))}


CONTENDERS = {"nbreplay": nbreplay, "copy": copy, "cpprb": cpprb, "Tianshou": tianshou}
