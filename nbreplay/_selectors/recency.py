"""Draws by age."""

import dataclasses
import reprlib
from typing import Any

import numpy as np

from nbreplay._schema import options
from nbreplay._schema.casting import as_array, number_kind
from nbreplay._selectors.base import ItemSpace, Selector
from nbreplay._storage.base import filled, records, zeros
from nbreplay._storage.kept import Kept
from nbreplay.kernels._recency import AGES, SETTINGS, RecencyState
from nbreplay.kernels._tree import MAX_MASS, tree_length


def age_masses(name: str, weights: Any) -> np.ndarray:
    given = as_array(weights, name)
    if number_kind(given.dtype) in (None, "c"):
        raise TypeError(f"{name}: expected real numbers, got {reprlib.repr(weights)}")
    if given.ndim != 1:
        raise ValueError(f"{name}: expected one for each age, got shape {given.shape}")
    with np.errstate(over="ignore"):
        masses = given.astype(np.float64)
    if len(faults := np.flatnonzero(~((masses >= 0) & (masses <= MAX_MASS)))):
        raise ValueError(
            f"{name}: expected numbers from 0 to {MAX_MASS}, got {given[faults[0]]} "
            f"at age {faults[0]}"
        )
    if not masses.any():
        raise ValueError(f"{name}: expected at least one above 0, got {reprlib.repr(weights)}")
    return masses


@dataclasses.dataclass(frozen=True)
class Recency(Selector):
    """Draws by age, which is the number of newer items in an item's own stream.

    Args:
        weights: The mass of each age, newest first. Older items have none.
        exponent: Without `weights`, an item's mass is (age + 1) ** -exponent.
    """

    __module__ = "nbreplay"

    weights: Any = None
    _: dataclasses.KW_ONLY
    exponent: float = 1.0

    def __post_init__(self) -> None:
        options.settle(self, exponent=options.real("exponent", self.exponent))
        if self.weights is not None:
            options.settle(self, weights=tuple(age_masses("weights", self.weights).tolist()))
            if self.exponent != 1.0:
                raise ValueError(f"exponent: expected none beside weights, got {self.exponent}")

    def __repr__(self) -> str:
        if self.weights is None:
            return f"Recency(exponent={self.exponent})"
        return f"Recency(weights={reprlib.repr(self.weights)})"

    def _plan(self, space: ItemSpace) -> RecencyState:
        given = 0 if self.weights is None else min(len(self.weights), space.rows)
        return RecencyState(
            settings=records(SETTINGS, dict(exponent=self.exponent)),
            most_items=zeros(1, np.int64),
            table=filled(2 * given, AGES, self._fill_table),
            sums=filled((given or space.rows) + 1, np.float64, self._fill_sums),
            tree=zeros(tree_length(space.streams), np.float64, [space.streams]),
        )

    def _kept(self, state: RecencyState, space: ItemSpace) -> Kept:
        return Kept(whole={"most_items": state.most_items})

    def _fill_table(self, table: np.ndarray) -> None:
        given = len(table) // 2
        masses = np.array((self.weights or ())[:given])
        for name, leaves in (
            ("least", masses),
            ("least_positive", np.where(masses, masses, np.inf)),
        ):
            heap, done = table[name], given
            heap[given:] = leaves
            while done > 1:
                first = (done + 1) // 2
                heap[first:done] = heap[2 * first : 2 * done].reshape(-1, 2).min(axis=1)
                done = first

    def _fill_sums(self, sums: np.ndarray) -> None:
        """In place, as the table is as long as a ring."""
        masses = sums[1:]
        if self.weights is None:
            masses[:] = 1.0
            with np.errstate(under="ignore"):
                np.power(np.cumsum(masses, out=masses), -self.exponent, out=masses)
        else:
            masses[:] = self.weights[: len(masses)]
        np.cumsum(masses, out=masses)
