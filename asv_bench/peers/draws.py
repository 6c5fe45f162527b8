"""The other selectors on small rows, beside the nearest that each library has."""

import functools
from typing import Any

import numpy as np

from asv_bench.benchmarks import workloads
from asv_bench.peers import control, shared
from asv_bench.peers.control import BATCH
from asv_bench.peers.timing import Call, Entry

EPOCHS = "Control: `Epochs` sample"
RECENCY = "Control: `Recency` sample"
NEWEST = "Control: `Newest` sample"
FIFO = "Control: `Fifo` extend + sample"
MIXTURE = "Control: `Mixture` sample"


def _epoch(sample: Call, rows: int) -> Call:
    """A median of shorter turns would leave out the shuffle."""

    def epoch() -> None:
        for _ in range(rows // BATCH):
            sample()

    return epoch


def nbreplay(rows: int) -> Entry:
    def sampler(selector: str) -> Call:
        return functools.partial(workloads.control_buffer(rows, selector).sample, BATCH)

    return {
        EPOCHS: _epoch(sampler("epochs"), rows),
        RECENCY: sampler("recency"),
        NEWEST: sampler("newest"),
        FIFO: workloads.extender_and_sampler(rows, BATCH),
        MIXTURE: sampler("mixture"),
    }


def numpy(rows: int) -> Entry:
    """Its newest rows and its queue are slices, which are spared a ring's wrap."""
    data, rng = workloads.control_steps(rows), np.random.default_rng(0)
    queue, steps, head = workloads.control_steps(rows), workloads.control_steps(BATCH), 0
    cumulative = np.cumsum(1 / np.arange(1, rows + 1))

    def epoch() -> None:
        for indices in rng.permutation(rows)[: rows // BATCH * BATCH].reshape(-1, BATCH):
            shared.take(data, indices)

    def recency() -> shared.Columns:
        ages = cumulative.searchsorted(rng.random(BATCH) * cumulative[-1])
        return shared.take(data, rows - 1 - ages)

    def newest() -> shared.Columns:
        return {name: column[: -BATCH - 1 : -1].copy() for name, column in data.items()}

    def fifo() -> shared.Columns:
        nonlocal head
        head = (head + BATCH) % (rows // BATCH * BATCH)
        for name, column in queue.items():
            column[head : head + BATCH] = steps[name]
        return {name: column[head : head + BATCH].copy() for name, column in queue.items()}

    return {EPOCHS: epoch, RECENCY: recency, NEWEST: newest, FIFO: fifo}


def torchrl(rows: int) -> Entry:
    from torchrl.data import SamplerWithoutReplacement

    sampler = SamplerWithoutReplacement(drop_last=True)
    buffer = shared.torchrl_buffer(workloads.control_steps(rows), sampler, BATCH)
    return {EPOCHS: _epoch(buffer.sample, rows)}


def flashbax(rows: int) -> Entry:
    import flashbax
    import jax

    queue = flashbax.make_trajectory_queue(rows, 1, BATCH, BATCH)
    state = shared.flashbax_state(queue, workloads.control_steps(rows))
    steps = jax.device_put({name: a[None] for name, a in workloads.control_steps(BATCH).items()})

    @functools.partial(jax.jit, donate_argnums=0)
    def add_and_sample(state: Any, steps: Any) -> Any:
        return queue.sample(queue.add(state, steps))

    def fifo() -> Any:
        nonlocal state
        state, batch = add_and_sample(state, steps)
        batch.experience["obs"].block_until_ready()
        return batch.experience

    return {FIFO: fifo}


def tianshou(rows: int) -> Entry:
    """Half of the indices from its tree and half from numpy, then one gather."""
    buffer, rng = control.tianshou_buffer(rows), np.random.default_rng(0)

    def mixture() -> Any:
        halves = buffer.sample_indices(BATCH // 2), rng.integers(0, rows, BATCH // 2)
        return buffer[np.concatenate(halves)]

    return {MIXTURE: mixture}


CONTENDERS = {
    "nbreplay": nbreplay,
    "numpy": numpy,
    "TorchRL": torchrl,
    "flashbax": flashbax,
    "Tianshou": tianshou,
}
