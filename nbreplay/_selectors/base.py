"""What a buffer asks of a selector's description."""

import abc
from typing import Any, NamedTuple


class ItemSpace(NamedTuple):
    """All that a selector needs to know of a buffer."""

    streams: int
    rows: int  # In each stream's ring.
    delay: int  # An item comes to exist before this many rows have followed its own.


class Selector(abc.ABC):
    @abc.abstractmethod
    def _plan(self, space: ItemSpace) -> Any:
        """A named tuple of array plans, for which `kernels._selector` is implemented."""
