"""The kernels of the `Steps` view: an item is one row."""

from typing import Any, NamedTuple

import numpy as np

from nbreplay.kernels import _view
from nbreplay.kernels._items import Items
from nbreplay.kernels._jit import implements
from nbreplay.kernels._ring import Ring, append_row, prefetch_rows, read_leaves


class StepsState(NamedTuple):
    pass


@implements(_view.write_step, StepsState)
def _write_step(
    view: Any, ring: Ring, counters: Any, stream: int, sources: np.ndarray, step: int, how: int
) -> int:
    return append_row(ring, stream, sources, step)


@implements(_view.item_rows, StepsState)
def _item_rows(view: Any, ring: Ring, stream: int) -> tuple[int, int]:
    written = ring.written[stream]
    return max(0, written - ring.geometry[0].rows), written


@implements(_view.item_extent, StepsState)
def _item_extent(view: Any, ring: Ring, stream: int, row: int, slot: int) -> int:
    return 1


@implements(_view.gather_items, StepsState)
def _gather_items(
    view: Any,
    ring: Ring,
    items: Items,
    slots: np.ndarray,
    targets: np.ndarray,
    item: int,
    n_step: int,
    gamma: float,
) -> None:
    prefetch_rows(ring, slots)
    read_leaves(ring, slots, targets, item, 0, len(ring.columns))
