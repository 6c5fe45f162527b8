"""Each library on prioritized sequences of images, which run across episodes.

flashbax keeps a priority for each sequence, and TorchRL draws a sequence by its first row's.
Only nbreplay also updates every sequence that overlaps the rows.
"""

import functools
import itertools
from typing import Any

import numpy as np

from asv_bench.benchmarks import workloads
from asv_bench.benchmarks.workloads import ALPHA, BETA
from asv_bench.benchmarks.workloads import WORLD_MODEL_BATCH as BATCH
from asv_bench.benchmarks.workloads import WORLD_MODEL_LENGTH as LENGTH
from asv_bench.peers import shared
from asv_bench.peers.timing import Entry

WORK = "World model: sample + update"


def nbreplay(rows: int) -> Entry:
    return {WORK: workloads.sampler_and_updater(workloads.world_model_buffer(rows), BATCH, LENGTH)}


def flashbax(rows: int) -> Entry:
    import flashbax
    import jax

    buffer = flashbax.make_prioritised_trajectory_buffer(
        1, BATCH, LENGTH, 1, LENGTH, max_length_time_axis=rows, priority_exponent=ALPHA
    )
    state = shared.flashbax_state(buffer, shared.repeated(workloads.world_model_episode(), rows))
    items = rows - LENGTH + 1
    state = buffer.set_priorities(state, jax.numpy.arange(items), workloads.priorities(items))
    key, draw = jax.random.key(0), shared.jitted_draw(buffer)
    errors = itertools.cycle(jax.device_put(np.split(workloads.priorities(64 * BATCH), 64)))

    # With a tree this small, one jitted call is quicker than two.
    @functools.partial(jax.jit, donate_argnums=0)
    def draw_and_set(state: Any, key: Any, priorities: Any) -> Any:
        key, batch = draw(state, key)
        return buffer.set_priorities(state, batch.indices, priorities), key, batch

    def sample_and_update() -> None:
        nonlocal state, key
        state, key, batch = draw_and_set(state, key, next(errors))
        batch.indices.block_until_ready()

    return {WORK: sample_and_update}


def torchrl(rows: int) -> Entry:
    import torch
    from torchrl.data import PrioritizedSliceSampler

    sampler = functools.partial(PrioritizedSliceSampler, rows, ALPHA, BETA)
    data = shared.repeated(workloads.world_model_episode(), rows)
    buffer = shared.torchrl_slices(data, sampler, BATCH, LENGTH)
    buffer.update_priority(torch.arange(rows), torch.from_numpy(workloads.priorities(rows)))
    errors = itertools.cycle(torch.from_numpy(workloads.priorities(64 * BATCH * LENGTH)).chunk(64))
    return {
        WORK: lambda: buffer.update_priority(
            buffer.sample(return_info=True)[1]["index"][0], next(errors)
        )
    }


def copy(rows: int) -> Entry:
    row = sum(column[0].nbytes for column in workloads.world_model_episode().values())
    return shared.copies(rows * row, {WORK: BATCH * LENGTH * row})


# Torch's threads spin for a while after its turn. Last, it can slow no one but nbreplay.
CONTENDERS = {"nbreplay": nbreplay, "copy": copy, "flashbax": flashbax, "TorchRL": torchrl}
