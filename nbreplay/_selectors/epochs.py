"""Draws without replacement."""

import dataclasses

import numpy as np

from nbreplay._schema import options
from nbreplay._selectors.base import ItemSpace, Selector
from nbreplay._storage.base import records, zeros
from nbreplay._storage.kept import Kept
from nbreplay.kernels._epochs import PROGRESS, SETTINGS, EpochsState


@dataclasses.dataclass(frozen=True)
class Epochs(Selector):
    """Draws every item once, in random order, before any comes again.

    Items that are added during an epoch join the next.

    Args:
        overwrite: A full buffer drops its oldest items even before its first draw, where it would
            else raise `FullBufferError`. In a `Mixture` it always does.
    """

    __module__ = "nbreplay"

    overwrite: bool = False

    def __post_init__(self) -> None:
        options.settle(self, overwrite=options.flag("overwrite", self.overwrite))

    def _refuses_to_overwrite(self) -> bool:
        return not self.overwrite

    def _uses_items_up(self) -> bool:
        return True

    def _plan(self, space: ItemSpace) -> EpochsState:
        return EpochsState(
            settings=records(SETTINGS, dict(overwrites=self.overwrite)),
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
