"""The steps that DreamerV3's items hold: their ids, and the memory of `kernels._shared_steps`."""

import collections
import itertools
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbreplay._schema.casting import as_array
from nbreplay.compat._keys import FIRST_CAPACITY
from nbreplay.kernels import _shared_steps
from nbreplay.kernels._shared_steps import HOLD, ITEM, Holdings

MAX_HOLDS = 2**31 - 1

_UNKNOWN = -1
# Items' runs of holds are reused only at the same length, which is all that DreamerV3 has. Rounding
# longer ones up to this many bits keeps the spare runs bounded where lengths vary.
_LENGTH_BITS = 7


def step_ids(stepids: Any) -> list[bytes]:
    if isinstance(stepids, Sequence) and not isinstance(stepids, bytes | str):
        ids = [i.tobytes() if isinstance(i, np.ndarray) else i for i in stepids]
        if all(isinstance(i, bytes) for i in ids):
            return ids
    elif hasattr(stepids, "shape"):
        rows = as_array(stepids, "stepids")
        if rows.ndim == 2 and rows.dtype == np.uint8 and rows.shape[1]:
            return np.ascontiguousarray(rows).view(f"V{rows.shape[1]}")[:, 0].tolist()
        got = f"{rows.dtype} of shape {rows.shape}"
        raise ValueError(f"stepids: expected a uint8 array with a row for each step, got {got}")
    raise TypeError(
        f"stepids: expected a sequence of bytes or a uint8 array, got {reprlib.repr(stepids)}"
    )


def _run_length(length: int) -> int:
    spare_bits = max(0, length.bit_length() - _LENGTH_BITS)
    return -(-length >> spare_bits) << spare_bits


def _with_room(array: np.ndarray, length: int) -> np.ndarray:
    if length <= len(array):
        return array
    grown = np.zeros(length + length // 2, array.dtype)
    grown[: len(array)] = array
    return grown


class SharedSteps:
    """A step exists while some item holds it."""

    def __init__(self, initial_mass: float, maxfrac: float) -> None:
        self._initial_mass, self._maxfrac = initial_mass, maxfrac
        self._numbers: dict[bytes, int] = {}
        self._ids: list[bytes] = []
        self._free_steps: list[int] = []
        self._free_runs: dict[int, list[int]] = collections.defaultdict(list)
        self._holds_used = 1
        kinds = ITEM, np.int64, HOLD, np.float64, np.int32
        self._holdings = Holdings(*(np.zeros(FIRST_CAPACITY, kind) for kind in kinds))

    def _make_room(self, item: int, length: int) -> None:
        holds = self._holds_used + (0 if self._free_runs.get(length) else length)
        if holds > MAX_HOLDS:
            raise ValueError(f"stepids: expected at most {MAX_HOLDS:,} over all items, got more")
        arrays, steps = self._holdings, len(self._ids) + length
        if item >= len(arrays.items) or holds > len(arrays.holds) or steps > len(arrays.masses):
            lengths = item + 1, item + 1, holds, steps, steps
            self._holdings = Holdings(*map(_with_room, arrays, lengths))

    def _number(self, step_id: bytes) -> int:
        if (number := self._numbers.get(step_id)) is None:
            if self._free_steps:
                self._ids[number := self._free_steps.pop()] = step_id
            else:
                number = len(self._ids)
                self._ids.append(step_id)
            self._numbers[step_id], self._holdings.masses[number] = number, self._initial_mass
        return number

    def run_of(self, item: int) -> tuple[int, int]:
        """An item's first hold, and their number."""
        return self._holdings.items[item].item()[:2]

    def hold(self, item: int, ids: list[bytes]) -> float:
        """Returns the item's mass. Whatever it held before is still to be released."""
        length = _run_length(len(ids))
        self._make_room(item, length)
        steps = list(map(self._numbers.get, ids))
        if None in steps:
            place = steps.index(None)
            steps[place:] = map(self._number, ids[place:])
        if free := self._free_runs.get(length):
            first = free.pop()
        else:
            first, self._holds_used = self._holds_used, self._holds_used + length
        numbers = np.array(steps, np.int64)
        return _shared_steps.link(self._holdings, item, first, numbers, self._maxfrac)

    def release(self, first: int, length: int) -> None:
        released = np.empty(length, np.int64)
        count = _shared_steps.unlink(self._holdings, first, length, released)
        for number in released[:count].tolist():
            del self._numbers[self._ids[number]]
            self._free_steps.append(number)
        self._free_runs[_run_length(length)].append(first)

    def renumber(self, old: int, new: int) -> None:
        _shared_steps.renumber(self._holdings, old, new)

    def set_masses(self, tree: np.ndarray, ids: list[bytes], masses: np.ndarray) -> None:
        """Steps that no item holds are ignored."""
        numbers = map(self._numbers.get, ids, itertools.repeat(_UNKNOWN))
        steps = np.fromiter(numbers, np.int64, len(ids))
        _shared_steps.set_steps(self._holdings, tree, steps, masses, self._maxfrac)

    def set_item(self, tree: np.ndarray, item: int, mass: float) -> None:
        first, length = self.run_of(item)
        steps = self._holdings.holds["step"][first : first + length].astype(np.int64)
        _shared_steps.set_steps(self._holdings, tree, steps, np.full(length, mass), self._maxfrac)
