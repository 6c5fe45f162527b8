"""Whether DQN and SAC learn as well from either buffer."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from asv_bench import page
from nbreplay.integrations import sb3

_SEEDS, _EVALUATION_EPISODES = range(5), 20
_STEPS = {"CartPole-v1": 50_000, "Pendulum-v1": 8_000}
_SETTINGS: dict[str, dict[str, Any]] = {
    "CartPole-v1": dict(
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1000,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
    ),
    "Pendulum-v1": dict(learning_rate=1e-3, batch_size=128, policy_kwargs={"net_arch": [64, 64]}),
}
_RUNS = [
    ("CartPole-v1", DQN, "SB3", None),
    ("CartPole-v1", DQN, "nbreplay", sb3.ReplayBuffer),
    ("CartPole-v1", sb3.PrioritizedDQN, "nbreplay", None),
    ("Pendulum-v1", SAC, "SB3", None),
    ("Pendulum-v1", SAC, "nbreplay", sb3.ReplayBuffer),
]
_HEADER = ["Task", "Algorithm", "Buffer", "Final return of each seed", "Mean", "While training"]


def _returns(task: str, algorithm: type, buffer_class: type | None, seed: int) -> list[float]:
    """The final policy's mean return, and the mean over training steps of their episode's."""
    env = make_vec_env(task, seed=seed)
    model = algorithm(
        "MlpPolicy", env, replay_buffer_class=buffer_class, seed=seed, **_SETTINGS[task]
    ).learn(_STEPS[task])
    final, _ = evaluate_policy(model, make_vec_env(task, seed=1000 + seed), _EVALUATION_EPISODES)
    monitor = env.envs[0]
    overall = np.average(monitor.get_episode_rewards(), weights=monitor.get_episode_lengths())
    print(f"{algorithm.__name__} on {task}, seed {seed}: {final:.0f}, {overall:.0f}", flush=True)
    return [final, overall]


def _mean(values: np.ndarray) -> str:
    return f"{values.mean():.0f} ± {values.std(ddof=1) / len(values) ** 0.5:.0f}"


def table() -> str:
    torch.set_num_threads(1)
    rows = [_HEADER]
    for task, algorithm, buffer, buffer_class in _RUNS:
        runs = [_returns(task, algorithm, buffer_class, seed) for seed in _SEEDS]
        finals, overall = np.transpose(runs)
        each = ", ".join(f"{final:.0f}" for final in finals)
        name = f"{task}, {_STEPS[task]:,} steps"
        rows.append([name, f"`{algorithm.__name__}`", buffer, each, _mean(finals), _mean(overall)])
    return page.table(*rows)
