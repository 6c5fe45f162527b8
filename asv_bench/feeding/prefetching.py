"""How much of the Atari workload's sampling time `prefetch` hides from a learner."""

import ctypes
import functools
import itertools
import time
from collections.abc import Callable

import numba
import numpy as np

import nbreplay as nr
from asv_bench import page
from asv_bench.benchmarks import workloads
from asv_bench.peers.timing import microseconds

_ROWS, _BATCHES, _ITEMS_A_TURN = 200_000, (32, 256), 6400
_WARM_UP_SECONDS, _SECONDS = 10, 30
_SETTLING_STEPS = 8  # Until a new thread's batches have their memory.
_HEADER = [
    "Batch",
    "Learner",
    "Sampling alone, µs",
    "Learning alone, µs",
    "A step with `sample`, µs",
    "A step with `prefetch`, µs",
    "Hidden",
]

_MONOTONIC = time.CLOCK_MONOTONIC
_read_clock = ctypes.CDLL(None).clock_gettime
_read_clock.argtypes, _read_clock.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_int

Step = Callable[[], object]


@numba.njit(nogil=True)
def _compute(seconds: float, clock: np.ndarray) -> None:
    """Keeps a core busy by the clock, so that a busy neighbour does not lengthen it."""
    _read_clock(_MONOTONIC, clock.ctypes.data)
    end = clock[0] + clock[1] * 1e-9 + seconds
    while clock[0] + clock[1] * 1e-9 < end:
        _read_clock(_MONOTONIC, clock.ctypes.data)


def _step_time(fetch: Step, learn: Step, steps: int) -> float:
    for count in (_SETTLING_STEPS, steps):
        start = time.perf_counter()
        for _ in range(count):
            _held = fetch()
            learn()
    return (time.perf_counter() - start) / steps


def _turn(buffer: nr.ReplayBuffer, size: int, learner: Callable[[float], None]) -> list[float]:
    """It times sampling afresh, so that one slow spell cannot lengthen every turn's learner."""
    sample, steps = functools.partial(buffer.sample, size), _ITEMS_A_TURN // size
    sampling = _step_time(sample, lambda: None, steps)
    learn = functools.partial(learner, sampling)
    alone = _step_time(lambda: None, learn, steps)
    in_turn = _step_time(sample, learn, steps)
    with nr.prefetch(buffer, size) as batches:
        ahead = _step_time(batches.__next__, learn, steps)
    return [sampling, alone, in_turn, ahead, (in_turn - ahead) / (in_turn - alone)]


def table() -> str:
    buffer = workloads.atari_buffer(_ROWS)
    computing = functools.partial(_compute, clock=np.zeros(2, np.int64))
    learners = {"Computes": computing, "Sleeps": time.sleep}
    cases = list(itertools.product(_BATCHES, learners))

    def laps(seconds: float) -> list[list[list[float]]]:
        made, end = [], time.perf_counter() + seconds
        while time.perf_counter() < end:
            made.append([_turn(buffer, size, learners[name]) for size, name in cases])
        return made

    laps(_WARM_UP_SECONDS)
    rows = [_HEADER]
    for (size, name), (*times, hidden) in zip(
        cases, np.median(laps(_SECONDS), axis=0), strict=True
    ):
        rows.append([str(size), name, *map(microseconds, times), f"{hidden:.0%}"])
    return page.table(*rows)
