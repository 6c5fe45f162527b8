"""The kernels of the `Prioritized` selector, for items that span several rows.

Each row has a mass, and an item's is a blend of the largest and the mean of those in its extent.
Draws are `_prioritized`'s, from a tree of the items' masses.
"""

from typing import NamedTuple

import numpy as np

from nbreplay.kernels import _selector
from nbreplay.kernels._items import Items, row_of
from nbreplay.kernels._jit import helper, implements, inline
from nbreplay.kernels._memory import part, record
from nbreplay.kernels._prioritized import (
    INFINITE_MASS,
    PrioritizedState,
    mass_of,
    note_given,
    row_mass,
    set_mass,
)
from nbreplay.kernels._ring import ring_start, slot_after, slot_of

SETTINGS = record(maxfrac=np.float64, waiting_count=np.int64)
STREAM = record(written=np.int64, first_unweighed=np.int64, is_waiting=np.bool_)


class RowPrioritiesState(NamedTuple):
    by_item: PrioritizedState
    settings: np.ndarray  # One SETTINGS.
    masses: np.ndarray  # One for each slot's row.
    streams: np.ndarray  # A STREAM for each.
    waiting: np.ndarray  # The streams whose newest items have no mass yet.
    scratch: np.ndarray  # Two float64 for each row of the longest extent.


@inline
def _blend(maxfrac: float, total: float, largest: float, extent: int) -> float:
    if largest >= INFINITE_MASS:
        return INFINITE_MASS
    return min(largest, maxfrac * largest + (1.0 - maxfrac) * (total / extent))


@helper
def _reweigh(
    selector: RowPrioritiesState, items: Items, stream: int, changed: int, stop: int, first: int
) -> None:
    """Recomputes the items that start from row `first` to `stop`, and reach row `changed`.

    Their windows only move forwards. So each is the part before a pivot, summed backwards once
    for all, and the part after, summed as it comes: linear work, and no subtraction to drift.
    """
    queue, masses, maxfrac = items.queues[stream], selector.masses, selector.settings[0].maxfrac
    rows, start, first = queue.rows, stream * queue.rows, max(first, queue.oldest)
    slot = slot_of(rows, stream, first)
    base = pivot = end = first
    total = largest = 0.0
    for row in range(first, min(stop, queue.settled)):
        extent = int(items.extents[slot]) * items.alive[slot]
        if extent and row + extent > changed:
            if row >= pivot:
                total = largest = 0.0
                for k in range(extent - 1, -1, -1):
                    mass = masses[slot_after(start, rows, slot, k)]
                    total, largest = total + mass, max(largest, mass)
                    selector.scratch[2 * k], selector.scratch[2 * k + 1] = total, largest
                base, pivot, end, total, largest = row, row + extent, row + extent, 0.0, 0.0
            while end < row + extent:
                mass = masses[slot_after(start, rows, slot, end - row)]
                total, largest, end = total + mass, max(largest, mass), end + 1
            before = part(selector.scratch, 2 * (row - base), 2)
            mass = _blend(maxfrac, before[0] + total, max(before[1], largest), extent)
            set_mass(selector.by_item, items, slot, mass)
        slot = slot_after(start, rows, slot, 1)


@helper
def _set_rows(selector: RowPrioritiesState, items: Items, slot: int, masses: np.ndarray) -> None:
    """Gives these masses to the rows from `slot` on, and reweighs every item that holds one."""
    rows = items.queues[0].rows
    start = ring_start(rows, slot)
    for k in range(len(masses)):
        selector.masses[slot_after(start, rows, slot, k)] = masses[k]
    stream = start // rows
    row = row_of(items, stream, slot)
    _reweigh(selector, items, stream, row, row + len(masses), row - items.queues[0].span + 1)


@implements(_selector.largest_priority, RowPrioritiesState)
def _largest_priority(selector: RowPrioritiesState) -> float:
    return _selector.largest_priority(selector.by_item)


@implements(_selector.on_row, RowPrioritiesState)
def _on_row(
    selector: RowPrioritiesState, items: Items, stream: int, row: int, priority: float
) -> None:
    slot = slot_of(items.queues[stream].rows, stream, row)
    selector.masses[slot] = row_mass(selector.by_item, priority)
    selector.streams[stream].written = row + 1


