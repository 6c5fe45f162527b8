"""Runs each part of the race in a fresh process, so that none inherits another's heap."""

import concurrent.futures
import multiprocessing
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

from asv_bench.peers import atari, control, own
from asv_bench.peers.timing import Times, race

CONTROL_ROWS, ATARI_ROWS = 1_000_000, 200_000
# With these glibc keeps freed outputs, which spares peers a page fault every 4 kB.
RAISED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def _control(rows: int, turns: int) -> Times:
    return race({name: enter(rows) for name, enter in control.CONTENDERS.items()}, turns)


def _atari(rows: int, turns: int) -> Times:
    return race({name: enter(rows) for name, enter in atari.CONTENDERS.items()}, turns)


def _atari_with_raised_malloc(rows: int, turns: int) -> Times:
    times = _atari(rows, turns)
    return {f"{work}, malloc thresholds raised": times[work] for work in atari.SAMPLES}


def measure_all(turns: int) -> dict[str, Any]:
    def run(part: Callable[[int, int], Any], rows: int, **variables: str) -> Any:
        print(f"Measuring {part.__name__.strip('_').replace('_', ' ')}", flush=True)
        spawn = multiprocessing.get_context("spawn")
        with (
            mock.patch.dict(os.environ, variables),
            concurrent.futures.ProcessPoolExecutor(1, spawn) as pool,
        ):
            return pool.submit(part, rows, turns).result()

    return {
        "races": {
            **run(_control, CONTROL_ROWS),
            **run(own.nopython, CONTROL_ROWS),
            **run(_atari, ATARI_ROWS),
            **run(_atari_with_raised_malloc, ATARI_ROWS, **RAISED_MALLOC),
        },
        "growth": run(own.growth, CONTROL_ROWS),
        "memory": run(own.memory, ATARI_ROWS),
        "start_up": run(own.start_up, 0),
    }
