"""The kernels of the `Fifo` and `Newest` selectors: items in the order that they came to exist.

Streams advance unevenly, so an item can die anywhere in that order. It is a circular list, linked
both ways. `Fifo` takes from its front, and `Newest` reads from its back.
"""

from typing import Any, NamedTuple

import numpy as np

from nbreplay.kernels import _selector
from nbreplay.kernels._items import Items
from nbreplay.kernels._jit import implements, inline
from nbreplay.kernels._memory import record
from nbreplay.kernels._room import rows_with_undrawn

SETTINGS = record(is_queue=np.bool_, overwrites=np.bool_)
PROGRESS = record(front=np.int64, count=np.int64)
TENTATIVE = record(count=np.int64, last=np.int64)
LINK = record(older=np.uint32, newer=np.uint32)


class LineState(NamedTuple):
    settings: np.ndarray  # One SETTINGS.
    progress: np.ndarray  # One PROGRESS.
    tentative: np.ndarray  # One TENTATIVE: the draws of this call. Zeros, between operations.
    links: np.ndarray  # A LINK for each slot.
    listed: np.ndarray  # A bool for each slot.


@inline
def _unlink(selector: LineState, slot: int) -> None:
    progress, link = selector.progress[0], selector.links[slot]
    selector.links[link.older].newer = link.newer
    selector.links[link.newer].older = link.older
    selector.listed[slot] = False
    progress.count -= 1
    if progress.front == slot:
        progress.front = link.newer


@implements(_selector.rows_to_hold, LineState)
def _rows_to_hold(
    selector: LineState,
    view: Any,
    ring: Any,
    items: Items,
    stream: int,
    new_rows: int,
    has_drawn: bool,
) -> tuple[int, int]:
    if selector.settings[0].overwrites:
        return 0, 0
    return rows_with_undrawn(view, ring, items, stream, new_rows, selector.listed)


@implements(_selector.is_queued, LineState)
def _is_queued(selector: LineState, slot: int) -> bool:
    return selector.settings[0].is_queue & selector.listed[slot]


@implements(_selector.on_birth, LineState)
def _on_birth(selector: LineState, items: Items, stream: int, row: int, slot: int) -> None:
    progress, links = selector.progress[0], selector.links
    if progress.count == 0:
        progress.front = links[slot].older = slot
    front = progress.front
    back = links[front].older
    links[slot].older, links[slot].newer = back, front
    links[back].newer = links[front].older = slot
    selector.listed[slot] = True
    progress.count += 1


@implements(_selector.on_death, LineState)
def _on_death(selector: LineState, items: Items, stream: int, slot: int) -> None:
    if selector.listed[slot]:
        _unlink(selector, slot)


@implements(_selector.restore_selector, LineState)
def _restore_selector(selector: LineState, items: Items) -> None:
    """A walk that first comes back to the front after `count` listed items has met each once."""
    progress, links = selector.progress[0], selector.links
    for slot in range(len(links)):
        listed, alive = selector.listed[slot], items.alive[slot]
        if listed != alive and (listed or not selector.settings[0].is_queue):
            raise ValueError("the items in line are not those that exist")
        progress.count += listed
    slot = progress.front
    if not 0 <= slot < len(links):
        raise ValueError("the front of the line is outside the buffer")
    for left in range(progress.count - 1, -1, -1):
        newer = int(np.int64(links[slot].newer))
        if (
            not selector.listed[slot]
            or newer >= len(links)
            or (newer == progress.front) != (left == 0)
        ):
            raise ValueError("the line of items is broken")
        links[newer].older, slot = slot, newer


@implements(_selector.take_back, LineState)
def _take_back(selector: LineState, items: Items) -> None:
    selector.tentative[0].count = selector.tentative[0].last = 0


@implements(_selector.on_drawn, LineState)
def _on_drawn(selector: LineState, items: Items, slots: np.ndarray) -> None:
    for _ in range(selector.tentative[0].count):
        _unlink(selector, selector.progress[0].front)
    _selector.take_back(selector, items)


@implements(_selector.supply, LineState)
def _supply(selector: LineState, items: Items) -> tuple[int, int]:
    count = max(0, selector.progress[0].count - selector.tentative[0].count)
    return (count, 0) if selector.settings[0].is_queue else (0, count)


@implements(_selector.draw_items, LineState)
def _draw_items(
    selector: LineState, items: Items, rng: np.ndarray, slots: np.ndarray, scratch: np.ndarray
) -> None:
    progress, tentative, links = selector.progress[0], selector.tentative[0], selector.links
    slot = progress.front
    if not selector.settings[0].is_queue:
        for i in range(len(slots)):
            slots[i] = slot = int(links[slot].older)
        return
    slot = tentative.last if tentative.count else int(links[slot].older)
    for i in range(len(slots)):
        slots[i] = slot = int(links[slot].newer)
    tentative.count += len(slots)
    tentative.last = slot
