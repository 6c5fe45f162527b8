"""Draws in the order that items came to exist."""

import dataclasses

import numpy as np

from nbreplay._selectors.base import ItemSpace, Selector
from nbreplay._storage.base import records, zeros
from nbreplay.kernels._line import LINK, PROGRESS, SETTINGS, TENTATIVE, LineState


def _line_plan(space: ItemSpace, is_queue: bool) -> LineState:
    return LineState(
        settings=records(SETTINGS, dict(is_queue=is_queue)),
        progress=zeros(1, PROGRESS),
        tentative=zeros(1, TENTATIVE),
        links=zeros(space.slots, LINK),
        listed=zeros(space.slots, np.bool_),
    )


@dataclasses.dataclass(frozen=True)
class Fifo(Selector):
    """Draws each item once, in the order that they came to exist: a queue."""

    __module__ = "nbreplay"

    def _plan(self, space: ItemSpace) -> LineState:
        return _line_plan(space, is_queue=True)

    def _has_probabilities(self) -> bool:
        return False

    def _best_supply(self, items: int) -> tuple[float, float]:
        return items, 0


@dataclasses.dataclass(frozen=True)
class Newest(Selector):
    """Draws the `batch_size` items that came to exist last, newest first."""

    __module__ = "nbreplay"

    def _plan(self, space: ItemSpace) -> LineState:
        return _line_plan(space, is_queue=False)

    def _has_probabilities(self) -> bool:
        return False

    def _best_supply(self, items: int) -> tuple[float, float]:
        return 0, items
