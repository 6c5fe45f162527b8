"""Draws in the order that items came to exist."""

import dataclasses
from typing import ClassVar

import numpy as np

from nbreplay._schema import options
from nbreplay._selectors.base import ItemSpace, Selector
from nbreplay._storage.base import records, zeros
from nbreplay._storage.kept import Kept
from nbreplay.kernels._line import LINK, PROGRESS, SETTINGS, TENTATIVE, LineState


class _InOrder(Selector):
    _is_queue: ClassVar[bool]

    def _plan(self, space: ItemSpace) -> LineState:
        settings = dict(is_queue=self._is_queue, overwrites=not self._refuses_to_overwrite())
        return LineState(
            settings=records(SETTINGS, settings),
            progress=zeros(1, PROGRESS),
            tentative=zeros(1, TENTATIVE),
            links=zeros(space.slots, LINK),
            listed=zeros(space.slots, np.bool_),
        )

    def _kept(self, state: LineState, space: ItemSpace) -> Kept:
        by_row = {"in_line": state.listed, "next": state.links["newer"]}
        return Kept(whole={"front": state.progress["front"]}, by_row=by_row)

    def _mend(self, state: LineState, alive: np.ndarray) -> None:
        """At any point of a change, the links to newer items lead through the whole line."""
        newer, slot = state.links["newer"].tolist(), int(state.progress["front"][0])
        met: dict[int, None] = {}
        while slot not in met:
            met[slot], slot = None, newer[slot]
        line = np.fromiter(met, np.int64)
        line = line[(state.listed & alive if self._is_queue else alive)[line]]
        in_line = np.zeros(len(alive), np.bool_)
        in_line[line] = True
        state.listed[:], state.links["newer"][line] = in_line, np.roll(line, -1)
        state.progress[0], state.tentative[0] = (line[0] if len(line) else 0, 0), (0, 0)

    def _has_probabilities(self) -> bool:
        return False

    def _best_supply(self, items: int) -> tuple[float, float]:
        return (items, 0) if self._is_queue else (0, items)


@dataclasses.dataclass(frozen=True)
class Fifo(_InOrder):
    """Draws each item once, in the order that they came to exist: a queue.

    Args:
        overwrite: A full buffer drops its oldest undrawn items, and counts them in `stats()`, where
            it would else raise `FullBufferError`. In a `Mixture` it always does.
    """

    __module__ = "nbreplay"
    _is_queue = True

    overwrite: bool = False

    def __post_init__(self) -> None:
        options.settle(self, overwrite=options.flag("overwrite", self.overwrite))

    def _refuses_to_overwrite(self) -> bool:
        return not self.overwrite

    def _has_queue(self) -> bool:
        return True

    def _uses_items_up(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class Newest(_InOrder):
    """Draws the `batch_size` items that came to exist last, newest first."""

    __module__ = "nbreplay"
    _is_queue = False