@implements(_selector.on_birth, RowPrioritiesState)
def _on_birth(selector: RowPrioritiesState, items: Items, stream: int, row: int, slot: int) -> None:
    """A call's new items are weighed together, so that each row is read twice at most."""
    settings, own = selector.settings[0], selector.streams[stream]
    count = settings.waiting_count
    if not own.is_waiting and count < len(selector.waiting):
        own.is_waiting, own.first_unweighed = True, row
        selector.waiting[count] = stream
        settings.waiting_count = count + 1


@implements(_selector.on_death, RowPrioritiesState)
def _on_death(selector: RowPrioritiesState, items: Items, stream: int, slot: int) -> None:
    set_mass(selector.by_item, items, slot, 0.0)


@implements(_selector.on_drawn, RowPrioritiesState)
def _on_drawn(selector: RowPrioritiesState, items: Items, slots: np.ndarray) -> None:
    if selector.by_item.settings[0].zero_on_sample:
        for slot in slots:
            masses = part(selector.scratch, 0, int(items.extents[slot]))
            for k in range(len(masses)):
                masses[k] = 0.0
            _set_rows(selector, items, slot, masses)


@implements(_selector.set_priorities, RowPrioritiesState)
def _set_priorities(
    selector: RowPrioritiesState, items: Items, slots: np.ndarray, priorities: np.ndarray
) -> None:
    _selector.set_priorities(selector.by_item, items, slots, priorities)


@implements(_selector.set_row_priorities, RowPrioritiesState)
def _set_row_priorities(
    selector: RowPrioritiesState, items: Items, slot: int, priorities: np.ndarray
) -> None:
    alpha, eps = selector.by_item.settings[0].alpha, selector.by_item.settings[0].eps
    masses = part(selector.scratch, 0, len(priorities))
    for k in range(len(masses)):
        masses[k] = mass_of(priorities[k], alpha, eps)
    for mass in masses:
        note_given(selector.by_item, mass)
    _set_rows(selector, items, slot, masses)


@implements(_selector.commit, RowPrioritiesState)
def _commit(selector: RowPrioritiesState, items: Items) -> None:
    settings = selector.settings[0]
    for stream in part(selector.waiting, 0, settings.waiting_count):
        own = selector.streams[stream]
        _reweigh(selector, items, stream, own.first_unweighed, own.written, own.first_unweighed)
        own.is_waiting = False
    settings.waiting_count = 0
    _selector.commit(selector.by_item, items)


@implements(_selector.lower_max_priority, RowPrioritiesState)
def _lower_max_priority(selector: RowPrioritiesState, items: Items) -> None:
    _selector.lower_max_priority(selector.by_item, items)
    for stream in range(len(items.queues)):
        queue = items.queues[stream]
        for row in range(queue.oldest, selector.streams[stream].written):
            note_given(selector.by_item, selector.masses[slot_of(queue.rows, stream, row)])


@implements(_selector.draw_items, RowPrioritiesState)
def _draw_items(
    selector: RowPrioritiesState,
    items: Items,
    rng: np.ndarray,
    slots: np.ndarray,
    scratch: np.ndarray,
) -> None:
    _selector.draw_items(selector.by_item, items, rng, slots, scratch)


@implements(_selector.weigh_items, RowPrioritiesState)
def _weigh_items(
    selector: RowPrioritiesState, items: Items, slots: np.ndarray, weights: np.ndarray, beta: float
) -> None:
    _selector.weigh_items(selector.by_item, items, slots, weights, beta)


@implements(_selector.draw_chance, RowPrioritiesState)
def _draw_chance(selector: RowPrioritiesState, items: Items, slot: int) -> float:
    return _selector.draw_chance(selector.by_item, items, slot)


@implements(_selector.chance_bounds, RowPrioritiesState)
def _chance_bounds(
    selector: RowPrioritiesState, items: Items, level: int, block: int
) -> tuple[float, float]:
    return _selector.chance_bounds(selector.by_item, items, level, block)
