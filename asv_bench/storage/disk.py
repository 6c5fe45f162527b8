"""A `Disk` buffer that is larger than its process may allocate, beside numpy's memmap."""

import functools
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import nbreplay as nr
from asv_bench.benchmarks import workloads
from asv_bench.benchmarks.workloads import FRAME, N_STEP, STACK
from asv_bench.peers.timing import race
from asv_bench.storage import frames
from asv_bench.system import evict, private_bytes

ALLOWED_BYTES = 10**9

_BATCH, _COLD_CALLS, _COLD_ADDS, _REPEATS = 32, 30, 5000, 5


def _by_hand(
    path: Path, rows: int, episode: dict[str, np.ndarray]
) -> dict[str, Callable[[], object]]:
    """Only the frames, drawn uniformly."""
    held, rng = np.memmap(path, np.uint8, "w+", shape=(rows, *FRAME)), np.random.default_rng(0)
    for first in range(0, rows, len(episode["obs"])):
        held[first:][: len(episode["obs"])] = episode["obs"][: rows - first]

    def sample() -> object:
        stacks = rng.integers(rows - STACK - N_STEP, size=(_BATCH, 1)) + np.arange(STACK)
        return held.take(stacks, axis=0), held.take(stacks + N_STEP, axis=0)

    return {"sample": sample}


def _cold(call: Callable[[], object], count: int, folder: Path) -> float:
    evict(folder)
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def measure(folder: Path, rows: int) -> dict[str, Any]:
    episode, ours, theirs = workloads.atari_episode(), folder / "disk", folder / "memmap"
    theirs.mkdir()
    limit = private_bytes() + ALLOWED_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with frames.filled([episode], rows, 1, storage=nr.Disk(ours)) as buffer:
        sample, add = functools.partial(buffer.sample, _BATCH), workloads.adder(buffer, episode)
        by_hand = _by_hand(theirs / "frames", rows, episode)
        warm = race({"nbreplay": {"sample": sample, "add": add}, "memmap": by_hand}, 11)
        laps = [
            (
                _cold(sample, _COLD_CALLS, ours),
                _cold(by_hand["sample"], _COLD_CALLS, theirs),
                _cold(add, _COLD_ADDS, ours),
            )
            for _ in range(_REPEATS)
        ]
        cold = [statistics.median(times) for times in zip(*laps, strict=True)]
        return {
            "nbytes": buffer.nbytes,
            "warm": warm,
            "cold": {
                "sample": dict(nbreplay=cold[0], memmap=cold[1]),
                "add": {"nbreplay": cold[2]},
            },
        }
