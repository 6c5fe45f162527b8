"""When CartPole counts as solved."""

from typing import Any

import numpy as np

from nbreplay.examples._network import QNetwork

GOAL = 475
_TEST_EPISODES = 20


def greedy_score(network: QNetwork, env: Any, rng: np.random.Generator) -> float:
    """The mean return over fresh episodes, none of which enters the buffer."""
    total = 0.0
    for _ in range(_TEST_EPISODES):
        obs, _ = env.reset(seed=int(rng.integers(2**31)))
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(network(obs).argmax())
            total += reward
    return total / _TEST_EPISODES


def report(steps: int, score: float) -> bool:
    print(
        f"{'Solved' if score >= GOAL else 'Not solved'} after {steps:,} steps: the greedy policy "
        f"averages {score:.2f} over {_TEST_EPISODES} episodes (goal: {GOAL})."
    )
    return score >= GOAL
