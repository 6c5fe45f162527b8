"""Seeded data and full buffers, for the asv suite and for the race."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np

import nbreplay as nr
from nbreplay import kernels

ALPHA, BETA, GAMMA = 0.6, 0.4, 0.99
FRAME, STACK, N_STEP = (84, 84), 4, 3
EPISODE_STEPS = 1000
SELECTORS = {"uniform": nr.Uniform(), "prioritized": nr.Prioritized(ALPHA, BETA)}

_FILL_ROWS = 100_000


def priorities(count: int, seed: int = 1) -> np.ndarray:
    """Shaped like absolute TD errors."""
    return np.abs(np.random.default_rng(seed).standard_normal(count, np.float32)) + 0.01


def priority_batches(batch_size: int) -> Iterator[np.ndarray]:
    return itertools.cycle(priorities(64 * batch_size).reshape(64, batch_size))


def control_steps(count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        "obs": rng.random((count, 17), np.float32),
        "action": rng.random((count, 6), np.float32),
        "reward": rng.random(count, np.float32),
        "next_obs": rng.random((count, 17), np.float32),
        "done": rng.random(count) < 1 / EPISODE_STEPS,
    }


def atari_episode() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (EPISODE_STEPS + 1, *FRAME), np.uint8)
    return {
        "obs": frames[:-1],
        "action": rng.integers(0, 18, EPISODE_STEPS),
        "reward": rng.random(EPISODE_STEPS, np.float32),
        "next_obs": frames[1:],
        "terminated": np.arange(EPISODE_STEPS) == EPISODE_STEPS - 1,
        "truncated": np.zeros(EPISODE_STEPS, bool),
    }


def one_by_one(steps: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """As an environment gives them: arrays and Python scalars."""
    columns = [column.tolist() if column.ndim == 1 else column for column in steps.values()]
    return [dict(zip(steps, values, strict=True)) for values in zip(*columns, strict=True)]


def control_buffer(rows: int, selector: str) -> nr.ReplayBuffer:
    """Filled in pieces, so that peak memory is the buffer's."""
    buffer = nr.ReplayBuffer(rows, selector=SELECTORS[selector], seed=0)
    count = min(rows, _FILL_ROWS)
    steps = control_steps(count)
    for first in range(0, rows, count):
        buffer.extend(steps, priority=priorities(count, first))
    return buffer


def atari_buffer(rows: int, stack_axis: int = 0) -> nr.ReplayBuffer:
    view = nr.Transitions(N_STEP, GAMMA, frame_stack=STACK, stack_axis=stack_axis)
    buffer = nr.ReplayBuffer(rows, view=view, selector=SELECTORS["prioritized"], seed=0)
    episode = atari_episode()
    for first in range(0, rows, EPISODE_STEPS):
        buffer.extend(episode, priority=priorities(EPISODE_STEPS, first))
    return buffer


def adder(buffer: nr.ReplayBuffer, steps: dict[str, np.ndarray]) -> Callable[[], None]:
    given = itertools.cycle(one_by_one(steps))
    return lambda: buffer.add(**next(given))


def sampler_and_updater(buffer: nr.ReplayBuffer, batch_size: int) -> Callable[[], object]:
    errors = priority_batches(batch_size)
    return lambda: buffer.update_priorities(buffer.sample(batch_size)["id"], next(errors))


@numba.njit
def nopython_loop(state: Any, out: Any, steps: tuple[np.ndarray, ...], errors: np.ndarray) -> None:
    """An add, a sample and an update for each of the control steps."""
    obs, action, reward, next_obs, done = steps
    for t in range(len(obs)):
        kernels.add(state, 0, (obs[t], action[t], reward[t], next_obs[t], done[t]))
        kernels.sample(state, out)
        kernels.update_priorities(state, out.id, errors[t])
