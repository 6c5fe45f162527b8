"""Seeded episodes with goals, of the sizes that Fetch has."""

from typing import Any

import numpy as np

import nbreplay as nr

EPISODE_STEPS, RATIO = 50, 0.8
OBS_SIZES, ACTION_SIZE = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}, 4

_FILL_ROWS = 10_000


def compute_reward(achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
    return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.05).astype(np.float32)


def steps(count: int) -> dict[str, Any]:
    rng, episodes = np.random.default_rng(0), count // EPISODE_STEPS
    seen = {
        name: rng.random((episodes, EPISODE_STEPS + 1, size), np.float32)
        for name, size in OBS_SIZES.items()
    }
    seen["desired_goal"][:] = seen["desired_goal"][:, :1]
    next_obs = {name: a[:, 1:].reshape(count, -1) for name, a in seen.items()}
    return {
        "obs": {name: a[:, :-1].reshape(count, -1) for name, a in seen.items()},
        "action": rng.random((count, ACTION_SIZE), np.float32),
        "reward": compute_reward(next_obs["achieved_goal"], next_obs["desired_goal"], None),
        "next_obs": next_obs,
        "terminated": np.zeros(count, bool),
        "truncated": np.arange(count) % EPISODE_STEPS == EPISODE_STEPS - 1,
    }


def buffer(rows: int) -> nr.ReplayBuffer:
    view = nr.Hindsight(compute_reward, strategy="future", ratio=RATIO)
    filled, count = nr.ReplayBuffer(rows, view=view, seed=0), min(rows // 2, _FILL_ROWS)
    piece = steps(count)
    for _ in range(0, rows, count):
        filled.extend(piece)
    return filled
