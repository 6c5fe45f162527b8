"""Saves and loads, beside one write and one read of as many bytes."""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import nbreplay as nr
from asv_bench.benchmarks import workloads
from asv_bench.storage import frames
from asv_bench.system import bytes_written, evict, peak_growth

_REPEATS = 5

# A full buffer, and a call that adds a hundredth of its rows.
Workload = tuple[nr.ReplayBuffer, Callable[[], object]]


def control(folder: Path, rows: int, streams: int) -> Workload:
    rng, each = np.random.default_rng(0), rows // streams
    buffer = nr.ReplayBuffer(rows, selector=workloads.SELECTORS["prioritized"], streams=streams)

    def add(count: int, stream: int) -> None:
        steps = workloads.control_steps(count) | {"obs": rng.random((count, 17), np.float32)}
        buffer.extend(steps, stream=stream, priority=rng.random(count))

    for stream in range(streams):
        add(each, stream)
        add(int(rng.integers(1, each)), stream)  # Streams stand at unequal places.
    return buffer, lambda: [add(each // 100, stream) for stream in range(streams)]


def atari(folder: Path, rows: int, *compress: str) -> Workload:
    episodes = frames.episodes_of("seaquest", folder)
    buffer = frames.filled(episodes, rows, 1, compress=compress)
    recent = np.concatenate([episode["obs"] for episode in episodes])[: rows // 100]
    return buffer, lambda: buffer.extend(workloads.episode_of(recent))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    _held = call()
    return time.perf_counter() - start


def _write_plainly(path: Path, data: np.ndarray) -> None:
    with path.open("wb") as file:
        file.write(data.data)
        file.flush()
        os.fsync(file.fileno())


def _check_round_trip(loaded: nr.ReplayBuffer, buffer: nr.ReplayBuffer) -> None:
    for ids in np.array_split(buffer.ids(), len(buffer) // 1000):
        for got, expected in zip(loaded.get(ids).values(), buffer.get(ids).values(), strict=True):
            if not np.array_equal(got, expected):
                raise RuntimeError("a loaded item differs from the saved one")


def measure(folder: Path, make: Callable[..., Workload], *arguments: object) -> dict[str, float]:
    buffer, add_a_hundredth = make(folder, *arguments)
    saved, plain = folder / "checkpoint", folder / "plain"

    def load() -> nr.ReplayBuffer:
        return nr.ReplayBuffer.load(saved)

    def read() -> np.ndarray:
        return np.fromfile(plain / "bytes", np.uint8)

    buffer.save(saved)
    _check_round_trip(load(), buffer)
    nbytes = sum(path.stat().st_size for path in saved.iterdir())
    data, laps = np.random.default_rng(0).integers(0, 2**63, nbytes // 8).view(np.uint8), []
    for _ in range(_REPEATS):
        for old in (saved, plain):
            shutil.rmtree(old, ignore_errors=True)
        plain.mkdir()
        os.sync()
        lap = {"save": _seconds(lambda: buffer.save(saved)), "load": _seconds(load)}
        evict(saved)
        lap["cold load"] = _seconds(load)
        evict(saved)
        lap["write"] = _seconds(lambda: _write_plainly(plain / "bytes", data))
        lap["read"] = _seconds(read)
        evict(plain)
        lap["cold read"] = _seconds(read)
        laps.append(lap)
    shutil.rmtree(plain)
    buffer.save(saved)  # Compiles what only a later save needs.
    add_a_hundredth()
    before = bytes_written()
    growth = peak_growth(lambda: buffer.save(saved))
    second_save = (bytes_written() - before) / nbytes
    growth = max(growth, peak_growth(load) - buffer.nbytes)
    shutil.rmtree(saved)
    growth = max(growth, peak_growth(lambda: buffer.save(saved)))
    shutil.rmtree(saved)
    medians = {name: statistics.median(lap[name] for lap in laps) for name in laps[0]}
    return medians | dict(nbytes=nbytes, second_save=second_save, memory=growth / buffer.nbytes)
