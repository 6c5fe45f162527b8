"""Real Atari frames, compressed, raw, and in LZ4."""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np

import nbreplay as nr
from asv_bench.benchmarks import workloads
from asv_bench.peers.timing import race
from asv_bench.system import resident_bytes

GAMES = ("pong", "breakout", "seaquest", "space_invaders", "ms_pacman", "beam_rider")
# The codec was not tuned on these.
OTHER_GAMES = ("alien", "assault", "frostbite", "gopher", "kung_fu_master", "road_runner")
NOISE = "noise"

_RECORDED_STEPS = 20_000
_TURNS, _WARM_UP_SECONDS = 11, 3

Episodes = list[dict[str, np.ndarray]]


def record(game: str, folder: Path) -> None:
    """Under random play, with ale-py's usual preprocessing."""
    rng = np.random.default_rng(0)
    if game == NOISE:
        frames = rng.integers(0, 256, (_RECORDED_STEPS, *workloads.FRAME), np.uint8)
        np.savez(folder / game, frames=frames, ends=np.arange(1000, _RECORDED_STEPS, 1000))
        return
    from ale_py import AtariVectorEnv

    env = AtariVectorEnv(game, num_envs=1, stack_num=1)
    seen, ends = [env.reset(seed=0)[0][0, 0]], []
    while len(seen) < _RECORDED_STEPS:
        obs, _, terminated, truncated, _ = env.step(rng.integers(env.single_action_space.n, size=1))
        seen.append(obs[0, 0].copy())
        if terminated[0] or truncated[0]:
            ends.append(len(seen))
    np.savez(folder / game, frames=seen, ends=ends)


def episodes_of(game: str, folder: Path) -> Episodes:
    with np.load(folder / f"{game}.npz") as recorded:
        split = np.split(recorded["frames"], recorded["ends"].astype(int))
    return [workloads.episode_of(frames) for frames in split if len(frames) > 1]


def filled(episodes: Episodes, rows: int, laps: int, **choices: Any) -> nr.ReplayBuffer:
    buffer, added = workloads.empty_atari_buffer(rows, **choices), 0
    for episode in itertools.cycle(episodes):
        if added >= laps * rows:
            break
        buffer.extend(episode)
        added += len(episode["reward"]) + 1
    return buffer


def measure(game: str, folder: Path, rows: int) -> dict[str, Any]:
    import lz4.block

    episodes = episodes_of(game, folder)
    frames = [frame for episode in episodes for frame in episode["obs"]]
    in_lz4 = sum(len(lz4.block.compress(frame.tobytes(), store_size=False)) for frame in frames)
    rehearsals = [filled(episodes[:1], 30_000, 1, compress=names) for names in ((), ("obs",))]
    buffers, resident = {}, {}
    for name, laps, names in (("compressed", 4, ("obs",)), ("raw", 1, ())):
        before = resident_bytes()
        buffers[name] = filled(episodes, rows, laps, compress=names)
        resident[name] = resident_bytes() - before
    nbytes = buffers["compressed"].nbytes
    del rehearsals
    samples = {
        name: {size: functools.partial(buffer.sample, size) for size in (32, 256)}
        for name, buffer in buffers.items()
    }
    adds = {name: {"add": workloads.adder(b, episodes[0])} for name, b in buffers.items()}
    return {
        "lz4": sum(frame.nbytes for frame in frames) / in_lz4,
        "resident": resident,
        "nbytes": nbytes,
        # Adds would replace the game with its first episode, so they come last.
        "times": race(samples, _TURNS, _WARM_UP_SECONDS) | race(adds, _TURNS, 1),
    }
