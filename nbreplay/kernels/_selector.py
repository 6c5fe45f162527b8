"""What the engine asks of a selector. Each is chosen by the class of the selector's state.

The defaults suit a selector that keeps no state of its own.
"""

from typing import Any

import numpy as np

from nbreplay.kernels._items import Items
from nbreplay.kernels._jit import interface


@interface
def largest_priority(selector: Any) -> float:
    """Priorities above this are refused."""
    return 1.7976931348623157e308


@interface
def on_row(selector: Any, stream: int, row: int, priority: float) -> None:
    """A step was stored at `row`. Its priority is NaN if none was given."""


@interface
def on_birth(selector: Any, stream: int, row: int, slot: int) -> None:
    """An item came to exist."""


@interface
def on_death(selector: Any, slot: int) -> None:
    """An item ceased to exist."""


@interface
def on_drawn(selector: Any, slots: np.ndarray) -> None:
    """All the batches of a call have been drawn."""


@interface
def set_priorities(selector: Any, slots: np.ndarray, priorities: np.ndarray) -> None:
    """Applies at most CHUNK checked priorities in order, skipping DEAD slots."""


@interface
def commit(selector: Any) -> None:
    """Finishes the work that the calls above put off. It ends every operation that made them."""


@interface
def lower_max_priority(selector: Any) -> None:
    """Forgets the priorities that no live item has."""


@interface
def draw_items(
    selector: Any,
    items: Items,
    rng: np.ndarray,
    slots: np.ndarray,
    weights: np.ndarray,
    beta: float,
) -> None:
    """Draws one batch from at least one item. A `beta` of NaN means the selector's own."""
    raise NotImplementedError


@interface
def draw_chance(selector: Any, items: Items, slot: int) -> float:
    """The probability that one draw gives this live item."""
    raise NotImplementedError
