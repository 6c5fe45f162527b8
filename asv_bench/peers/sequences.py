"""Each library on uniform sequences of small rows, which run across episodes."""

import functools
import shutil
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asv_bench.benchmarks import workloads
from asv_bench.benchmarks.workloads import CONTROL_LENGTH as LENGTH
from asv_bench.peers import shared
from asv_bench.peers.control import BATCH
from asv_bench.peers.timing import Entry

WORK = "Control: uniform sequences"


def nbreplay(rows: int) -> Entry:
    buffer = workloads.control_buffer(rows, "uniform", LENGTH)
    return {WORK: lambda: buffer.sample(BATCH)}


def flashbax(rows: int) -> Entry:
    import flashbax
    import jax

    buffer = flashbax.make_trajectory_buffer(1, BATCH, LENGTH, 1, LENGTH, max_length_time_axis=rows)
    state = shared.flashbax_state(buffer, workloads.control_steps(rows))
    key, draw = jax.random.key(0), shared.jitted_draw(buffer)

    def sample() -> Any:
        nonlocal key
        key, batch = draw(state, key)
        batch.experience["obs"].block_until_ready()
        return batch.experience

    return {WORK: sample}


def torchrl(rows: int) -> Entry:
    from torchrl.data import SliceSampler

    sampler = functools.partial(SliceSampler, compile=bool(shutil.which("g++")))
    buffer = shared.torchrl_slices(workloads.control_steps(rows), sampler, BATCH, LENGTH)
    return {WORK: buffer.sample}


def numpy(rows: int) -> Entry:
    """Indexing a view of the windows copies each in one piece, which is quicker than `take`."""
    rng = np.random.default_rng(0)
    windows = {
        name: np.moveaxis(sliding_window_view(column, LENGTH, axis=0), -1, 1)
        for name, column in workloads.control_steps(rows).items()
    }

    def sample() -> shared.Columns:
        starts = rng.integers(0, rows - LENGTH + 1, BATCH)
        return {name: column[starts] for name, column in windows.items()}

    return {WORK: sample}


# Torch's threads spin for a while after its turn. Last, it can slow no one but nbreplay.
CONTENDERS = {"nbreplay": nbreplay, "numpy": numpy, "flashbax": flashbax, "TorchRL": torchrl}
