"""Several Atari transitions in a row, each with its stacks and 3-step return. No peer has this."""

import math

import numpy as np

from asv_bench.benchmarks import workloads
from asv_bench.benchmarks.workloads import EPISODE_STEPS, FRAME, GAMMA, N_STEP, STACK, WINDOW
from asv_bench.peers import shared
from asv_bench.peers.timing import Entry

BATCH = 32
WORK = f"Atari: sample {BATCH} of `length={WINDOW}`"


def nbreplay(rows: int) -> Entry:
    buffer = workloads.atari_buffer(rows, length=WINDOW)
    return {WORK: lambda: buffer.sample(BATCH)}


def copy(rows: int) -> Entry:
    frame = math.prod(FRAME)
    return shared.copies(rows * frame, {WORK: 2 * STACK * WINDOW * BATCH * frame})


def numpy(rows: int) -> Entry:
    """Spared the priorities, a ring's wrap, and any search for the ends of episodes."""
    episode, rng = workloads.atari_episode(), np.random.default_rng(0)
    episodes = rows // EPISODE_STEPS
    # Frame 0 is the padding.
    one = np.concatenate([episode.pop("obs")[:1], episode.pop("next_obs")])
    frames = np.concatenate([np.zeros_like(one[:1]), *[one] * episodes])
    data = shared.repeated(episode, rows)
    window, stack, ahead = np.arange(WINDOW), np.arange(1 - STACK, 1), np.arange(N_STEP)
    powers = (GAMMA ** np.arange(N_STEP + 1)).astype(np.float32)

    def stacks(numbers: np.ndarray, steps: np.ndarray, mask: np.ndarray) -> np.ndarray:
        seen = steps[..., None] + stack
        indices = 1 + numbers[..., None] * len(one) + seen
        return frames.take(indices * (mask[..., None] & (seen >= 0)), axis=0)

    def sample() -> shared.Columns:
        numbers, starts = np.divmod(rng.integers(0, rows, (BATCH, 1)), EPISODE_STEPS)
        steps = starts + window
        counts = np.clip(EPISODE_STEPS - steps, 0, N_STEP)
        mask, first = counts > 0, numbers * EPISODE_STEPS + steps
        last = first + counts - 1
        rewards = data["reward"].take(first[..., None] + ahead, mode="clip")
        terminated = data["terminated"].take(last, mode="clip") & mask
        return {
            "obs": stacks(numbers, steps, mask),
            "action": data["action"].take(first, mode="clip") * mask,
            "reward": (rewards * (ahead < counts[..., None])) @ powers[:-1],
            "next_obs": stacks(numbers, steps + counts, mask),
            "terminated": terminated,
            "truncated": data["truncated"].take(last, mode="clip") & mask,
            "discount": powers[counts] * (mask & ~terminated),
            "mask": mask,
        }

    return {WORK: sample}


CONTENDERS = {"nbreplay": nbreplay, "copy": copy, "numpy": numpy}
