"""The kernels of the `Mixture` selector.

A mixture is its first part and the mixture of the rest, down to `NoParts`. So the parts may be of
any classes, and each call to them is still resolved at compile time.
"""

from typing import Any, NamedTuple

import numpy as np

from nbreplay.kernels import _selector
from nbreplay.kernels._items import Items, item_count
from nbreplay.kernels._jit import helper, implements, interface
from nbreplay.kernels._least_chance import least_chance
from nbreplay.kernels._memory import part, record, stack_array
from nbreplay.kernels._prioritized import BY_BUFFER, importance_weights
from nbreplay.kernels._rng import fraction, reserve

MAX_PARTS = 16

# The first part's share of the whole, and how the whole is weighed.
SETTINGS = record(share=np.float64, weighs=np.bool_, beta=np.float64, normalize=np.int64)


class NoParts(NamedTuple):
    pass


class MixtureState(NamedTuple):
    settings: np.ndarray  # One SETTINGS.
    first: Any
    rest: Any


@implements(_selector.largest_priority, MixtureState)
def _largest_priority(mixture: MixtureState) -> float:
    return min(_selector.largest_priority(mixture.first), _selector.largest_priority(mixture.rest))


@implements(_selector.is_queued, MixtureState)
def _is_queued(mixture: MixtureState, slot: int) -> bool:
    return _selector.is_queued(mixture.first, slot) | _selector.is_queued(mixture.rest, slot)


@implements(_selector.on_row, MixtureState)
def _on_row(mixture: MixtureState, items: Items, stream: int, row: int, priority: float) -> None:
    _selector.on_row(mixture.first, items, stream, row, priority)
    _selector.on_row(mixture.rest, items, stream, row, priority)


@implements(_selector.on_birth, MixtureState)
def _on_birth(mixture: MixtureState, items: Items, stream: int, row: int, slot: int) -> None:
    _selector.on_birth(mixture.first, items, stream, row, slot)
    _selector.on_birth(mixture.rest, items, stream, row, slot)


@implements(_selector.on_death, MixtureState)
def _on_death(mixture: MixtureState, items: Items, stream: int, slot: int) -> None:
    _selector.on_death(mixture.first, items, stream, slot)
    _selector.on_death(mixture.rest, items, stream, slot)


@implements(_selector.on_drawn, MixtureState)
def _on_drawn(mixture: MixtureState, items: Items, slots: np.ndarray) -> None:
    _selector.on_drawn(mixture.first, items, slots)
    _selector.on_drawn(mixture.rest, items, slots)


@implements(_selector.take_back, MixtureState)
def _take_back(mixture: MixtureState, items: Items) -> None:
    _selector.take_back(mixture.first, items)
    _selector.take_back(mixture.rest, items)


@implements(_selector.set_priorities, MixtureState)
def _set_priorities(
    mixture: MixtureState, items: Items, slots: np.ndarray, priorities: np.ndarray
) -> None:
    _selector.set_priorities(mixture.first, items, slots, priorities)
    _selector.set_priorities(mixture.rest, items, slots, priorities)


@implements(_selector.set_row_priorities, MixtureState)
def _set_row_priorities(
    mixture: MixtureState, items: Items, slots: np.ndarray, priorities: np.ndarray
) -> None:
    _selector.set_row_priorities(mixture.first, items, slots, priorities)
    _selector.set_row_priorities(mixture.rest, items, slots, priorities)


@implements(_selector.commit, MixtureState)
def _commit(mixture: MixtureState, items: Items) -> None:
    _selector.commit(mixture.first, items)
    _selector.commit(mixture.rest, items)


@implements(_selector.lower_max_priority, MixtureState)
def _lower_max_priority(mixture: MixtureState, items: Items) -> None:
    _selector.lower_max_priority(mixture.first, items)
    _selector.lower_max_priority(mixture.rest, items)


@implements(_selector.restore_selector, MixtureState)
def _restore_selector(mixture: MixtureState, items: Items) -> None:
    _selector.restore_selector(mixture.first, items)
    _selector.restore_selector(mixture.rest, items)


@implements(_selector.supply, NoParts)
def _no_supply(mixture: NoParts, items: Items) -> tuple[int, int]:
    return 0, 0


@implements(_selector.supply, MixtureState)
def _supply(mixture: MixtureState, items: Items) -> tuple[int, int]:
    once, per_batch = _selector.supply(mixture.rest, items)
    if mixture.settings[0].share:
        own = _selector.supply(mixture.first, items)
        return once + own[0], per_batch + own[1]
    return once, per_batch


@implements(_selector.draw_chance, NoParts)
def _no_chance(mixture: NoParts, items: Items, slot: int) -> float:
    return 0.0


@implements(_selector.draw_chance, MixtureState)
def _draw_chance(mixture: MixtureState, items: Items, slot: int) -> float:
    own = mixture.settings[0].share * _selector.draw_chance(mixture.first, items, slot)
    return own + _selector.draw_chance(mixture.rest, items, slot)


