"""Draws by age."""

import dataclasses
import reprlib
from typing import Any

import numpy as np

from nbreplay._schema import options
from nbreplay._schema.casting import as_array, number_kind
from nbreplay._selectors.base import ItemSpace, Selector
from nbreplay._storage.base import filled, records, zeros
from nbreplay.kernels._recency import AGE, SETTINGS, RecencyState
from nbreplay.kernels._tree import MAX_MASS, tree_length


def _checked_weights(weights: Any) -> tuple[float, ...]:
    given = as_array(weights, "weights")
    if number_kind(given.dtype) in (None, "c"):
        raise TypeError(f"weights: expected real numbers, got {reprlib.repr(weights)}")
    if given.ndim != 1:
        raise ValueError(f"weights: expected one for each age, got shape {given.shape}")
    with np.errstate(over="ignore"):
        masses = given.astype(np.float64)
    if len(faults := np.flatnonzero(~((masses >= 0) & (masses <= MAX_MASS)))):
        raise ValueError(
            f"weights: expected numbers from 0 to {MAX_MASS}, got {given[faults[0]]} "
            f"at age {faults[0]}"
        )
    if not masses.any():
        raise ValueError(f"weights: expected at least one above 0, got {reprlib.repr(weights)}")
    return tuple(masses.tolist())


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
            options.settle(self, weights=_checked_weights(self.weights))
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
            table=filled(given, AGE, self._fill_table),
            sums=filled((given or space.rows) + 1, np.float64, self._fill_sums),
            tree=zeros(tree_length(space.streams), np.float64, [space.streams]),
        )

    def _fill_table(self, table: np.ndarray) -> None:
        masses = np.array((self.weights or ())[: len(table)])
        table["mass"], table["least"] = masses, np.minimum.accumulate(masses)
        table["least_positive"] = np.minimum.accumulate(np.where(masses > 0, masses, np.inf))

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
