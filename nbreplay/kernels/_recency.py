"""The kernels of the `Recency` selector.

Every item's age changes with each birth, so no mass is stored for an item. A stream of n items
has the mass of the ages below n. A draw picks a stream by that, and then an age.
"""

from typing import NamedTuple

import numpy as np

from nbreplay.kernels import _selector
from nbreplay.kernels._items import Items, item_count, items_before, place_of, rows_from_oldest
from nbreplay.kernels._jit import helper, implements, inline
from nbreplay.kernels._memory import CHUNK, part, prefetch, record, stack_array
from nbreplay.kernels._power import power
from nbreplay.kernels._rng import fraction, reserve
from nbreplay.kernels._tree import LEAVES, find_leaves, refresh_ancestors, total_mass
from nbreplay.kernels._tree_node import FANOUT_BITS
from nbreplay.kernels._uniform import draw_evenly

SETTINGS = record(exponent=np.float64)
AGES = record(least=np.float64, least_positive=np.float64)  # Of the masses of a range of ages.


class RecencyState(NamedTuple):
    settings: np.ndarray  # One SETTINGS.
    most_items: np.ndarray  # One int64: the most that any stream has held.
    # A binary heap of AGES, whose second half is the given weights. Empty for the power law.
    table: np.ndarray
    sums: np.ndarray  # Entry n is the mass of the ages below n.
    tree: np.ndarray  # Of the streams' masses.


@inline
def _mass_at(selector: RecencyState, age: int) -> float:
    if len(selector.table) == 0:
        return power(1.0 / (age + 1), selector.settings[0].exponent)
    given = len(selector.table) // 2
    return selector.table[given + age].least if 0 <= age < given else 0.0


@helper
def _recount(selector: RecencyState, items: Items, stream: int) -> None:
    count = items.queues[stream].count
    selector.most_items[0] = max(selector.most_items[0], count)
    selector.tree[LEAVES + stream] = selector.sums[max(0, min(count, len(selector.sums) - 1))]
    leaves = stack_array(1, np.int64)
    leaves[0] = stream
    refresh_ancestors(selector.tree, leaves)


@implements(_selector.on_birth, RecencyState)
def _on_birth(selector: RecencyState, items: Items, stream: int, row: int, slot: int) -> None:
    _recount(selector, items, stream)


@implements(_selector.on_death, RecencyState)
def _on_death(selector: RecencyState, items: Items, stream: int, slot: int) -> None:
    _recount(selector, items, stream)


@implements(_selector.restore_selector, RecencyState)
def _restore_selector(selector: RecencyState, items: Items) -> None:
    for stream in range(len(items.queues)):
        if not items.queues[stream].count <= selector.most_items[0] <= items.queues[stream].rows:
            raise ValueError("the most items that a stream has held is impossible")
        _recount(selector, items, stream)


@helper
def _find_ages(sums: np.ndarray, points: np.ndarray, ages: np.ndarray) -> None:
    """The last age whose sum is at most each point. All bisect together, so misses overlap."""
    for i in range(len(points)):
        ages[i] = 0
    candidates = len(sums) - 1
    while candidates > 1:
        half = candidates >> 1
        candidates -= half
        for i in range(len(points)):
            age = np.uint64(ages[i])
            ages[i] += half * (sums[age + np.uint64(half)] <= points[i])


@implements(_selector.draw_items, RecencyState)
def _draw_items(
    selector: RecencyState, items: Items, rng: np.ndarray, slots: np.ndarray, points: np.ndarray
) -> None:
    total = total_mass(selector.tree)
    if total == 0.0:
        draw_evenly(items, rng, slots)
        return
    for_streams, for_ages = reserve(rng, len(slots)), reserve(rng, len(slots))
    for i in range(len(slots)):
        points[i] = fraction(for_streams, i) * total
    find_leaves(selector.tree, points, slots)
    for i in range(len(slots)):
        mass = selector.tree[LEAVES + slots[i]]
        point = fraction(for_ages, i) * mass
        points[i] = point if point < mass else 0.0  # A subnormal product can round up.
    ages = stack_array(CHUNK, np.int64)
    for first in range(0, len(slots), CHUNK):
        found = part(slots, first, min(CHUNK, len(slots) - first))
        _find_ages(selector.sums, part(points, first, len(found)), ages)
        for i in range(len(found)):
            found[i] = place_of(items, found[i], items.queues[found[i]].count - 1 - ages[i])
            prefetch(items.order, found[i])
        for i in range(len(found)):
            found[i] = items.order[found[i]]


@implements(_selector.draw_chance, RecencyState)
def _draw_chance(selector: RecencyState, items: Items, slot: int) -> float:
    total = total_mass(selector.tree)
    if total == 0.0:
        return 1.0 / item_count(items)
    stream = slot // items.queues[0].rows
    older = items_before(items, stream, rows_from_oldest(items, stream, slot))
    return _mass_at(selector, items.queues[stream].count - 1 - older) / total


@inline
def _ages_in(selector: RecencyState, items: Items, first: int, stop: int) -> tuple[int, int]:
    """A range that holds the age of every item from slot `first` to `stop`."""
    rows = items.queues[0].rows
    stream = first // rows
    if stop > (stream + 1) * rows:
        return 0, selector.most_items[0]
    count, distance = items.queues[stream].count, rows_from_oldest(items, stream, first)
    if distance + stop - first > rows:
        return 0, count
    through = items_before(items, stream, distance + stop - first)
    return count - through, count - items_before(items, stream, distance)


@inline
def _least_given(table: np.ndarray, youngest: int, past: int) -> tuple[float, float]:
    """The least of the weights of these ages, and the least above 0."""
    given = len(table) // 2
    least, positive = 0.0 if past > given else np.inf, np.inf
    low, high = given + max(youngest, 0), given + min(past, given)
    while low < high:
        for node, is_edge in ((low, low & 1), (high - 1, high & 1)):
            if is_edge:
                least = min(least, table[node].least)
                positive = min(positive, table[node].least_positive)
        low, high = (low + 1) >> 1, high >> 1
    return least, positive


@implements(_selector.chance_bounds, RecencyState)
def _chance_bounds(
    selector: RecencyState, items: Items, level: int, block: int
) -> tuple[float, float]:
    total, size = total_mass(selector.tree), 1 << (FANOUT_BITS * level)
    if total == 0.0:
        return 1.0 / item_count(items), 1.0 / item_count(items)
    stop = min((block + 1) * size, len(items.alive))
    youngest, past = _ages_in(selector, items, block * size, stop)
    if past <= max(youngest, 0):
        return np.inf, np.inf
    if len(selector.table):
        least, positive = _least_given(selector.table, youngest, past)
    else:
        least = positive = _mass_at(selector, past - 1)
    return least / total, positive / total
