"""What a call costs through Ray, with one and two shards, beside a plain buffer."""

import contextlib
from typing import Any

import numpy as np

import nbreplay as nr
from asv_bench import page
from asv_bench.benchmarks import workloads
from asv_bench.local_ray import local_ray
from asv_bench.peers.timing import Entry, race
from nbreplay.distributed import ShardedReplayBuffer

ROWS, STREAMS, BATCH, BATCHES, CHUNK = 1_000_000, 2, 256, 20, 500

_FILL_STEPS = 50_000
_ADD = "`add` of one step to one stream"
_EXTEND = f"`extend` of {CHUNK} steps to each of {STREAMS} streams"
_SAMPLE = f"`sample` of {BATCH}, with its update"
_SAMPLE_MANY = f"`sample` of ({BATCHES}, {BATCH}), with its update"
_STEPS_IN = {_ADD: 1, _EXTEND: CHUNK * STREAMS, _SAMPLE: BATCH, _SAMPLE_MANY: BATCHES * BATCH}


def _steps(count: int) -> dict[str, np.ndarray]:
    steps = workloads.control_steps(count * STREAMS)
    return {key: array.reshape(count, STREAMS, *array.shape[1:]) for key, array in steps.items()}


def _entry(buffer: Any) -> Entry:
    steps, chunk = _steps(_FILL_STEPS), _steps(CHUNK)
    for lap in range(ROWS // STREAMS // _FILL_STEPS):
        priorities = workloads.priorities(_FILL_STEPS * STREAMS, lap)
        buffer.extend(steps, priority=priorities.reshape(_FILL_STEPS, STREAMS))
    (step,) = workloads.one_by_one(workloads.control_steps(1))
    errors = workloads.priority_batches(BATCHES, BATCH)
    return {
        _ADD: lambda: buffer.add(step, stream=0),
        _EXTEND: lambda: buffer.extend(chunk),
        _SAMPLE: workloads.sampler_and_updater(buffer, BATCH),
        _SAMPLE_MANY: lambda: buffer.update_priorities(
            buffer.sample((BATCHES, BATCH))["id"], next(errors)
        ),
    }


def table() -> str:
    fields = {key: nr.Field(array.shape[2:], array.dtype) for key, array in _steps(1).items()}
    choices = dict(streams=STREAMS, selector=workloads.SELECTORS["prioritized"], seed=0)
    with local_ray(), contextlib.ExitStack() as stack:
        buffers = {
            "`ReplayBuffer`": nr.ReplayBuffer(ROWS, fields, **choices),
            "1 shard": ShardedReplayBuffer(ROWS, fields, shards=1, **choices),
            "2 shards": ShardedReplayBuffer(ROWS, fields, shards=2, **choices),
        }
        entries = {name: _entry(stack.enter_context(buffer)) for name, buffer in buffers.items()}
        times = race(entries, turns=21, warm_up=10)
    rows = [
        [work, *(f"{_STEPS_IN[work] / seconds:,.0f}" for seconds in by_buffer.values())]
        for work, by_buffer in times.items()
    ]
    return page.table(["Steps or items a second", *buffers], *rows)
