"""Each library relabelling four draws in five with a future goal.

Left out are cpprb, which stores relabelled copies when an episode is added, and Tianshou, which
rewrites every drawn episode whole and takes many times as long.
"""

from typing import Any

import numpy as np

from asv_bench.benchmarks import goals
from asv_bench.benchmarks.goals import ACTION_SIZE, EPISODE_STEPS, OBS_SIZES, RATIO
from asv_bench.peers import shared
from asv_bench.peers.timing import Entry

BATCH = 256


def _work(rows: int) -> str:
    return f"Hindsight: sample {BATCH} of {rows:,} rows"


def nbreplay(rows: int) -> Entry:
    buffer = goals.buffer(rows)
    return {_work(rows): lambda: buffer.sample(BATCH)}


def sb3(rows: int) -> Entry:
    import gymnasium
    from gymnasium.spaces import Box, Dict
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    class Env(gymnasium.Env):
        observation_space = Dict({name: Box(0, 1, (size,)) for name, size in OBS_SIZES.items()})
        action_space = Box(0, 1, (ACTION_SIZE,))
        compute_reward = staticmethod(goals.compute_reward)

    spaces = Env.observation_space, Env.action_space
    buffer = HerReplayBuffer(rows, *spaces, DummyVecEnv([Env]), device="cpu", n_sampled_goal=4)
    # What as many calls of `add` leave behind.
    steps = goals.steps(rows)
    for name in OBS_SIZES:
        buffer.observations[name][:, 0] = steps["obs"][name]
        buffer.next_observations[name][:, 0] = steps["next_obs"][name]
    buffer.actions[:, 0], buffer.rewards[:, 0] = steps["action"], steps["reward"]
    buffer.dones[:, 0] = buffer.timeouts[:, 0] = steps["truncated"]
    buffer.ep_start[:, 0] = np.arange(rows) // EPISODE_STEPS * EPISODE_STEPS
    buffer.ep_length[:] = EPISODE_STEPS
    buffer.full = True
    return {_work(rows): lambda: buffer.sample(BATCH)}


def torchrl(rows: int) -> Entry:
    import torch
    from torchrl.data import HERReplayBuffer, LazyTensorStorage

    def reward(batch: Any) -> Any:
        achieved, desired = batch["next", "achieved_goal"], batch["desired_goal"]
        return torch.from_numpy(goals.compute_reward(achieved.numpy(), desired.numpy(), None))

    torch.set_num_threads(1)
    steps = goals.steps(rows)
    data = shared.tensors({**steps["obs"], "action": steps["action"]}, rows)
    outcome = {"reward": steps["reward"], "done": steps["truncated"]}
    data["next"] = shared.tensors(steps["next_obs"] | outcome, rows)
    buffer = HERReplayBuffer(
        reward,
        her_ratio=RATIO,
        achieved_goal_key=("next", "achieved_goal"),
        storage=LazyTensorStorage(rows),
        batch_size=BATCH,
    )
    buffer.extend(data)
    return {_work(rows): buffer.sample}


CONTENDERS = {"nbreplay": nbreplay, "SB3": sb3, "TorchRL": torchrl}
