"""Draws without replacement."""

import dataclasses

import numpy as np

from nbreplay._selectors.base import ItemSpace, Selector
from nbreplay._storage.base import zeros
from nbreplay._storage.kept import Kept
from nbreplay.kernels._epochs import PROGRESS, EpochsState


@dataclasses.dataclass(frozen=True)
class Epochs(Selector):
    """Draws every item once, in random order, before any comes again.

    Items that are added during an epoch join the next.
    """

    __module__ = "nbreplay"

    def _plan(self, space: ItemSpace) -> EpochsState:
        return EpochsState(
            progress=zeros(1, PROGRESS),
            pool=zeros(space.slots, np.uint32),
            places=zeros(space.slots, np.uint32),
        )

    def _kept(self, state: EpochsState, space: ItemSpace) -> Kept:
        return Kept(whole={"undrawn": state.progress["undrawn"]}, by_row={"place": state.places})

    def _mend(self, state: EpochsState, alive: np.ndarray) -> None:
        slots = np.flatnonzero(alive)
        slots = slots[np.argsort(state.places[slots], kind="stable")]
        undrawn = np.count_nonzero(state.places[slots] < state.progress["undrawn"])
        state.places[slots] = np.arange(len(slots))
        state.progress[0] = (undrawn, 0, 0, 0)

    def _has_probabilities(self) -> bool:
        return False
