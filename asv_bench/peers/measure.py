"""Runs each part of the race in a fresh process, so that none inherits another's heap."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from asv_bench.peers import (
    atari,
    control,
    distributions,
    draws,
    drop_ins,
    hindsight,
    own,
    sequences,
    windows,
    world_model,
)
from asv_bench.peers.timing import Entry, Times, race
from asv_bench.system import in_fresh_process

CONTROL_ROWS, ATARI_ROWS, WORLD_MODEL_ROWS = 1_000_000, 200_000, 100_000
# The time that SB3 takes to relabel grows with its buffer, so it also races on a small one.
FEW_ROWS = 10_000
# With these glibc keeps freed outputs, which spares peers a page fault every 4 kB.
RAISED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}

Contenders = dict[str, Callable[[int], Entry]]


def _race(contenders: Contenders, rows: int, turns: int) -> Times:
    return race({name: enter(rows) for name, enter in contenders.items()}, turns)


def measure_all(turns: int) -> dict[str, Any]:
    def run(part: Callable[[int, int], Any], rows: int) -> Any:
        return in_fresh_process(part.__name__.replace("_", " "), part, rows, turns)

    def group(module: ModuleType, rows: int, **variables: str) -> Times:
        title = module.__name__.rpartition(".")[2].replace("_", " ")
        return in_fresh_process(title, _race, module.CONTENDERS, rows, turns, **variables)

    def with_both_mallocs(module: ModuleType, rows: int) -> Times:
        times, raised = group(module, rows), group(module, rows, **RAISED_MALLOC)
        large = [work for work in raised if "copy" in raised[work]]
        return times | {f"{work}, malloc thresholds raised": raised[work] for work in large}

    def by_the_batch(times: Times) -> Times:
        batches, epochs = CONTROL_ROWS // control.BATCH, times[draws.EPOCHS]
        return times | {draws.EPOCHS: {name: whole / batches for name, whole in epochs.items()}}

    return {
        "races": {
            **group(control, CONTROL_ROWS),
            **group(sequences, CONTROL_ROWS),
            **by_the_batch(group(draws, CONTROL_ROWS)),
            **run(own.nopython, CONTROL_ROWS),
            **with_both_mallocs(atari, ATARI_ROWS),
            **with_both_mallocs(windows, ATARI_ROWS),
            **with_both_mallocs(world_model, WORLD_MODEL_ROWS),
            **group(hindsight, CONTROL_ROWS),
            **group(hindsight, FEW_ROWS),
            **group(distributions, 0),
            **with_both_mallocs(drop_ins, CONTROL_ROWS),
        },
        "growth": run(own.growth, CONTROL_ROWS) | run(own.growth_of_draws, CONTROL_ROWS),
        "memory": run(own.memory, ATARI_ROWS),
        "start_up": run(own.start_up, 0),
    }
