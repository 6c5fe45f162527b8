"""What several parts of the race have in common."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from asv_bench.peers.timing import Entry

Columns = dict[str, np.ndarray]


def copies(stored_bytes: int, batch_bytes: dict[str, int]) -> Entry:
    """One `np.copyto` of as many bytes as a batch holds, from a cold place in a large array."""
    stored, rng = np.ones(stored_bytes, np.uint8), np.random.default_rng(0)

    def copy_to(out: np.ndarray) -> None:
        start = rng.integers(0, stored_bytes - len(out)) // 64 * 64
        np.copyto(out, stored[start : start + len(out)])

    outs = {work: np.ones(size, np.uint8) for work, size in batch_bytes.items()}
    return {work: functools.partial(copy_to, out) for work, out in outs.items()}


def take(data: Columns, indices: np.ndarray) -> Columns:
    return {name: column.take(indices, axis=0) for name, column in data.items()}


def repeated(steps: Columns, rows: int) -> Columns:
    return {name: np.concatenate([a] * (rows // len(a))) for name, a in steps.items()}


def tensors(step: dict[str, Any], *batch_size: int) -> Any:
    import torch
    from tensordict import TensorDict

    return TensorDict({name: torch.as_tensor(v) for name, v in step.items()}, batch_size)


def torchrl_buffer(data: Columns, sampler: Any, batch_size: int) -> Any:
    import torch
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    torch.set_num_threads(1)  # More are no quicker at these sizes, and spin in others' turns.
    rows = len(data["reward"])
    buffer = ReplayBuffer(storage=LazyTensorStorage(rows), sampler=sampler, batch_size=batch_size)
    buffer.extend(tensors(data, rows))
    return buffer


def flashbax_state(buffer: Any, data: Columns) -> Any:
    """A full trajectory buffer or queue of one stream."""
    import jax

    state = buffer.init({name: column[0] for name, column in data.items()})
    add = jax.jit(buffer.add, donate_argnums=0)
    return add(state, {name: column[None] for name, column in data.items()})


def jitted_draw(buffer: Any) -> Any:
    import jax

    @jax.jit
    def draw(state: Any, key: Any) -> Any:
        key, used = jax.random.split(key)
        return key, buffer.sample(state, used)

    return draw


def torchrl_slices(data: Columns, sampler: Callable[..., Any], batch_size: int, length: int) -> Any:
    """Told that all rows are one trajectory, and to mark neither end of a slice.

    Torch keeps its threads, as batches of sequences are large enough to gain from them.
    """
    import torch
    from torchrl.data import ReplayBuffer, TensorStorage

    rows = len(data["reward"])
    slices = sampler(
        slice_len=length,
        ends=torch.arange(rows) == rows - 1,
        cache_values=True,
        truncated_key=None,
        init_key=None,
    )
    # A storage that is born full, because `extend` would make the sampler forget `ends`.
    storage = TensorStorage(tensors(data, rows))
    return ReplayBuffer(storage=storage, sampler=slices, batch_size=batch_size * length)
