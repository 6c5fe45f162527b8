"""The resident memory of a DQN's full buffer, on a real Atari game."""

import gc
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py import AtariVectorEnv
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from asv_bench import page
from asv_bench.system import in_fresh_process, resident_bytes
from nbreplay.integrations import sb3

_GAME, _STEPS, _STACK = "pong", 50_000, 4
_OURS = {"frame_stack": _STACK}
_BUFFERS: dict[str, dict[str, Any]] = {
    "SB3": {},
    "nbreplay": dict(replay_buffer_class=sb3.ReplayBuffer, replay_buffer_kwargs=_OURS),
    'nbreplay, with `compress=("obs",)`': dict(
        replay_buffer_class=sb3.ReplayBuffer, replay_buffer_kwargs=_OURS | {"compress": ("obs",)}
    ),
}


class _Game(gym.Env):
    """Frames as SB3's `AtariWrapper` gives them, by ale-py's preprocessing in place of OpenCV's."""

    def __init__(self) -> None:
        self._games = AtariVectorEnv(_GAME, num_envs=1, stack_num=1)
        self.observation_space = gym.spaces.Box(0, 255, (84, 84, 1), np.uint8)
        self.action_space = self._games.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        return self._games.reset(seed=seed)[0][0, 0, ..., None], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        obs, reward, terminated, truncated, _ = self._games.step(np.array([action]))
        return obs[0, 0, ..., None], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}


def _filled(name: str, steps: int) -> DQN:
    env = VecFrameStack(DummyVecEnv([_Game]), _STACK)
    model = DQN(
        "CnnPolicy", env, buffer_size=steps, learning_starts=steps - 8, seed=0, **_BUFFERS[name]
    )
    return model.learn(steps)


def _freed_with_the_buffer(name: str) -> int:
    model = _filled(name, _STEPS)
    if not model.replay_buffer.full:
        raise RuntimeError(f"the buffer of {name} is not full")
    before = resident_bytes()
    model.replay_buffer = None
    gc.collect()
    return before - resident_bytes()


def table() -> str:
    sizes = {name: in_fresh_process(name, _freed_with_the_buffer, name) for name in _BUFFERS}
    rows = [[f"{_STEPS:,} steps of {_GAME.title()}", "Resident, MB", "Times smaller"]]
    for name, size in sizes.items():
        rows.append([name, f"{size / 1e6:,.0f}", f"{sizes['SB3'] / size:.2f}"])
    return page.table(*rows)
