"""The kernels of the `Uniform` selector."""

from typing import Any, NamedTuple

import numpy as np

from nbreplay.kernels import _selector
from nbreplay.kernels._items import Items, item_count, ranks_to_slots
from nbreplay.kernels._jit import helper, implements
from nbreplay.kernels._rng import fraction, reserve


class UniformState(NamedTuple):
    pass


@helper
def draw_evenly(items: Items, rng: np.ndarray, slots: np.ndarray) -> None:
    count, numbers = item_count(items), reserve(rng, len(slots))
    for i in range(len(slots)):
        slots[i] = int(fraction(numbers, i) * count)
    ranks_to_slots(items, slots)


@implements(_selector.draw_items, UniformState)
def _draw_items(
    selector: Any, items: Items, rng: np.ndarray, slots: np.ndarray, scratch: np.ndarray
) -> None:
    draw_evenly(items, rng, slots)


@implements(_selector.draw_chance, UniformState)
def _draw_chance(selector: Any, items: Items, slot: int) -> float:
    return 1.0 / item_count(items)


@implements(_selector.chance_bounds, UniformState)
def _chance_bounds(selector: Any, items: Items, level: int, block: int) -> tuple[float, float]:
    return 1.0 / item_count(items), 1.0 / item_count(items)
