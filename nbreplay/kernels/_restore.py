"""Turns loaded rows into items, trusting nothing but the cursors, which Python has checked."""

import numpy as np

from nbreplay.kernels import _view
from nbreplay.kernels._engine import Core
from nbreplay.kernels._items import enlist_items
from nbreplay.kernels._jit import inline
from nbreplay.kernels._ring import restore_ring, slot_of


@inline
def restore_items(core: Core, first_rows: np.ndarray) -> None:
    items = core.items
    for stream in range(len(items.queues)):
        queue, written = items.queues[stream], core.ring.written[stream]
        restore_ring(core.ring, stream, first_rows[stream])
        enlist_items(items, stream)
        for first, stop in ((first_rows[stream], queue.oldest), (queue.settled, written)):
            for row in range(first, stop):
                if items.alive[slot_of(queue.rows, stream, row)]:
                    raise ValueError("an item starts at a row where none can")
        _view.restore_view(core.view_state, core.ring, items, stream)
        oldest, settled = _view.item_rows(core.view_state, core.ring, stream)
        if queue.oldest < oldest or queue.settled != settled:
            raise ValueError("a stream's cursors disagree with its episode")
