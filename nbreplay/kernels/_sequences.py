"""The kernels of the `Sequences` view: an item is a window of rows.

Without end flags, a stream is one episode until it is cleared. A batch adds the mask, if there
are any.
"""

from typing import Any, NamedTuple

import numpy as np

from nbreplay.kernels import _view
from nbreplay.kernels._items import Items, extent_of
from nbreplay.kernels._jit import helper, implements
from nbreplay.kernels._memory import (
    CACHE_LINE,
    CHUNK,
    copy_bytes,
    copy_few_bytes,
    prefetch,
    record,
    stack_array,
    zero_bytes,
)
from nbreplay.kernels._ring import (
    Ring,
    append_row,
    decode_rows,
    is_compressed,
    prefetch_records,
    ring_start,
    slot_after,
    slot_of,
    span_bytes,
    write_mask,
)

SETTINGS = record(length=np.int64, period=np.int64, min_length=np.int64)
EPISODE = record(first_row=np.int64, is_open=np.bool_)

# Reads run this many bytes ahead of the copy. Past that, the processor's own prefetch takes over.
_LOOKAHEAD_BYTES = 4096


class SequencesState(NamedTuple):
    settings: np.ndarray  # One SETTINGS.
    end_leaves: np.ndarray  # The leaves that mark an episode's last row.
    episodes: np.ndarray  # An EPISODE for each stream.


@implements(_view.write_step, SequencesState)
def _write_step(
    view: SequencesState,
    ring: Ring,
    counters: Any,
    stream: int,
    sources: np.ndarray,
    step: int,
    how: int,
) -> int:
    episode, row = view.episodes[stream], append_row(ring, stream, sources, step)
    if not episode.is_open:
        episode.first_row, episode.is_open = row, True
    for leaf in view.end_leaves:
        if span_bytes(sources[leaf])[step]:
            _view.close_episode(view, ring, counters, stream)
    return row


@implements(_view.close_episode, SequencesState)
def _close_episode(view: SequencesState, ring: Ring, counters: Any, stream: int) -> None:
    episode = view.episodes[stream]
    if episode.is_open and len(view.end_leaves):
        episode.is_open = False
        counters.episodes += 1


@implements(_view.forget_episode, SequencesState)
def _forget_episode(view: SequencesState, stream: int) -> None:
    view.episodes[stream].is_open = False


@implements(_view.item_rows, SequencesState)
def _item_rows(view: SequencesState, ring: Ring, stream: int) -> tuple[int, int]:
    episode, written = view.episodes[stream], ring.written[stream]
    oldest = max(0, written - ring.geometry[0].rows)
    if episode.is_open:
        return oldest, max(episode.first_row, written - view.settings[0].length + 1)
    return oldest, written


@implements(_view.item_extent, SequencesState)
def _item_extent(view: SequencesState, ring: Ring, stream: int, row: int, slot: int) -> int:
    """A window is settled as soon as it is full or cut short, so it ends at the newest row."""
    settings = view.settings[0]
    extent = min(settings.length, ring.written[stream] - row)
    on_period = (row - view.episodes[stream].first_row) % settings.period == 0
    return extent if on_period and extent >= settings.min_length else 0


@implements(_view.item_steps, SequencesState)
def _item_steps(view: SequencesState, ring: Ring, items: Items, slot: int) -> int:
    return extent_of(items, slot) if len(view.end_leaves) else view.settings[0].length


@implements(_view.restore_view, SequencesState)
def _restore_view(view: SequencesState, ring: Ring, items: Items, stream: int) -> None:
    settings, episode, queue = view.settings[0], view.episodes[stream], items.queues[stream]
    written, reached = ring.written[stream], 0
    if not 0 <= episode.first_row <= written - episode.is_open:
        raise ValueError("the latest episode starts outside its stream's rows")
    shortest = settings.min_length if len(view.end_leaves) else settings.length
    oldest_slot = slot_of(queue.rows, stream, queue.oldest)
    for row in range(queue.oldest, queue.settled):
        slot = slot_after(stream * queue.rows, queue.rows, oldest_slot, row - queue.oldest)
        if items.alive[slot]:
            extent = extent_of(items, slot)
            if not (shortest <= extent <= settings.length and reached <= row + extent <= written):
                raise ValueError("a sequence has a length that its rows cannot give")
            reached = row + extent


@helper
def _read_windows(
    ring: Ring,
    leaf: int,
    slots: np.ndarray,
    steps: np.ndarray,
    unwrapped: np.ndarray,
    target: np.ndarray,
    item: int,
    length: int,
) -> None:
    """A leaf has a column of its own, so a window is one run of bytes, or two at the ring's end."""
    column, rows = ring.columns[leaf], ring.geometry[0].rows
    start, width, window = column.start, column.width, length * column.width
    hinted = min(window, _LOOKAHEAD_BYTES)
    lead = _LOOKAHEAD_BYTES // (hinted + CACHE_LINE)
    for i in range(-lead, len(slots)):
        if lead and i + lead < len(slots):
            at = start + slots[i + lead] * width
            for line in range(at - at % CACHE_LINE, at + hinted, CACHE_LINE):
                prefetch(ring.data, line)
        if i < 0:
            continue
        to, at, filled = (item + i) * window, start + slots[i] * width, unwrapped[i] * width
        copy_few_bytes(target, to, ring.data, at, filled)
        if filled < window:
            wrapped = (steps[i] - unwrapped[i]) * width
            if wrapped:
                copy_bytes(target, to + filled, ring.data, at + filled - rows * width, wrapped)
            zero_bytes(target, to + filled + wrapped, window - filled - wrapped)


@implements(_view.gather_items, SequencesState)
def _gather_items(
    view: SequencesState,
    ring: Ring,
    items: Items,
    slots: np.ndarray,
    targets: np.ndarray,
    item: int,
    n_step: int,
    gamma: float,
) -> None:
    length, rows = view.settings[0].length, ring.geometry[0].rows
    steps, unwrapped = stack_array(CHUNK, np.int64), stack_array(CHUNK, np.int64)
    for i in range(len(slots)):
        steps[i] = _view.item_steps(view, ring, items, slots[i])
        unwrapped[i] = min(steps[i], ring_start(rows, slots[i]) + rows - slots[i])
    for leaf in range(len(ring.columns)):
        target = span_bytes(targets[leaf])
        if len(target) and is_compressed(ring, leaf):
            width = ring.columns[leaf].width
            prefetch_records(ring, leaf, slots)
            for i in range(len(slots)):
                to = (item + i) * length * width
                decode_rows(ring, leaf, slots[i], steps[i], target, to)
                zero_bytes(target, to + steps[i] * width, (length - steps[i]) * width)
        elif len(target):
            _read_windows(ring, leaf, slots, steps, unwrapped, target, item, length)
    if len(view.end_leaves):
        for i in range(len(slots)):
            write_mask(targets[len(ring.columns)], item + i, length, steps[i])