@implements(_selector.chance_bounds, NoParts)
def _no_bounds(mixture: NoParts, items: Items, level: int, block: int) -> tuple[float, float]:
    return 0.0, np.inf


@implements(_selector.chance_bounds, MixtureState)
def _chance_bounds(
    mixture: MixtureState, items: Items, level: int, block: int
) -> tuple[float, float]:
    own, own_positive = _selector.chance_bounds(mixture.first, items, level, block)
    if own == np.inf:
        return np.inf, np.inf
    least, positive = _selector.chance_bounds(mixture.rest, items, level, block)
    share = mixture.settings[0].share
    if share:
        least, positive = least + share * own, min(positive, share * own_positive)
    return least, max(least, positive)


@interface
def _list_parts(
    mixture: Any, items: Items, shares: np.ndarray, supplies: np.ndarray, number: int
) -> int:
    """Notes each part's share and supply, from entry `number` on, and returns their number."""
    return number


@implements(_list_parts, MixtureState)
def _list_first_part(
    mixture: MixtureState, items: Items, shares: np.ndarray, supplies: np.ndarray, number: int
) -> int:
    once, per_batch = _selector.supply(mixture.first, items)
    shares[number], supplies[number] = mixture.settings[0].share, once + per_batch
    return _list_parts(mixture.rest, items, shares, supplies, number + 1)


@interface
def _draw_parts(
    mixture: Any,
    items: Items,
    rng: np.ndarray,
    slots: np.ndarray,
    scratch: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Has each part make its count of draws, one part after another."""


@implements(_draw_parts, MixtureState)
def _draw_first_part(
    mixture: MixtureState,
    items: Items,
    rng: np.ndarray,
    slots: np.ndarray,
    scratch: np.ndarray,
    counts: np.ndarray,
) -> None:
    own = counts[0]
    if own:
        _selector.draw_items(mixture.first, items, rng, part(slots, 0, own), part(scratch, 0, own))
    later_slots, later_counts = part(slots, own, len(slots) - own), part(counts, 1, len(counts) - 1)
    _draw_parts(mixture.rest, items, rng, later_slots, scratch, later_counts)


@helper
def _pick_parts(
    numbers: np.uint64,
    shares: np.ndarray,
    supplies: np.ndarray,
    picks: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Picks a part for each draw, among those with supply left, and counts each part's draws."""
    ends, first = stack_array(MAX_PARTS, np.float64), 0
    for number in range(len(shares)):
        counts[number] = 0
    while first < len(picks):
        total, last = 0.0, 0
        for number in range(len(shares)):
            if shares[number] and counts[number] < supplies[number]:
                total, last = total + shares[number], number
            ends[number] = total
        for i in range(first, len(picks)):
            point, pick = fraction(numbers, i) * total, 0
            for number in range(last):
                pick += ends[number] <= point
            picks[i], first = pick, i + 1
            counts[pick] += 1
            if counts[pick] == supplies[pick]:
                break


@implements(_selector.draw_items, MixtureState)
def _draw_items(
    mixture: MixtureState, items: Items, rng: np.ndarray, slots: np.ndarray, scratch: np.ndarray
) -> None:
    """Each part draws its own in one go, and they are then dealt to the places that picked it."""
    shares, supplies = stack_array(MAX_PARTS, np.float64), stack_array(MAX_PARTS, np.int64)
    shares = part(shares, 0, _list_parts(mixture, items, shares, supplies, 0))
    counts, numbers = stack_array(MAX_PARTS, np.int64), reserve(rng, len(slots))
    _pick_parts(numbers, shares, supplies, slots, counts)
    _draw_parts(mixture, items, rng, slots, scratch, counts)
    for i in range(len(slots)):
        scratch[i] = slots[i]
    # The same picks again, as there was no room to keep them.
    _pick_parts(numbers, shares, supplies, slots, counts)
    nexts = stack_array(MAX_PARTS, np.int64)
    for number in range(len(shares)):
        nexts[number] = nexts[number - 1] + counts[number - 1] if number else 0
    for i in range(len(slots)):
        pick = slots[i]
        slots[i] = int(scratch[nexts[pick]])
        nexts[pick] += 1


@implements(_selector.weigh_items, MixtureState)
def _weigh_items(
    mixture: MixtureState,
    items: Items,
    slots: np.ndarray,
    weights: np.ndarray,
    batch_size: int,
    beta: float,
) -> None:
    settings = mixture.settings[0]
    if not settings.weighs:
        _selector.weigh_items(NoParts(), items, slots, weights, batch_size, beta)
        return
    for i in range(len(slots)):
        weights[i] = _selector.draw_chance(mixture, items, slots[i])
    least = least_chance(mixture, items) if settings.normalize == BY_BUFFER else 0.0
    beta = beta if beta >= 0.0 else settings.beta
    importance_weights(
        weights, batch_size, settings.normalize, least, 1.0 / item_count(items), beta
    )
