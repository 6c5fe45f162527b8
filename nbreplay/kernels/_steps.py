"""The kernels of the `Steps` view: an item is one row."""

from typing import Any, NamedTuple

import numpy as np

from nbreplay.kernels import _view
from nbreplay.kernels._jit import implements
from nbreplay.kernels._ring import Ring, prefetch_rows, read_leaves, slot_of, write_leaves


class StepsState(NamedTuple):
    pass


@implements(_view.plan_steps, StepsState)
def _plan_steps(
    view: Any, ring: Ring, stream: int, sources: np.ndarray, first: int, n: int, plan: np.ndarray
) -> int:
    return len(plan) // n


@implements(_view.write_step, StepsState)
def _write_step(
    view: Any, ring: Ring, counters: Any, stream: int, sources: np.ndarray, step: int, how: int
) -> int:
    row = ring.written[stream]
    slot = slot_of(ring.geometry[0].rows, stream, row)
    write_leaves(ring, slot, sources, step, 0, len(ring.columns))
    ring.written[stream] = row + 1
    return row


@implements(_view.item_rows, StepsState)
def _item_rows(view: Any, ring: Ring, stream: int) -> tuple[int, int]:
    written = ring.written[stream]
    return max(0, written - ring.geometry[0].rows), written


@implements(_view.starts_item, StepsState)
def _starts_item(view: Any, ring: Ring, stream: int, slot: int) -> bool:
    return True


@implements(_view.gather_items, StepsState)
def _gather_items(
    view: Any,
    ring: Ring,
    slots: np.ndarray,
    targets: np.ndarray,
    item: int,
    n_step: int,
    gamma: float,
) -> None:
    prefetch_rows(ring, slots)
    read_leaves(ring, slots, targets, item, 0, len(ring.columns))
