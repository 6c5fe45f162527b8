"""Turns loaded rows into items, trusting nothing but the cursors, which Python has checked."""

import numpy as np

from nbreplay.kernels import _view
from nbreplay.kernels._engine import Core
from nbreplay.kernels._items import append_item, extent_of
from nbreplay.kernels._jit import inline
from nbreplay.kernels._ring import restore_ring, slot_of


@inline
def restore_items(core: Core, first_rows: np.ndarray) -> None:
    items = core.items
    for stream in range(len(items.queues)):
        queue = items.queues[stream]
        restore_ring(core.ring, stream, first_rows[stream])
        for row in range(first_rows[stream], core.ring.written[stream]):
            slot = slot_of(queue.rows, stream, row)
            if items.alive[slot]:
                if not queue.oldest <= row < queue.settled:
                    raise ValueError("an item starts at a row where none can")
                append_item(items, stream, slot, extent_of(items, slot))
        _view.restore_view(core.view_state, core.ring, items, stream)
        oldest, settled = _view.item_rows(core.view_state, core.ring, stream)
        if queue.oldest < oldest or queue.settled != settled:
            raise ValueError("a stream's cursors disagree with its episode")
