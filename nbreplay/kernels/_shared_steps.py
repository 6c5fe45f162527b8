"""Items that hold any steps at all, for `nbreplay.compat.dreamer`, which checks and allocates.

An item has a run of `holds`, one for each of its steps. The holds on one step are also linked in a
list, which is how a step finds its items. An item's number is its leaf in a sum tree.
"""

from typing import NamedTuple

import numpy as np

from nbreplay.kernels._jit import helper, inline, kernel
from nbreplay.kernels._memory import part, prefetch, record
from nbreplay.kernels._row_priorities import blend, larger
from nbreplay.kernels._tree import LEAVES, refresh_ancestors

NO_HOLD = 0  # The first entry of `holds` is not used, so that zeros are empty lists.

ITEM = record(first_hold=np.int32, length=np.int32, is_stale=np.bool_)
HOLD = record(step=np.int32, holder=np.int32, older=np.int32, newer=np.int32)


class Holdings(NamedTuple):
    items: np.ndarray  # An ITEM for each.
    stale: np.ndarray  # Room for an int64 for each item.
    holds: np.ndarray  # HOLDs.
    masses: np.ndarray  # A float64 for each step.
    newest: np.ndarray  # For each step, the int32 at the head of its list of holds.


@inline
def _mass_of(holdings: Holdings, item: int, maxfrac: float) -> float:
    own, total, largest = holdings.items[item], 0.0, 0.0
    for hold in part(holdings.holds, own.first_hold, own.length):
        mass = holdings.masses[np.uint64(hold.step)]
        total, largest = total + mass, larger(largest, mass)
    return blend(maxfrac, total, largest, own.length)


@kernel
def link(holdings: Holdings, item: int, first: int, steps: np.ndarray, maxfrac: float) -> float:
    """Has an item hold these steps, in the holds from `first` on, and returns its mass."""
    holdings.items[item].first_hold, holdings.items[item].length = first, len(steps)
    for i in range(len(steps)):
        hold, older = holdings.holds[first + i], holdings.newest[steps[i]]
        hold.step, hold.holder, hold.older, hold.newer = steps[i], item, older, NO_HOLD
        holdings.holds[older].newer = holdings.newest[steps[i]] = first + i
    return _mass_of(holdings, item, maxfrac)


@kernel
def unlink(holdings: Holdings, first: int, length: int, released: np.ndarray) -> int:
    """Ends a run of holds. Lists the steps that nothing holds any more, and counts them."""
    holds, count = holdings.holds, 0
    for hold in part(holds, first, length):
        holds[hold.older].newer = hold.newer
        if hold.newer != NO_HOLD:
            holds[hold.newer].older = hold.older
        else:
            holdings.newest[hold.step] = hold.older
            if hold.older == NO_HOLD:
                released[count] = hold.step
                count += 1
    return count


@kernel
def renumber(holdings: Holdings, old: int, new: int) -> None:
    first, length = holdings.items[old].first_hold, holdings.items[old].length
    holdings.items[new].first_hold, holdings.items[new].length = first, length
    for hold in part(holdings.holds, first, length):
        hold.holder = new


@helper
def _list_holders(holdings: Holdings, cursors: np.ndarray) -> int:
    """Walks the lists that start at `cursors` all together, so that their cache misses overlap."""
    count, walking = 0, len(cursors)
    while walking:
        kept = 0
        for i in range(walking):
            hold = holdings.holds[np.uint64(cursors[i])]
            item = holdings.items[np.uint64(hold.holder)]
            if not item.is_stale:
                item.is_stale, holdings.stale[count] = True, hold.holder
                count += 1
            prefetch(holdings.holds, hold.older)
            cursors[kept] = hold.older
            kept += hold.older != NO_HOLD
        walking = kept
    return count


@kernel
def set_steps(
    holdings: Holdings, tree: np.ndarray, steps: np.ndarray, masses: np.ndarray, maxfrac: float
) -> None:
    """Sets the steps that are not negative, and reweighs their items. It uses up `steps`."""
    held = 0
    for i in range(len(steps)):
        if steps[i] >= 0 and holdings.newest[steps[i]] != NO_HOLD:
            holdings.masses[steps[i]] = masses[i]
            steps[held] = holdings.newest[steps[i]]
            held += 1
    stale = part(holdings.stale, 0, _list_holders(holdings, part(steps, 0, held)))
    for item in stale:
        holdings.items[item].is_stale = False
        tree[LEAVES + item] = _mass_of(holdings, item, maxfrac)
    refresh_ancestors(tree, stale)
