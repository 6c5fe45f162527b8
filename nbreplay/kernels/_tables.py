"""Moves rows between a buffer's rings and a block of bytes, where each row lies whole."""

import numpy as np

from nbreplay.kernels._jit import inline, nogil_kernel
from nbreplay.kernels._memory import bytes_at, copy_bytes, copy_few_bytes, part, record
from nbreplay.kernels._ring import slot_of

SOURCE = record(address=np.int64, stride=np.int64, width=np.int64)


@inline
def _move_run(
    columns: np.ndarray, slot: int, count: int, block: np.ndarray, width: int, into_block: bool
) -> None:
    offset = 0
    for column in columns:
        stride, own = column.stride, column.width
        held = bytes_at(column.address + slot * stride, (count - 1) * stride + own)
        if stride == own == width and into_block:
            copy_bytes(block, 0, held, 0, count * width)
        elif stride == own == width:
            copy_bytes(held, 0, block, 0, count * width)
        elif into_block:
            for i in range(count):
                copy_few_bytes(block, offset + i * width, held, i * stride, own)
        else:
            for i in range(count):
                copy_few_bytes(held, i * stride, block, offset + i * width, own)
        offset += own


@nogil_kernel
def move_rows(
    columns: np.ndarray,
    rows: int,
    pitch: int,
    spans: tuple[np.ndarray, np.ndarray],
    stream: int,
    row: int,
    block: np.ndarray,
    into_block: bool,
) -> None:
    """As many rows as `block` holds, from this one on through each stream's `(firsts, stops)`."""
    firsts, stops = spans
    width, at = 0, 0
    for column in columns:
        width += column.width
    while at + width <= len(block) and stream < len(stops):
        if row >= stops[stream]:
            stream += 1
            row = firsts[min(stream, len(firsts) - 1)]
            continue
        place = slot_of(rows, 0, row)
        count = min(stops[stream] - row, rows - place, (len(block) - at) // width)
        run = part(block, at, count * width)
        _move_run(columns, stream * pitch + place, count, run, width, into_block)
        row, at = row + count, at + len(run)
